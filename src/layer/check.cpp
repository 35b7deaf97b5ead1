#include "layer/check.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "layer/fail.h"

namespace moekit {

void check_range(std::string_view name, std::int64_t value, std::int64_t lowest, std::int64_t highest) {
  if (value < lowest || value > highest) {
    fail("{} must be from {} to {}, got {}", name, lowest, highest, value);
  }
}

void check_not_negative(std::string_view name, float value) {
  if (!std::isfinite(value) || value < 0) fail("{} must be finite and not negative, got {}", name, value);
}

void check_shape(std::string_view name, const TensorView& tensor, std::initializer_list<std::int64_t> shape) {
  if (!std::equal(shape.begin(), shape.end(), tensor.shape.begin(), tensor.shape.begin() + tensor.rank)) {
    fail("{} must be [{}], got {}", name, fmt::join(shape, ", "),
         tensor.given() ? tensor.shape_text() : "nothing");
  }
  if (tensor.elements() == 0) return;
  if (tensor.data == nullptr) fail("{} has a null pointer", name);
  if (reinterpret_cast<std::uintptr_t>(tensor.data) % size_of(tensor.dtype) != 0) {
    fail("{} is not aligned to its element size, {} bytes", name, size_of(tensor.dtype));
  }
  for (int dim = 0; dim < tensor.rank; ++dim) {
    if (tensor.strides[dim] < 0) fail("{} has a negative stride, {}", name, tensor.strides[dim]);
  }
}

void check_type(std::string_view name, const TensorView& tensor, DType type) {
  if (tensor.dtype != type) fail("{} must be {}, got {}", name, name_of(type), name_of(tensor.dtype));
}

void check_float(std::string_view name, const TensorView& tensor) {
  if (!is_float(tensor.dtype)) fail("{} must be fp32, fp16 or bf16, got {}", name, name_of(tensor.dtype));
}

void check_integer(std::string_view name, const TensorView& tensor) {
  if (tensor.dtype != DType::int32 && tensor.dtype != DType::int64) {
    fail("{} must be int32 or int64, got {}", name, name_of(tensor.dtype));
  }
}

void check_contiguous(std::string_view name, const TensorView& tensor) {
  if (!tensor.is_contiguous()) fail("{} must be contiguous", name);
}

void check_rows(std::string_view name, const TensorView& tensor, std::int64_t rows, std::int64_t columns) {
  check_shape(name, tensor, {rows, columns});
  if (rows > 0 && columns > 1 && tensor.strides[1] != 1) {
    fail("the elements of each row of {} must be adjacent, got a stride of {}", name, tensor.strides[1]);
  }
}

void check_tokens(const TensorView& x, const TensorView& y, int hidden, DType type) {
  if (x.rank != 2) fail("x must be [tokens, {}], got {}", hidden, x.shape_text());
  const std::int64_t tokens = x.shape[0];
  check_rows("x", x, tokens, hidden);
  check_type("x", x, type);
  check_rows("y", y, tokens, hidden);
  check_type("y", y, type);
  if (tokens > 1 && y.strides[0] < hidden) {
    fail("the rows of y overlap: they lie {} apart, and hidden is {}", y.strides[0], hidden);
  }
}

void check_batch(const LayerSpec& spec, const Batch& batch) {
  check_tokens(batch.x, batch.y, spec->hidden, spec.io_type());
  const std::int64_t tokens = batch.tokens();
  check_rows("topk_ids", batch.topk_ids, tokens, spec->top_k);
  check_integer("topk_ids", batch.topk_ids);
  check_rows("topk_weights", batch.topk_weights, tokens, spec->top_k);
  check_float("topk_weights", batch.topk_weights);
  if (!batch.addend.given()) return;
  check_rows("addend", batch.addend, tokens, spec->hidden);
  check_type("addend", batch.addend, spec.io_type());
}

}  // namespace moekit
