#pragma once

#include <cstdint>

#include "layer/host_device.h"
#include "moekit/tensor.h"

// Counter-based random numbers, which any thread of any device can draw in any order.
namespace moekit::noise {

// The `index`-th output of SplitMix64 from the state `key`.
MOEKIT_HOST_DEVICE constexpr std::uint64_t bits(std::uint64_t key, std::uint64_t index) {
  std::uint64_t mixed = key + (index + 1) * 0x9E3779B97F4A7C15ULL;
  mixed = (mixed ^ (mixed >> 30)) * 0xBF58476D1CE4E5B9ULL;
  mixed = (mixed ^ (mixed >> 27)) * 0x94D049BB133111EBULL;
  return mixed ^ (mixed >> 31);
}

inline constexpr int kPaletteSize = 1 << 16;
inline constexpr int kDrawsPerWord = 4;

// Equally spaced runs of elements, each to be drawn from a palette of kPaletteSize values.
struct PaletteFill {
  void* data = nullptr;
  std::uint64_t key = 0;
  // The runs are indexed by the outer dimensions, and the last one is the run itself.
  std::array<std::int64_t, kMaxRank> shape{};
  std::array<std::int64_t, kMaxRank> strides{};

  [[nodiscard]] MOEKIT_HOST_DEVICE constexpr std::int64_t runs() const {
    return shape[0] * shape[1] * shape[2];
  }
  [[nodiscard]] MOEKIT_HOST_DEVICE constexpr std::int64_t words_per_run() const {
    return (shape[3] + kDrawsPerWord - 1) / kDrawsPerWord;
  }
  [[nodiscard]] MOEKIT_HOST_DEVICE constexpr std::int64_t run_offset(std::int64_t run) const {
    return run / (shape[1] * shape[2]) * strides[0] + run / shape[2] % shape[1] * strides[1] +
           run % shape[2] * strides[2];
  }

  // Writes the elements of `run` that its random words `first`, `first + step`, … before `end` decide.
  template <typename Element>
  MOEKIT_HOST_DEVICE void write(const Element* palette, std::int64_t run, std::int64_t first,
                                std::int64_t end, std::int64_t step) const {
    Element* start = static_cast<Element*>(data) + run_offset(run);
    const std::int64_t words_before = run * words_per_run();
    for (std::int64_t word = first; word < end; word += step) {
      std::uint64_t draws = bits(key, words_before + word);
      for (int draw = 0; draw < kDrawsPerWord; ++draw, draws /= kPaletteSize) {
        const std::int64_t element = word * kDrawsPerWord + draw;
        if (element < shape[3]) start[element * strides[3]] = palette[draws % kPaletteSize];
      }
    }
  }
};

}  // namespace moekit::noise
