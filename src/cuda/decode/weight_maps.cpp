#include "cuda/decode/weight_maps.h"

#include "cuda/packed_layout.h"
#include "cuda/sm90/tensor_map.h"

namespace moekit::cuda::decode {

WeightMaps maps_of(const Gemm& gemm) {
  constexpr int kSlabs = box_depth(4) / kRecordDepth;
  WeightMaps maps;
  for (int half = 0; half < 2; ++half) {
    if (half == 1 && !gemm.activation.gated()) {
      maps.values[1] = maps.values[0];
      maps.scales[1] = maps.scales[0];
    } else if (gemm.layout == WeightLayout::rows) {
      maps.values.at(half) = sm90::weight_map(gemm, half, kBoxRows);
    } else {
      maps.values.at(half) = sm90::record_map(gemm, half, sm90::RecordPart::values, kSlabs);
      if (record_scales_per_row(gemm.format) > 0)
        maps.scales.at(half) = sm90::record_map(gemm, half, sm90::RecordPart::scales, kSlabs);
    }
  }
  return maps;
}

}  // namespace moekit::cuda::decode
