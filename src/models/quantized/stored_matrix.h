#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "models/tensor_loader.h"
#include "models/tensor_store.h"

namespace moekit::models {

// Where a matrix is, and how large the config says it is.
struct MatrixPlace {
  // The name that it would have unquantised, as "….up_proj.weight" or "….experts.down_proj".
  std::string name;
  int outputs = 0;
  int inputs = 0;
  // If not 0, each tensor holds this many experts, of which `expert` is meant.
  int stacked = 0;
  int expert = 0;
  // Its tensors are [in, out].
  bool turned = false;
  // The rows are the gate's and then the up projection's.
  bool halves = false;
};

// The tensors of one expert's matrix: values, scales and so on. It owns what is converted from them.
// All its views are [1, rows, columns].
class StoredMatrix {
 public:
  // Alternative names of a tensor, each in place of "weight".
  using Names = std::initializer_list<std::string_view>;

  StoredMatrix(const TensorStore& store, MatrixPlace place) : store_(&store), place_(std::move(place)) {}

  [[nodiscard]] const MatrixPlace& place() const { return place_; }
  [[nodiscard]] int outputs() const { return place_.outputs; }
  [[nodiscard]] int inputs() const { return place_.inputs; }
  // Its name in a quantisation config.
  [[nodiscard]] std::string module() const;

  [[nodiscard]] bool exists() const;
  // The tensor of its values, however they are packed.
  [[nodiscard]] const StoredTensor& values() const;
  [[nodiscard]] bool is_quantized() const;
  [[nodiscard]] const StoredTensor* find(Names names) const;
  // Throws if there is none.
  [[nodiscard]] const StoredTensor& at(Names names) const;
  // The tensor of its scales, under any tool's name.
  [[nodiscard]] const StoredTensor& scales() const;

  // How many elements `tensor` has for this matrix.
  [[nodiscard]] std::int64_t share_of(const StoredTensor& tensor) const;
  // This matrix's part of `tensor`, turned to [outputs, inputs] order. Dimensions of size 1 do not count, and
  // a single value may serve all experts. Throws if it has another shape.
  TensorView table(const StoredTensor& tensor, DType type, std::int64_t rows, std::int64_t columns);
  // Likewise, of a tensor that is never turned.
  TensorView table_as_stored(const StoredTensor& tensor, DType type, std::int64_t rows, std::int64_t columns);

  // A new table of `value(row, column)`.
  template <typename Element, typename Value>
  TensorView make(DType type, std::int64_t rows, std::int64_t columns, Value value) {
    // Going by strips keeps a transposed source in cache.
    constexpr std::int64_t kStrip = 64;
    const auto table = std::make_shared<std::vector<Element>>(rows * columns);
    host_.keep(table);
    Element* const elements = table->data();
    for (std::int64_t first = 0; first < columns; first += kStrip) {
      const std::int64_t end = std::min(first + kStrip, columns);
      for (std::int64_t row = 0; row < rows; ++row) {
        for (std::int64_t column = first; column < end; ++column) {
          elements[row * columns + column] = static_cast<Element>(value(row, column));
        }
      }
    }
    return {elements, type, {1, rows, columns}};
  }

 private:
  [[nodiscard]] std::string full_name(std::string_view name) const;

  const TensorStore* store_;
  MatrixPlace place_;
  TensorLoader host_;
};

template <typename Element>
Element entry(const TensorView& table, std::int64_t row, std::int64_t column) {
  return static_cast<const Element*>(table.data)[row * table.strides[1] + column * table.strides[2]];
}

// Of a table of fp32, fp16 or bf16.
float float_entry(const TensorView& table, std::int64_t row, std::int64_t column);

// Throws, naming the tensor, unless it has one of these types, in the file's spelling.
void require_type(const StoredTensor& tensor, std::initializer_list<std::string_view> types);

}  // namespace moekit::models
