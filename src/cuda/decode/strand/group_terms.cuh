#pragma once

#include "cuda/decode/strand/shared.cuh"

namespace moekit::cuda::decode::strand {

// Copies the scales and zero points of a share of INT4 strands. Each 16 of these threads take one group of a
// strand at a time.
template <typename Codec>
__device__ void fetch_group_terms(const Arguments& arguments, const Share& share, unsigned thread,
                                  int threads) {
  constexpr int kInFlight = 8;
  const Phase& phase = arguments.phases[share.gemm()];
  const Gemm& gemm = arguments.gemms[share.gemm()];
  const int groups = share.strands() * phase.groups.value();
  const int step = threads / kStrandRows;
  const int own_row = thread % kStrandRows;
  const DType type = gemm.up.scale_type;
  // A lane that multiplies reads rows r and r + 8 together.
  GroupTerms* const own_terms = find(phase.group_terms) + own_row % 8 * 2 + own_row / 8;
#pragma unroll 1
  for (int first = thread / kStrandRows; first < groups; first += kInFlight * step) {
    std::uint32_t scales[kInFlight];
    std::uint32_t zeros[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int group = min(first + i * step, groups - 1);
      const int index = group / phase.groups;
      const Strand strand = share[index];
      const Matrices& matrices = strand.half == 0 ? gemm.gate : gemm.up;
      const int input = min((group - index * phase.groups.value()) * kGroupInputs, gemm.depth - 1);
      const std::int64_t place = matrices.scales.index(
          shared_state().routing.experts[strand.row], min(strand.first_output + own_row, gemm.width - 1),
          (input + matrices.grid.column_offset) / phase.scale_inputs);
      // They are converted later, so that all loads are in flight at once.
      scales[i] = type == DType::fp32 ? static_cast<const std::uint32_t*>(matrices.scales.data)[place]
                                      : static_cast<const std::uint16_t*>(matrices.scales.data)[place];
      const auto* const zero_points = static_cast<const std::uint8_t*>(matrices.zero_points.data);
      zeros[i] = zero_points == nullptr ? Codec::kPlainTerm : zero_points[place];
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * step < groups)
        own_terms[(first + i * step) * kStrandRows] = {float_of_bits(scales[i], type),
                                                       Codec::offset_of(zeros[i])};
    }
  }
}

}  // namespace moekit::cuda::decode::strand
