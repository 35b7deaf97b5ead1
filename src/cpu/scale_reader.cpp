#include "cpu/scale_reader.h"

#include "cpu/gather.h"
#include "layer/codecs.h"

namespace moekit::cpu {

ScaleReader::ScaleReader(Target target, const QuantizedMatrix& weights)
    : kernels_(input_kernels(target)), weights_(weights) {
  if (weights.format == Format::int4 && !weights.projection.zero_points.given()) {
    zero_points_.fill(Int4::kMiddle);
  }
}

TileScales ScaleReader::read(const Block& block) {
  TileScales result = read_as_stored(block);
  if (const DType type = weights_.projection.scales.dtype; size_of(type) == 2) {
    kernels_.widen(result.values, type, 0, block.rows * block.groups, floats_.data());
    result.values = floats_.data();
  }
  return result;
}

TileScales ScaleReader::read_as_stored(const Block& block) {
  const TensorView& scales = weights_.projection.scales;
  const TensorView& zero_points = weights_.projection.zero_points;
  if (!is_float(scales.dtype) && scales.strides[2] == 1) {
    return {start_of(scales, block, 0), nullptr, scales.strides[1]};
  }
  TileScales result{adjacent(scales, block, gathered_.data()), zero_points_.data(), block.groups};
  if (zero_points.given()) {
    result.zero_points = static_cast<const std::uint8_t*>(adjacent(zero_points, block, zero_points_.data()));
  }
  return result;
}

void ScaleReader::prefetch(const Block& block) const {
  if (weights_.projection.grid.rows != 1) return;
  for (const TensorView* tensor : {&weights_.projection.scales, &weights_.projection.zero_points}) {
    if (!tensor->given() || tensor->strides[2] != 1) continue;
    const bool one_run = tensor->strides[1] == block.groups;
    const int bytes = (one_run ? block.rows : 1) * block.groups * size_of(tensor->dtype);
    for (int row = 0; row < (one_run ? 1 : block.rows); ++row) {
      const std::byte* start = start_of(*tensor, block, row);
      for (int offset = 0; offset < bytes; offset += 64) __builtin_prefetch(start + offset, 0, 2);
    }
  }
}

const std::byte* ScaleReader::start_of(const TensorView& tensor, const Block& block, int row) const {
  const ScaleGrid& grid = weights_.projection.grid;
  const auto output = static_cast<int>(weights_.first_output) + block.first_row + row;
  const int scale_row = grid.rows == 1 ? output : (output + grid.row_offset) / grid.rows;
  return static_cast<const std::byte*>(address(tensor, weights_.expert, scale_row)) +
         block.first_group * tensor.strides[2] * size_of(tensor.dtype);
}

// The block's entries as a contiguous [rows, groups].
const void* ScaleReader::adjacent(const TensorView& tensor, const Block& block, void* spare) const {
  if (weights_.projection.grid.rows == 1 && tensor.strides[1] == block.groups &&
      (tensor.strides[2] == 1 || block.groups == 1)) {
    return start_of(tensor, block, 0);
  }
  const std::ptrdiff_t row_bytes = std::ptrdiff_t{block.groups} * size_of(tensor.dtype);
  for (int row = 0; row < block.rows; ++row) {
    gather(start_of(tensor, block, row), tensor.dtype, tensor.strides[2], block.groups,
           static_cast<std::byte*>(spare) + row * row_bytes);
  }
  return spare;
}

}  // namespace moekit::cpu
