#pragma once

#include "cuda/decode/split/runs.cuh"
#include "cuda/formats/fragment.cuh"
#include "cuda/input_pass.cuh"
#include "cuda/quantizing.cuh"

// A block keeps the inputs of its whole share of a GEMM in shared memory, and quantises them for itself.
namespace moekit::cuda::decode::split {

__device__ inline std::uint32_t halves_of_e4m3(std::uint16_t codes) {
  std::uint32_t pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(codes));
  return pair;
}

// Each of the share's tiles has Arguments::tile_rows rows here. Those past its last token keep old values,
// whose sums are never stored.
struct Inputs {
  alignas(kChunkBytes) unsigned char values[kInputBytes];
  // For each 128 values.
  float scales[kInputBytes / (2 * kInputBlock)];
  // For each kPassChunk values, if a scale spans the row.
  unsigned largest[kInputBytes / (2 * kPassChunk) + kWarpSize];
};

template <typename Codec, int kWarps>
class InputLoader {
 public:
  __device__ InputLoader(const Arguments& arguments, const Phase& phase, const TokenTiles& tiles,
                         const Share& share, int warp, Inputs& inputs)
      : arguments_(arguments),
        phase_(phase),
        tiles_(tiles),
        inputs_(inputs),
        warp_(warp),
        first_tile_(share.first / phase.parts),
        end_tile_(share.count == 0 ? 0 : (share.first + share.count - 1) / phase.parts + 1) {}

  [[nodiscard]] __device__ int first_tile() const { return first_tile_; }
  [[nodiscard]] __device__ int end_tile() const { return end_tile_; }

  __device__ void start() const {
    const Gemm& gemm = phase_.gemm;
    for_each_row([&](const TokenTile& tile, int index, int row, int first_chunk) {
      const int sorted = tile.first_row + index;
      const int source_row =
          gemm.input_row == InputRow::token ? tiles_.slots[sorted] / arguments_.top_k : sorted;
      const T* const source = static_cast<const T*>(gemm.input) + source_row * gemm.input_stride;
#pragma unroll 1
      for (int column = own_column(first_chunk); column < phase_.padded_depth; column += kWarps * kPassChunk)
        copy_chunk(shared_address(place(row, column)), source + column, column < gemm.depth);
    });
    commit_copies();
  }

  // All warps call it.
  __device__ void finish() const {
    wait_for_copies<0>();
    if constexpr (Codec::kBits < 16) {
      if (phase_.pass.format == InputFormat::fp8_token) measure();
      if (phase_.pass.format != InputFormat::plain) quantize();
    }
    __syncthreads();
  }

 private:
  using T = typename Codec::Type;
  static constexpr int kLaneValues = kPassChunk / kWarpSize;

  static __device__ int own_column(int chunk) { return chunk * kPassChunk + lane_index() * kLaneValues; }
  [[nodiscard]] __device__ int row_chunks() const {
    return static_cast<unsigned>(phase_.padded_depth) / kPassChunk;
  }
  [[nodiscard]] __device__ uint4* place(int row, int column) const {
    return reinterpret_cast<uint4*>(inputs_.values + row * phase_.row_bytes() + column * sizeof(T));
  }

  // Calls visit(tile, index in the tile, row here, this warp's first chunk). Warps take chunks in turn, on
  // from one row into the next.
  template <typename Visit>
  __device__ void for_each_row(Visit visit) const {
    const int turn = static_cast<unsigned>(row_chunks()) % kWarps;
    int first_chunk = warp_;
#pragma unroll 1
    for (int index = first_tile_; index < end_tile_; ++index) {
      const TokenTile tile = tiles_.tiles[index];
#pragma unroll 1
      for (int row = 0; row < tile.rows; ++row) {
        visit(tile, row, (index - first_tile_) * arguments_.tile_rows + row, first_chunk);
        first_chunk += first_chunk < turn ? kWarps - turn : -turn;
      }
    }
  }

  __device__ void measure() const {
    for_each_row([&](const TokenTile& /*tile*/, int /*index*/, int row, int first_chunk) {
#pragma unroll 1
      for (int chunk = first_chunk; chunk < row_chunks(); chunk += kWarps) {
        const uint4 pairs = *place(row, own_column(chunk));
        const unsigned largest =
            __reduce_max_sync(kWholeWarp, largest_bits({pairs.x, pairs.y, pairs.z, pairs.w}));
        if (lane_index() == 0) inputs_.largest[row * row_chunks() + chunk] = largest;
      }
    });
    __syncthreads();
  }

  // Replaces the values with their codes, which T holds exactly.
  __device__ void quantize() const {
    const InputPass& pass = phase_.pass;
    for_each_row([&](const TokenTile& tile, int /*index*/, int row, int first_chunk) {
      unsigned row_largest = 0;
      if (pass.format == InputFormat::fp8_token) {
#pragma unroll 1
        for (int chunk = lane_index(); chunk < row_chunks(); chunk += kWarpSize)
          row_largest = max(row_largest, inputs_.largest[row * row_chunks() + chunk]);
        row_largest =
            __float_as_uint(float_of_bits(__reduce_max_sync(kWholeWarp, row_largest), pass.source_type));
      }
#pragma unroll 1
      for (int chunk = first_chunk; chunk < row_chunks(); chunk += kWarps) {
        uint4& pairs = *place(row, own_column(chunk));
        float scale = 0;
        if (kIsHalf<T> && pass.format == InputFormat::fp8_block && pass.source_type == DType::bf16) {
          scale = quantize_block(pairs);
        } else {
          float values[kLaneValues];
          scale = InputPassWarp(pass, arguments_.slots, tile)
                      .quantize_chunk(pairs, tile.expert, row_largest, values);
          write_rounded(reinterpret_cast<T*>(&pairs), values);
        }
        const unsigned column = row * phase_.padded_depth + own_column(chunk);
        if (column % kInputBlock == 0) inputs_.scales[column / kInputBlock] = scale;
      }
    });
  }

  // The commonest case, from bf16 to fp16, in a third of the instructions. Returns the scale.
  static __device__ float quantize_block(uint4& chunk) {
    const std::uint32_t pairs[] = {chunk.x, chunk.y, chunk.z, chunk.w};
    const unsigned own = largest_bits(pairs);
    const bool upper = lane_index() >= kInputBlock / kLaneValues;
    const unsigned lower_largest = __reduce_max_sync(kWholeWarp, upper ? 0 : own);
    const unsigned upper_largest = __reduce_max_sync(kWholeWarp, upper ? own : 0);
    const BlockQuantizer<__nv_bfloat16> quantizer(InputFormat::fp8_block,
                                                  upper ? upper_largest : lower_largest);
    const std::uint32_t low = quantizer.codes(pairs[0], pairs[1]);
    const std::uint32_t high = quantizer.codes(pairs[2], pairs[3]);
    chunk = {halves_of_e4m3(low), halves_of_e4m3(low >> 16), halves_of_e4m3(high),
             halves_of_e4m3(high >> 16)};
    return quantizer.scale();
  }

  const Arguments& arguments_;
  const Phase& phase_;
  const TokenTiles& tiles_;
  Inputs& inputs_;
  int warp_;
  int first_tile_;
  int end_tile_;
};

}  // namespace moekit::cuda::decode::split
