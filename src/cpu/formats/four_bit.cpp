#include "cpu/highway_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/formats/four_bit.cpp"
#include <hwy/foreach_target.h>

#include "cpu/formats/nibbles-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moekit::cpu::HWY_NAMESPACE {

namespace {

// In the FP4 formats a scale's byte picks a table of scaled values, so scaling costs no arithmetic.
struct Mxfp4 : Nibbles {
  static HWY_INLINE void decode(const CodeTile& tile, const std::uint8_t* codes, ScaleIndex scale,
                                ChunkFloats& weights) {
    const int entry = scale_byte(tile, scale.first_half);
    look_up(tile.tables->mxfp4, entry, entry, codes, weights);
  }
};

struct Nvfp4 : Nibbles {
  static HWY_INLINE void decode(const CodeTile& tile, const std::uint8_t* codes, ScaleIndex scale,
                                ChunkFloats& weights) {
    look_up(tile.tables->nvfp4, scale_byte(tile, scale.first_half), scale_byte(tile, scale.second_half),
            codes, weights);
  }
};

struct Int4Codes : Nibbles {
  static HWY_INLINE void decode(const CodeTile& tile, const std::uint8_t* codes, ScaleIndex scale,
                                ChunkFloats& weights) {
    look_up_scaled(tile.tables->int4, tile.scales.zero_points[scale.first_half], float_scale(tile, scale),
                   codes, weights);
  }
};

constexpr CodeKernels kMxfp4 = CodeKernelsFor<Mxfp4>::table();
constexpr CodeKernels kNvfp4 = CodeKernelsFor<Nvfp4>::table();
constexpr CodeKernels kInt4 = CodeKernelsFor<Int4Codes>::table();

}  // namespace

}  // namespace moekit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace moekit::cpu {

const PerTarget<const CodeKernels*> kMxfp4Kernels = MOEKIT_PER_TARGET(kMxfp4);
const PerTarget<const CodeKernels*> kNvfp4Kernels = MOEKIT_PER_TARGET(kNvfp4);
const PerTarget<const CodeKernels*> kInt4Kernels = MOEKIT_PER_TARGET(kInt4);

}  // namespace moekit::cpu
#endif
