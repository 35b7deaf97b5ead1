#pragma once

#include <cstdint>

#include "cuda/gemm.h"
#include "cuda/layouts.h"
#include "cuda/token_tiles.h"

// What the training kernels read: matrices with a row for each slot, in the order of the sort.
namespace moekit::cuda::training {

struct SortedSlots {
  Slots slots{};
  TokenTiles tiles{};
  // Each expert's first row, then the number of live rows.
  int* offsets = nullptr;
  // Each slot's row, or −1.
  int* positions = nullptr;
  // The most rows in a tile.
  int tile_rows = 0;

  [[nodiscard]] MOEKIT_HOST_DEVICE int experts() const { return slots.experts.count; }
};

struct Rows {
  const void* data = nullptr;
  DType type = DType::fp32;
  std::int64_t stride = 0;
  int width = 0;
  // There is a row for each token, which its slots share.
  bool by_token = false;

  static Rows of_tokens(const TensorView& matrix) {
    return {matrix.data, matrix.dtype, matrix.shape[0] > 1 ? matrix.strides[0] : 0,
            static_cast<int>(matrix.shape[1]), true};
  }

  [[nodiscard]] Rows columns(int first, int count) const {
    return {static_cast<const std::byte*>(data) + std::int64_t{first} * size_of(type), type, stride, count,
            by_token};
  }

  // Whether tensor-core kernels can read them. Those read on to the next 16 bytes.
  [[nodiscard]] bool has_vectors() const {
    return size_of(type) == 2 && reinterpret_cast<std::uintptr_t>(data) % kVectorBytes == 0 &&
           stride * 2 % kVectorBytes == 0 && stride >= 0 && stride * 2 <= UINT32_MAX &&
           (!by_token || width * 2 % kVectorBytes == 0);
  }

  // Which of these rows a sorted row reads.
  [[nodiscard]] MOEKIT_HOST_DEVICE int index_of(const SortedSlots& sorted, int row) const {
    return by_token ? sorted.slots.token_of(sorted.tiles.slots[row]) : row;
  }
};

// How the outputs of one matrix, or of gate and up together, are numbered.
struct PartOrder {
  int parts = 1;
  int outputs_per_part = 0;
  bool interleaved = false;

  [[nodiscard]] MOEKIT_HOST_DEVICE int outputs() const { return parts * outputs_per_part; }
  [[nodiscard]] MOEKIT_HOST_DEVICE int place_of(int part, int output) const {
    return interleaved ? 2 * output + part : part * outputs_per_part + output;
  }
  [[nodiscard]] MOEKIT_HOST_DEVICE int part_at(int place) const {
    return interleaved ? place % 2 : static_cast<int>(place >= outputs_per_part);
  }
  [[nodiscard]] MOEKIT_HOST_DEVICE int output_at(int place) const {
    return interleaved ? place / 2 : place - part_at(place) * outputs_per_part;
  }
};

// The matrices of gate and up as one with its outputs in `order`, if that is how they lie in memory.
template <typename View>
View joined(const View& gate, const View& up, const PartOrder& order) {
  if (!gate.given() || !up.given() || gate.strides != up.strides) return {};
  if (order.interleaved && gate.strides[1] % 2 != 0) return {};
  View both = gate;
  both.shape[1] *= 2;
  both.strides[1] /= order.interleaved ? 2 : 1;
  return both.slice(1, order.place_of(1, 0), 1).data == up.data ? both : View{};
}

}  // namespace moekit::cuda::training
