#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "cpu/code_kernels.h"
#include "cpu/input_kernels.h"
#include "cpu/quantized_product.h"

namespace moekit::cpu {

// The scales and zero points of a block of a matrix, in the form that the kernels read. Those that have it
// already are read in place.
class ScaleReader {
 public:
  // The most rows times groups in a block.
  static constexpr int kCapacity = 4096;

  // Rows count from the matrix's first output.
  struct Block {
    int first_row;
    int rows;
    std::int64_t first_group;
    int groups;
  };

  ScaleReader(Target target, const QuantizedMatrix& weights);

  // Valid until the next call.
  TileScales read(const Block& block);
  // The same, with 16-bit floats left as they are.
  TileScales read_as_stored(const Block& block);
  void prefetch(const Block& block) const;

 private:
  [[nodiscard]] const std::byte* start_of(const TensorView& tensor, const Block& block, int row) const;
  const void* adjacent(const TensorView& tensor, const Block& block, void* spare) const;

  const InputKernels& kernels_;
  const QuantizedMatrix& weights_;
  alignas(64) std::array<float, kCapacity> floats_;
  alignas(64) std::array<std::byte, kCapacity * sizeof(float)> gathered_;
  std::array<std::uint8_t, kCapacity> zero_points_;
};

}  // namespace moekit::cpu
