#pragma once

#include <string>
#include <string_view>

namespace moekit {

// A regular file that several processes rewrite in turn. Readers need no lock, since it is replaced whole.
// The system releases the lock if its holder is killed.
class LockedFile {
 public:
  // Waits for the lock. A missing file is created empty.
  explicit LockedFile(std::string path);
  LockedFile(const LockedFile&) = delete;
  LockedFile& operator=(const LockedFile&) = delete;
  ~LockedFile();

  // This ends the lock's hold, since the new file is another one.
  void replace(std::string_view text) const;

 private:
  std::string path_;
  int descriptor_ = -1;
};

}  // namespace moekit
