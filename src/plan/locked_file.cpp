#include "plan/locked_file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <utility>

#include "layer/atomic_file.h"
#include "layer/fail.h"

namespace moekit {

LockedFile::LockedFile(std::string path) : path_(std::move(path)) {
  struct stat named {};
  if (stat(path_.c_str(), &named) == 0 && !S_ISREG(named.st_mode)) {
    fail("cannot write {}: it is not a regular file", path_);
  }
  // The holder before us may have replaced the file that we waited for.
  while (true) {
    descriptor_ = open(path_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    struct stat locked {};
    if (descriptor_ < 0 || flock(descriptor_, LOCK_EX) != 0 || fstat(descriptor_, &locked) != 0) {
      const std::string reason = std::generic_category().message(errno);
      if (descriptor_ >= 0) close(descriptor_);
      fail("cannot write {}: {}", path_, reason);
    }
    if (stat(path_.c_str(), &named) == 0 && named.st_ino == locked.st_ino) return;
    close(descriptor_);
  }
}

LockedFile::~LockedFile() { close(descriptor_); }

void LockedFile::replace(std::string_view text) const {
  AtomicFile file(path_);
  file.write(text);
  file.commit();
}

}  // namespace moekit
