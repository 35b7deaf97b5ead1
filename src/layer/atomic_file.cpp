#include "layer/atomic_file.h"

#include <unistd.h>

#include <cerrno>
#include <random>
#include <utility>

#include "layer/fail.h"

namespace moekit {

namespace fs = std::filesystem;

AtomicFile::AtomicFile(fs::path path) : path_(std::move(path)), target_(path_) {
  if (path_.empty()) fail("the name of the file to write is empty");
  std::error_code ignored;  // fopen reports whatever is wrong with the path.
  const fs::file_status old = fs::status(path_, ignored);
  if (fs::is_regular_file(old)) {
    if (access(path_.c_str(), W_OK) != 0) fail_with_errno();
    target_ = fs::canonical(path_);
  }
  if (fs::exists(old) && !fs::is_regular_file(old)) {
    file_ = std::fopen(path_.c_str(), "wb");
  } else {
    temporary_ = target_.parent_path() / fmt::format(".moekit-{:08x}.tmp", std::random_device{}());
    file_ = std::fopen(temporary_.c_str(), "wbx");
  }
  if (file_ == nullptr) fail_with_errno();
  if (fs::is_regular_file(old)) fs::permissions(temporary_, old.permissions(), ignored);
}

AtomicFile::~AtomicFile() {
  if (file_ != nullptr) std::fclose(file_);
  if (!temporary_.empty()) std::remove(temporary_.c_str());
}

void AtomicFile::write(std::string_view bytes) {
  if (!bytes.empty() && std::fwrite(bytes.data(), bytes.size(), 1, file_) != 1) fail_with_errno();
}

void AtomicFile::commit() {
  if (std::fflush(file_) != 0) fail_with_errno();
  if (temporary_.empty()) return;
  if (fsync(fileno(file_)) != 0 || std::rename(temporary_.c_str(), target_.c_str()) != 0) fail_with_errno();
  temporary_.clear();
}

void AtomicFile::fail_with_errno() const {
  const std::string reason = std::generic_category().message(errno);
  fail("cannot write {}: {}", path_.string(), reason);
}

}  // namespace moekit
