#pragma once

#include "cuda/decode/strand/mail.cuh"
#include "cuda/quantizing.cuh"

// A block keeps all inputs of a GEMM in shared memory, and quantises them for itself.
namespace moekit::cuda::decode::strand {

// Eight inputs.
struct Chunk {
  uint4 pairs;
  // Among those of all rows. A thread may get one past the last.
  int index;
  bool present;
  int row;
  float static_scale;
};

__device__ inline uint4 read_afresh(const void* chunk) {
  uint4 words;
  asm volatile("ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "l"(chunk)
               : "memory");
  return words;
}

// Reads x, or the mail as it comes. Whole warps call visit(chunk). Rows are padded with zeros.
template <bool kMayBeStatic, typename Visit>
__device__ void for_each_chunk(const Arguments& arguments, int gemm, Visit visit) {
  constexpr int kInFlight = 4;
  constexpr int kChunkValues = 8;
  const SharedState& shared = shared_state();
  const Phase& phase = arguments.phases[gemm];
  const bool mailed = gemm == 1;
  const bool by_slot = mailed || (kMayBeStatic && arguments.copies_x);
  const int rows = by_slot ? shared.routing.rows : arguments.tokens;
  const int chunks = rows * phase.row_chunks.value();
  const auto* const source = static_cast<const std::uint16_t*>(mailed ? mailbox(arguments, shared.mailbox)
                                                                      : arguments.gemms[0].input);
  const unsigned inversion = mailed ? ~0U : 0;
#pragma unroll 1
  for (int first = threadIdx.x; first - lane_index() < chunks; first += kInFlight * kMultipliers) {
    Chunk batch[kInFlight];
    const std::uint16_t* places[kInFlight];
    bool missing[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int index = first + i * kMultipliers;
      const int row = min(index / phase.row_chunks, rows - 1);
      const int column = (index - row * phase.row_chunks.value()) * kChunkValues;
      batch[i] = {{inversion, inversion, inversion, inversion}, index, index < chunks, row, 1};
      int source_row = row;
      if (kMayBeStatic && arguments.copies_x && !mailed)
        source_row = shared.routing.slots[row] / arguments.top_k;
      if (kMayBeStatic && phase.static_scales.data != nullptr) {
        batch[i].static_scale = static_cast<const float*>(
            phase.static_scales.data)[phase.static_scales.index(by_slot ? shared.routing.experts[row] : 0)];
      }
      places[i] = source + source_row * arguments.gemms[gemm].input_stride + column;
      missing[i] = column < arguments.gemms[gemm].depth;
    }
    for (bool waits = true; waits;) {
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (missing[i]) batch[i].pairs = read_afresh(places[i]);
      }
      waits = false;
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const uint4& words = batch[i].pairs;
        missing[i] = mailed && min(min(words.x, words.y), min(words.z, words.w)) == 0;
        waits |= missing[i];
      }
      waits = __any_sync(kWholeWarp, waits);
    }
#pragma unroll
    for (Chunk& chunk : batch) {
      const uint4 words = chunk.pairs;
      chunk.pairs = {words.x ^ inversion, words.y ^ inversion, words.z ^ inversion, words.w ^ inversion};
      visit(chunk);
    }
  }
}

inline constexpr int kBlockChunks = kInputBlock / 8;

// The bits of the largest magnitude in the chunk's block of 128.
__device__ inline unsigned largest_in_block(const Chunk& chunk) {
  const unsigned own = largest_bits({chunk.pairs.x, chunk.pairs.y, chunk.pairs.z, chunk.pairs.w});
  const bool upper = lane_index() >= kBlockChunks;
  const unsigned lower_largest = __reduce_max_sync(kWholeWarp, upper ? 0 : own);
  const unsigned upper_largest = __reduce_max_sync(kWholeWarp, upper ? own : 0);
  return upper ? upper_largest : lower_largest;
}

__device__ inline void keep_codes(const Arguments& arguments, const Chunk& chunk, uint2 codes, float scale) {
  if (!chunk.present) return;
  reinterpret_cast<uint2*>(find(arguments.inputs))[chunk.index] = codes;
  if (lane_index() % kBlockChunks == 0)
    find(arguments.input_scales)[static_cast<unsigned>(chunk.index) / kBlockChunks] = scale;
}

// For inputs with one scale for a row. Unless that is given, they are read twice.
template <typename T>
__device__ void quantize_rows(const Arguments& arguments, int gemm) {
  using Measured = Meeting<9, kMultipliers>;
  unsigned* const largest = shared_state().largest[gemm];
  const bool measures = arguments.input_format == InputFormat::fp8_token;
  if (measures) {
    for_each_chunk<false>(arguments, gemm, [&](const Chunk& chunk) {
      const unsigned own = largest_in_block(chunk);
      if (lane_index() % kBlockChunks == 0) atomicMax(largest + chunk.row, own);
    });
    Measured::join();
  }
  for_each_chunk<true>(arguments, gemm, [&](const Chunk& chunk) {
    const Divisor divisor(measures ? BlockQuantizer<T>(InputFormat::fp8_token, largest[chunk.row]).scale()
                                   : chunk.static_scale);
    const auto codes = [&](std::uint32_t pair) -> std::uint32_t {
      const float2 values = widen_pair<T>(pair);
      return to_e4m3(divisor.divide(values.x), divisor.divide(values.y));
    };
    const uint4& pairs = chunk.pairs;
    keep_codes(arguments, chunk,
               {codes(pairs.x) | codes(pairs.y) << 16, codes(pairs.z) | codes(pairs.w) << 16}, divisor.value);
  });
}

// Whether x must wait for the routing.
template <typename Math>
__device__ bool scales_rows(const Arguments& arguments) {
  return Math::kTakesFp8 && (arguments.input_format == InputFormat::fp8_token ||
                             arguments.input_format == InputFormat::fp8_static);
}

template <typename Math>
__device__ void receive_inputs(const Arguments& arguments, int gemm) {
  using T = typename Math::Type;
  if constexpr (Math::kTakesFp8) {
    if (scales_rows<Math>(arguments)) return quantize_rows<T>(arguments, gemm);
  }
  for_each_chunk<false>(arguments, gemm, [&](const Chunk& chunk) {
    const uint4& pairs = chunk.pairs;
    if constexpr (Math::kTakesFp8) {
      const BlockQuantizer<T> quantizer(arguments.input_format, largest_in_block(chunk));
      keep_codes(arguments, chunk, {quantizer.codes(pairs.x, pairs.y), quantizer.codes(pairs.z, pairs.w)},
                 quantizer.scale());
    } else if (chunk.present) {
      reinterpret_cast<uint4*>(find(arguments.inputs))[chunk.index] = pairs;
    }
  });
}

}  // namespace moekit::cuda::decode::strand
