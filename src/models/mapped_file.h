#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

namespace moekit::models {

// A regular file, or a link to one, mapped for reading.
class MappedFile {
 public:
  explicit MappedFile(const std::string& path, std::size_t max_bytes = SIZE_MAX);

  [[nodiscard]] std::string_view contents() const { return {data_.get(), data_.get_deleter().size}; }

 private:
  struct Unmap {
    std::size_t size;
    void operator()(char* data) const;
  };

  std::unique_ptr<char, Unmap> data_{nullptr, Unmap{0}};
};

// Also true of a link that leads nowhere, so that opening it reports the cause.
bool path_exists(const std::string& path);
bool is_folder(const std::string& path);
std::string path_in(const std::string& folder, std::string_view name);

}  // namespace moekit::models
