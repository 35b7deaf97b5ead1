#pragma once

#include <cstdio>
#include <filesystem>
#include <string_view>

namespace moekit {

// A file that is replaced whole or not at all: the bytes go to a temporary file beside it, which `commit`
// renames. A link is followed, and a pipe or device is written directly. Failures throw InvalidInput.
class AtomicFile {
 public:
  // Throws at once if `path` cannot be written, so open it before long work.
  explicit AtomicFile(std::filesystem::path path);
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  // Without a `commit`, the old file stays as it was.
  ~AtomicFile();

  // False for a pipe or a device, where what is written cannot be taken back.
  [[nodiscard]] bool replaces() const { return !temporary_.empty(); }

  void write(std::string_view bytes);
  void commit();

 private:
  [[noreturn]] void fail_with_errno() const;

  std::filesystem::path path_;
  std::filesystem::path target_;
  // Empty if the target is written directly, and after `commit`.
  std::filesystem::path temporary_;
  std::FILE* file_ = nullptr;
};

}  // namespace moekit
