#include "models/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "layer/fail.h"

namespace moekit::models {
namespace {

struct Descriptor {
  int number;
  ~Descriptor() {
    if (number >= 0) close(number);
  }
};

[[noreturn]] void fail_to_read(const std::string& path) {
  fail("{}: cannot be read: {}", path, std::generic_category().message(errno));
}

}  // namespace

MappedFile::MappedFile(const std::string& path, std::size_t max_bytes) {
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  const Descriptor file{open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)};
  struct stat status {};
  if (file.number < 0 || fstat(file.number, &status) != 0) fail_to_read(path);
  if (!S_ISREG(status.st_mode)) fail("{}: is not a regular file", path);
  const auto size = static_cast<std::size_t>(status.st_size);
  if (size == 0) fail("{}: is empty", path);
  if (size > max_bytes)
    fail("{}: has {} bytes, and the limit for this kind of file is {}", path, size, max_bytes);
  void* data = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file.number, 0);
  if (data == MAP_FAILED) fail_to_read(path);
  data_ = {static_cast<char*>(data), Unmap{size}};
}

void MappedFile::Unmap::operator()(char* data) const { munmap(data, size); }

bool path_exists(const std::string& path) {
  struct stat status {};
  return lstat(path.c_str(), &status) == 0;
}

bool is_folder(const std::string& path) {
  struct stat status {};
  return stat(path.c_str(), &status) == 0 && S_ISDIR(status.st_mode);
}

std::string path_in(const std::string& folder, std::string_view name) {
  return fmt::format("{}{}{}", folder, folder.ends_with('/') ? "" : "/", name);
}

}  // namespace moekit::models
