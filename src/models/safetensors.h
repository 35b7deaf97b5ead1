#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "models/mapped_file.h"
#include "moekit/tensor.h"

namespace moekit::models {

// The format's own limit.
inline constexpr std::size_t kMaxSafetensorsHeaderBytes = 100'000'000;

// A tensor as a file holds it, of any type and rank. Its bytes need not be aligned.
struct StoredTensor {
  std::string file;
  std::string name;
  // In the file's spelling, such as "BF16".
  std::string type;
  std::vector<std::int64_t> shape;
  std::span<const std::byte> bytes;
  // Keeps `bytes` mapped.
  std::shared_ptr<const MappedFile> mapping;

  // These throw if the tensor has another kind of type, or another shape.
  [[nodiscard]] DType float_type() const;
  [[nodiscard]] DType integer_type() const;
  void require_shape(const std::vector<std::int64_t>& expected, std::string_view reason) const;

  [[nodiscard]] std::string shape_text() const;
  // Throws "<file>: tensor '<name>' <problem>".
  [[noreturn]] void refuse(std::string_view problem) const;
};

// A mapped .safetensors file whose whole header has been checked against its size.
class SafetensorsFile {
 public:
  explicit SafetensorsFile(std::string path);

  [[nodiscard]] const std::map<std::string, StoredTensor, std::less<>>& tensors() const { return tensors_; }
  // Throws if there is none of that name.
  [[nodiscard]] const StoredTensor& at(std::string_view name) const;

 private:
  std::string path_;
  std::map<std::string, StoredTensor, std::less<>> tensors_;
};

// What precedes the values, in a file of one contiguous tensor.
std::string safetensors_header(std::string_view name, const TensorLayout& layout);

}  // namespace moekit::models
