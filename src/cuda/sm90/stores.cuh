#pragma once

#include "cuda/sm90/pipeline.cuh"

// The epilogues. A consumer's sums have weight rows where memory wants adjacent outputs, so both turn them
// through a small staging buffer, a few tokens at a time.
namespace moekit::cuda::sm90 {

// Volatile, or the compiler would merge a choice among registers into an array in local memory.
__device__ inline void stage_sum(std::uint32_t address, float value) {
  asm volatile("st.shared.f32 [%0], %1;" ::"r"(address), "f"(value) : "memory");
}

// GEMM 1: fp32 sums pass through the activation. The loop is rolled, so each activation is compiled once.
template <typename T, typename Tile>
__device__ void store_activated(const Gemm& gemm, const Piece<Tile>& piece, const Sums<Tile>& sums) {
  using Staged = StagedSums<Tile::kConsumerRows>;
  constexpr int kBatch = 16;
  constexpr int kTokenBytes = Staged::kStride * sizeof(float);
  static_assert(kBatch * kTokenBytes <= Tile::kStagingBytes);
  const int thread = threadIdx.x % kWarpgroupThreads;
  const unsigned char* staging = piece.shared.staging[piece.consumer];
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

// Four 8×8 matrices of 16-bit values, each stored transposed. Each lane gives the address of one row.
__device__ inline void stage_transposed(std::uint32_t address, const std::uint32_t (&pairs)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
               "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
               : "memory");
}

template <typename Tile>
__device__ void add_bias(const Gemm& gemm, const Piece<Tile>& piece, Sums<Tile>& sums) {
  const auto bias = [&](int block, int upper) {
    const int output = piece.weight_tile * Tile::kConsumerRows + piece.warp_row(block) + 8 * upper +
                       threadIdx.x % kWarpSize / 4;
    return output < gemm.width ? read_bias(gemm.up, piece.rows.tile.expert, output) : 0;
  };
  update_rows(sums, bias, [](float& sum, float value) { sum += value; });
}

// GEMM 2: with no activation the sums can be rounded first, which halves the staging traffic.
template <typename T, typename Tile>
__device__ void store_rounded(const Gemm& gemm, const Piece<Tile>& piece, Sums<Tile>& sums) {
  constexpr int kBatch = Tile::kTokens % 32 == 0 ? 32 : 16;
  constexpr int kTokenBytes = Tile::kConsumerRows * sizeof(T) + kChunkBytes;
  constexpr int kLanesPerToken = Tile::kConsumerRows * sizeof(T) / kChunkBytes;
  constexpr int kTokensPerPass = kWarpgroupThreads / kLanesPerToken;
  static_assert(Tile::kTokens % kBatch == 0 && kBatch * kTokenBytes <= Tile::kStagingBytes);
  const int thread = threadIdx.x % kWarpgroupThreads;
  const unsigned char* staging = piece.shared.staging[piece.consumer];
  const int lane = thread % kWarpSize;
  const std::uint32_t matrix_row = shared_address(staging) + (lane / 16 * 8 + lane % 8) * kTokenBytes +
                                   (thread / kWarpSize * 16 + lane / 8 % 2 * 8) * sizeof(T);
  const int own_token = thread / kLanesPerToken;
  const int own_chunk = thread % kLanesPerToken;
  const int output = piece.weight_tile * Tile::kConsumerRows + own_chunk * (kChunkBytes / sizeof(T));
  const int own_rows = output < gemm.width ? piece.rows.tile.rows - own_token : 0;
  const std::uint32_t stride = gemm.output_stride;
  T* const destination = static_cast<T*>(gemm.output) + output;
  const bool scatters = Tile::kOwnSortSlots > 0 && gemm.scatters;

  if (gemm.up.bias != nullptr) add_bias(gemm, piece, sums);
#pragma unroll
  for (int first = 0; first < Tile::kTokens; first += kBatch) {
    if (first >= piece.rows.tile.rows) break;
    sync_warpgroup(piece.consumer);
#pragma unroll
    for (int i = 0; i < Tile::kBlocks * kBatch / 16; ++i) {
      const int block = i % Tile::kBlocks;
      const int token = i / Tile::kBlocks * 16;
      const float* values = &sums[block][(first + token) / 2];
      stage_transposed(matrix_row + token * kTokenBytes + block * kBlockRows * sizeof(T),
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

}  // namespace moekit::cuda::sm90
