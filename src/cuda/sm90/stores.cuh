#pragma once

#include "cuda/sm90/bulk_store.cuh"
#include "cuda/sm90/matrix_store.cuh"

// The epilogues. A consumer's sums have weight rows where memory wants adjacent outputs, so both turn them
// through a small staging buffer, a few tokens at a time.
namespace moekit::cuda::sm90 {

// Volatile, or the compiler would merge a choice among registers into an array in local memory.
__device__ inline void stage_sum(std::uint32_t address, float value) {
  asm volatile("st.shared.f32 [%0], %1;" ::"r"(address), "f"(value) : "memory");
}

// Passes fp32 sums through any activation. The loop is rolled, so each activation is compiled once.
template <typename T, typename Tile>
__device__ void store_activated(const Gemm& gemm, const Piece<Tile>& piece, const Sums<Tile>& sums) {
  using Staged = StagedSums<Tile::kConsumerRows>;
  constexpr int kBatch = 16;
  constexpr int kTokenBytes = Staged::kStride * sizeof(float);
  static_assert(kBatch * kTokenBytes <= Tile::kStagingBytes);
  const int thread = threadIdx.x % kWarpgroupThreads;
  const unsigned char* staging = piece.staging();
  std::uint32_t columns[2 * Tile::kBlocks];
#pragma unroll
  for (int i = 0; i < 2 * Tile::kBlocks; ++i) {
    const int row = i / 2 * kBlockRows + thread / kWarpSize * 16 + i % 2 * 8 + thread % kWarpSize / 4;
    columns[i] =
        shared_address(staging) + Staged::column_of(gemm, row) * sizeof(float) + thread % 4 * 2 * kTokenBytes;
  }
#pragma unroll 1
  for (int first = 0; first < piece.rows.tile.rows; first += kBatch) {
    sync_warpgroup(piece.consumer);
#pragma unroll
    for (int batch = 0; batch < Tile::kTokens / kBatch; ++batch) {
      if (batch * kBatch != first) continue;
#pragma unroll
      for (int i = 0; i < 8 * Tile::kBlocks; ++i) {
        const int token = i % 8 / 4 * 8 + i % 2;
        stage_sum(columns[i / 8 * 2 + i / 2 % 2] + token * kTokenBytes, sums[i / 8][batch * 8 + i % 8]);
      }
    }
    sync_warpgroup(piece.consumer);
    Staged::template finish<kWarpgroupThreads>(
        gemm, piece.rows, reinterpret_cast<const float*>(staging), first,
        min(kBatch, piece.rows.tile.rows - first), piece.weight_tile, thread,
        [&](int index, int output, const float(&results)[Staged::kCount]) {
          const std::int64_t row = piece.rows.tile.first_row + index;
          write_rounded(static_cast<T*>(gemm.output) + row * gemm.output_stride + output, results);
        });
  }
}

// With a gate, block 0 holds its sums and block 1 those of the same outputs of `up`.
template <bool kGated, typename Tile>
__device__ void add_biases(const Gemm& gemm, const Piece<Tile>& piece, Sums<Tile>& sums) {
  if (gemm.up.bias == nullptr && (!kGated || gemm.gate.bias == nullptr)) return;
  const auto bias = [&](int block, int upper) {
    const Matrices& matrices = kGated && block == 0 ? gemm.gate : gemm.up;
    const int first = kGated ? piece.weight_tile * kBlockRows + piece.warp_row(0)
                             : piece.weight_tile * Tile::kConsumerRows + piece.warp_row(block);
    const int output = first + 8 * upper + threadIdx.x % kWarpSize / 4;
    return output < gemm.width && matrices.bias != nullptr
               ? read_bias(matrices, piece.rows.tile.expert, output)
               : 0;
  };
  update_rows(sums, bias, [](float& sum, float value) { sum += value; });
}

// Stores kBlocks blocks of results that are found in registers: find(block, index of a sum, results) gives
// those of eight sums. Rounding them first halves the staging traffic. With kSaves, the two blocks are the
// gate's and the up projection's sums, and go to the taps.
template <typename T, int kBlocks, bool kSaves = false, typename Tile, typename Find>
__device__ __forceinline__ void store_rounded(const Gemm& gemm, const Piece<Tile>& piece, Find find) {
  constexpr int kOutputs = kBlocks * kBlockRows;
  constexpr int kBatch = Tile::kTokens % 32 == 0 ? 32 : 16;
  constexpr int kTokenBytes = kOutputs * sizeof(T) + kChunkBytes;
  constexpr int kLanesPerToken = kOutputs * sizeof(T) / kChunkBytes;
  constexpr int kTokensPerPass = kWarpgroupThreads / kLanesPerToken;
  static_assert(Tile::kTokens % kBatch == 0 && kBatch * kTokenBytes <= Tile::kStagingBytes);
  const int thread = threadIdx.x % kWarpgroupThreads;
  const unsigned char* staging = piece.staging();
  const int lane = thread % kWarpSize;
  const std::uint32_t matrix_row = shared_address(staging) + (lane / 16 * 8 + lane % 8) * kTokenBytes +
                                   (thread / kWarpSize * 16 + lane / 8 % 2 * 8) * sizeof(T);
  const int own_token = thread / kLanesPerToken;
  const int own_chunk = thread % kLanesPerToken;
  constexpr int kPartOutputs = kSaves ? kBlockRows : kOutputs;
  const int column = own_chunk * (kChunkBytes / sizeof(T));
  const int output = piece.weight_tile * kPartOutputs + column % kPartOutputs;
  const int own_rows = output < gemm.width ? piece.rows.tile.rows - own_token : 0;
  const std::uint32_t stride = kSaves ? gemm.taps.stride : gemm.output_stride;
  T* const destination =
      kSaves ? static_cast<T*>(gemm.taps.saved) + column / kPartOutputs * gemm.taps.up_offset + output
             : static_cast<T*>(gemm.output) + output;
  const bool scatters = !kSaves && Tile::kOwnSortSlots > 0 && gemm.scatters;

#pragma unroll
  for (int first = 0; first < Tile::kTokens; first += kBatch) {
    if (first >= piece.rows.tile.rows) break;
    sync_warpgroup(piece.consumer);
#pragma unroll
    for (int i = 0; i < kBlocks * kBatch / 16; ++i) {
      const int block = i % kBlocks;
      const int token = i / kBlocks * 16;
      float values[8];
      find(block, (first + token) / 2, values);
      store_matrices<true>(matrix_row + token * kTokenBytes + block * kBlockRows * sizeof(T),
                           {round_pair<T>(values[0], values[1]), round_pair<T>(values[2], values[3]),
                            round_pair<T>(values[4], values[5]), round_pair<T>(values[6], values[7])});
    }
    sync_warpgroup(piece.consumer);
    uint4 chunks[kBatch / kTokensPerPass];
#pragma unroll
    for (int pass = 0; pass < kBatch / kTokensPerPass; ++pass) {
      chunks[pass] = *reinterpret_cast<const uint4*>(
          staging + (pass * kTokensPerPass + own_token) * kTokenBytes + own_chunk * kChunkBytes);
    }
#pragma unroll
    for (int pass = 0; pass < kBatch / kTokensPerPass; ++pass) {
      const int index = first + pass * kTokensPerPass;
      if (index >= own_rows) continue;
      const std::uint32_t row =
          scatters ? piece.rows.slot(index + own_token) : piece.rows.tile.first_row + index + own_token;
      *reinterpret_cast<uint4*>(destination + std::uint64_t{row} * stride) = chunks[pass];
    }
  }
}

// The same for a bulk tactic, which needs only a panel for each block.
template <typename T, int kBlocks, typename Tile, typename Find>
__device__ __forceinline__ void write_panels(const Piece<Tile>& piece, Find find) {
  const int lane = threadIdx.x % kWarpSize;
  const std::uint32_t own_row =
      piece.panel_address(0) + swizzled(lane / 16 * 8 + lane % 8, piece.warp_row(0) / 8 + lane / 8 % 2);
#pragma unroll
  for (int token = 0; token < Tile::kTokens; token += 16) {
    if (token % 32 == 0 && token >= piece.rows.tile.rows) break;
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      float values[8];
      find(block, token / 2, values);
      store_matrices<true>(own_row + block * Tile::kSlabBytes + token * kLineBytes,
                           {round_pair<T>(values[0], values[1]), round_pair<T>(values[2], values[3]),
                            round_pair<T>(values[4], values[5]), round_pair<T>(values[6], values[7])});
    }
  }
}

