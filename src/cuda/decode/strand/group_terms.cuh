#pragma once

#include "cuda/decode/strand/shared.cuh"

namespace moekit::cuda::decode::strand {

// Reads a row's terms for the group that starts at `input`. Its scale is left as bits, so that the loads of
// several groups can be in flight at once.
template <typename Codec>
__device__ uint2 read_terms(const Phase& phase, const Matrices& matrices, int expert, unsigned output,
                            int input, int depth) {
  const ScaleGrid& grid = matrices.grid;
  const unsigned row = Codec::kBits == 4 ? output : (output + grid.row_offset) / grid.rows;
  const auto place_of = [&](int own_input) {
    return matrices.scales.index(expert, row,
                                 (min(own_input, depth - 1) + grid.column_offset) / phase.scale_inputs);
  };
  if constexpr (Codec::kScaling == Scaling::exponents) {
    const auto* const exponents = static_cast<const std::uint8_t*>(matrices.scales.data);
    if (phase.has_exponent_words)
      return {*reinterpret_cast<const std::uint32_t*>(exponents + place_of(input)), 0};
    return {exponents[place_of(input)] | exponents[place_of(input + 32)] * 0x100U,
            exponents[place_of(input + 64)] | exponents[place_of(input + 96)] * 0x100U};
  } else {
    const std::int64_t place = place_of(input);
    const auto* const zero_points = static_cast<const std::uint8_t*>(matrices.zero_points.data);
    return {matrices.scale_type == DType::fp32
                ? static_cast<const std::uint32_t*>(matrices.scales.data)[place]
                : static_cast<const std::uint16_t*>(matrices.scales.data)[place],
            Codec::kBits == 4 && zero_points != nullptr ? zero_points[place] : Codec::kPlainTerm};
  }
}

template <typename Codec>
__device__ GroupTerms convert_terms(uint2 read, DType scale_type) {
  if constexpr (Codec::kScaling == Scaling::exponents) {
    return {1, read.x | read.y << 16};
  } else if constexpr (Codec::kBits == 4) {
    return {float_of_bits(read.x, scale_type), Codec::offset_of(read.y)};
  } else {
    return {float_of_bits(read.x, scale_type), 0};
  }
}

// Copies the terms of a share. Each 16 of these threads take one group of a strand at a time.
template <typename Codec>
__device__ void fetch_group_terms(const Arguments& arguments, const Share& share, unsigned thread,
                                  int threads) {
  constexpr int kInFlight = 8;
  const Phase& phase = arguments.phases[share.gemm()];
  const Gemm& gemm = arguments.gemms[share.gemm()];
  const int groups = share.strands() * phase.groups.value();
  const int step = threads / kStrandRows;
  const int own_row = thread % kStrandRows;
  // A lane that multiplies reads rows r and r + 8 together.
  GroupTerms* const own_terms = find(phase.group_terms) + own_row % 8 * 2 + own_row / 8;
#pragma unroll 1
  for (int first = thread / kStrandRows; first < groups; first += kInFlight * step) {
    uint2 terms[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int group = min(first + i * step, groups - 1);
      const int index = group / phase.groups;
      const Strand strand = share[index];
      terms[i] = read_terms<Codec>(phase, strand.half == 0 ? gemm.gate : gemm.up,
                                   shared_state().routing.experts[strand.row],
                                   min(strand.first_output + own_row, gemm.width - 1),
                                   (group - index * phase.groups.value()) * kGroupInputs, gemm.depth);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * step < groups)
        own_terms[(first + i * step) * kStrandRows] = convert_terms<Codec>(terms[i], gemm.up.scale_type);
    }
  }
}

}  // namespace moekit::cuda::decode::strand