template <typename T, int kBlocks, bool kSaves = false, typename Tile, typename Find>
__device__ __forceinline__ void store_results(const Gemm& gemm, const Piece<Tile>& piece, Find find) {
  if constexpr (Tile::kBulk && !kSaves) {
    write_panels<T, kBlocks>(piece, find);
  } else {
    store_rounded<T, kBlocks, kSaves>(gemm, piece, find);
  }
}

template <typename T, bool kSaves, typename Tile>
__device__ __forceinline__ void store_sums(const Gemm& gemm, const Piece<Tile>& piece,
                                           const Sums<Tile>& sums) {
  store_results<T, Tile::kBlocks, kSaves>(gemm, piece, [&](int block, int index, float(&values)[8]) {
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = sums[block][index + i];
  });
}

template <typename T, typename Tile>
__device__ void store_second(const Gemm& gemm, const Piece<Tile>& piece, Sums<Tile>& sums) {
  add_biases<false>(gemm, piece, sums);
  store_sums<T, false>(gemm, piece, sums);
}

// Where a thread holds both gate and up, the SwiGLUs are unrolled over its registers. That is several times
// as fast as the rolled loop, which every other case takes.
template <typename T, typename Tile>
__device__ void store_first(const Gemm& gemm, const Piece<Tile>& piece, Sums<Tile>& sums) {
  if constexpr (Tile::kBlocks == 2) {
    const Activation& activation = gemm.activation;
    const bool clamps = activation.kind == Activation::Kind::clamped_swiglu;
    if (activates_in_registers(gemm)) {
      add_biases<true>(gemm, piece, sums);
      if (gemm.taps.saved != nullptr) store_sums<T, true>(gemm, piece, sums);
      const auto store = [&](auto function) {
        store_results<T, 1>(gemm, piece, [&](int /*block*/, int index, float(&values)[8]) {
#pragma unroll
          for (int i = 0; i < 8; ++i) values[i] = function(sums[0][index + i], sums[1][index + i]);
        });
      };
      if (clamps) return store([&](float g, float u) { return clamped_swiglu(activation, g, u); });
      return store([](float g, float u) { return swiglu(g, u); });
    }
  }
  store_activated<T>(gemm, piece, sums);
}

}  // namespace moekit::cuda::sm90
