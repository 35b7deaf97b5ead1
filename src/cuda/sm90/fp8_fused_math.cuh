#pragma once

#include "cuda/quantizing.cuh"
#include "cuda/sm90/bulk_store.cuh"
#include "cuda/sm90/matrix_store.cuh"

namespace moekit::cuda::sm90 {

// FP8 blocks for many tokens. Here the tokens lie on wgmma's M side, in blocks of 64, and a consumer's 128
// weight rows on its N side. A thread then holds only two tokens of a block, so scaling a product takes one
// instruction, and GEMM 1's epilogue can quantise its own results.
template <typename T>
struct Fp8FusedMath {
  using Type = T;
  static constexpr Family kFamily = Family::fp8_fused;
  static constexpr int kBits = 8;
  static constexpr int kRecordBytes = 0;
  static constexpr bool kTransposed = false;

  template <typename Tile>
  static __device__ void multiply(const Piece<Tile>& piece, Sums<Tile>& sums) {
    const int steps = Tile::stages_of(piece.gemm);
    const int releases = piece.keeps_stages ? steps - kKeptStages : steps;
    const bool both_blocks = has_both_blocks(piece);
    const float* scales = nullptr;
    std::uint32_t own_scale = token_of(0, 0) * kScaleRun;
    // Or ptxas works it out again between the products.
    pin(own_scale);
    float partial[kCount] = {};
    __builtin_assume(steps > 0);
#pragma unroll 1
    for (int step = 0; step < steps; ++step, piece.stage.advance(), ++scales) {
      const int slot = piece.stage.slot;
      const TileDescriptor weights(piece.shared.weights_address(slot) + piece.first_row() * kLineBytes);
      const TileDescriptor tokens(piece.shared.tokens_address(slot));
      if (step % kScaleRun == 0) scales = piece.shared.scale_run(piece.stage);
      piece.wait_for_stage();
#pragma unroll
      for (int block = 0; block < 2; ++block) {
        if (block == 1 && !both_blocks) break;
        begin_products();
#pragma unroll
        for (int offset = 0; offset < kLineBytes; offset += kStepBytes) {
          start_fp8_product(partial, tokens.at(block * kBlockRows * kLineBytes + offset), weights.at(offset),
                            offset > 0);
        }
        commit_products();
        // Or ptxas starts on the scales between the products, which then wait for them.
        __syncwarp();
        float factors[2][2];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          factors[i / 2][i % 2] = scales[(Tile::kTokens + 2 * piece.consumer + i / 2) * kScaleRun] *
                                  scales[own_scale + (block * kBlockRows + i % 2 * 8) * kScaleRun];
        }
        pin(factors);
        wait_for_products<0>();
        pin(partial);
        if ((block == 1 || !both_blocks) && step < releases) piece.release(slot);
#pragma unroll
        for (int i = 0; i < kCount; ++i)
          sums[block][i] = fmaf(partial[i], factors[i / (kCount / 2)][i / 2 % 2], sums[block][i]);
      }
    }
  }

  // Activates, and writes what `pass` would make of that. Each consumer has half of a block's 128 outputs.
  template <typename Tile>
  static __device__ void store_first(const InputPass& pass, const Piece<Tile>& piece, Sums<Tile>& sums) {
    const bool both_blocks = has_both_blocks(piece);
    const int quarter = threadIdx.x % 4;
    const auto largest_of = [&](int consumer) {
      return reinterpret_cast<unsigned*>(piece.shared.staging[consumer]);
    };
    tap_sums(piece, sums);
    std::uint32_t pairs[2][2][kPairs] = {};
#pragma unroll
    for (int block = 0; block < 2; ++block) {
      if (block == 1 && !both_blocks) break;
      activate_block(piece.gemm.activation, sums[block], pairs[block]);
#pragma unroll
      for (int upper = 0; upper < 2; ++upper) {
        unsigned largest = largest_bits(pairs[block][upper]);
        largest = max(largest, __shfl_xor_sync(kWholeWarp, largest, 1));
        largest = max(largest, __shfl_xor_sync(kWholeWarp, largest, 2));
        largest_of(piece.consumer)[token_of(block, upper)] = largest;
      }
    }
    if (piece.gemm.taps.wants_activations) {
      for_each_pair(
          piece, piece.gemm.output, piece.gemm.output_stride,
          [&](std::uint32_t& stored, int block, int i) { stored = pairs[block][i / 2 % 2][i / 4]; });
    }
    sync_warp_pair();

    // All rows are quantised before any is stored, so that their long chains of steps overlap.
    uint4 codes[4];
    float scales[4];
#pragma unroll
    for (int row = 0; row < 4; ++row) {
      const int token = token_of(row / 2, row % 2);
      const BlockQuantizer<T> quantizer(pass.format, max(largest_of(0)[token], largest_of(1)[token]));
      const auto& own = pairs[row / 2][row % 2];
      scales[row] = quantizer.scale();
      codes[row] = gather_adjacent({quantizer.codes(own[0], own[1]), quantizer.codes(own[2], own[3]),
                                    quantizer.codes(own[4], own[5]), quantizer.codes(own[6], own[7])});
    }
    const int output = piece.weight_tile * kBlockRows + quarter * kChunkBytes;
#pragma unroll
    for (int row = 0; row < 4; ++row) {
      const int token = token_of(row / 2, row % 2);
      const std::uint64_t sorted_row = static_cast<unsigned>(piece.rows.tile.first_row + token);
      if (token < piece.rows.tile.rows && output < pass.depth) {
        *reinterpret_cast<uint4*>(static_cast<unsigned char*>(pass.values) + sorted_row * pass.depth +
                                  output) = codes[row];
      }
      if (token < piece.rows.tile.rows && output % kInputBlock == 0)
        pass.scales[sorted_row * pass.scales_per_row + output / kInputBlock] = scales[row];
    }
  }

  template <typename Tile>
  static __device__ void stage_second(const Piece<Tile>& piece, const Sums<Tile>& sums) {
    const int lane = threadIdx.x % kWarpSize;
    sync_consumers();
#pragma unroll
    for (int block = 0; block < 2; ++block) {
      if (block == 1 && !has_both_blocks(piece)) break;
      const int token = Piece<Tile>::warp_row(block) + lane % 16;
#pragma unroll
      for (int i = 0; i < kCount; i += 8) {
        const float* values = sums[block] + i;
        store_matrices<false>(
            piece.panel_address(i / (kCount / 2)) + swizzled(token, i % (kCount / 2) / 4 + lane / 16),
            {round_pair<T>(values[0], values[1]), round_pair<T>(values[2], values[3]),
             round_pair<T>(values[4], values[5]), round_pair<T>(values[6], values[7])});
      }
    }
    publish_to_tma();
  }

 private:
  // A thread's sums of one block: the gate's, then those of the same outputs of `up`.
  static constexpr int kCount = 64;
  // Its pairs of adjacent activations for one token.
  static constexpr int kPairs = kCount / 8;

  template <typename Tile>
  static __device__ bool has_both_blocks(const Piece<Tile>& piece) {
    return __any_sync(kWholeWarp, piece.rows.tile.rows > kBlockRows);
  }
  static __device__ int token_of(int block, int upper) {
    return block * kBlockRows + threadIdx.x % kWarpgroupThreads / kWarpSize * 16 + upper * 8 +
           threadIdx.x % kWarpSize / 4;
  }
  // With the other consumer's warp that holds the same tokens.
  static __device__ void sync_warp_pair() {
    asm volatile("bar.sync %0, 64;" ::"r"(2 + kConsumers + threadIdx.x / kWarpSize % 4) : "memory");
  }

  // Calls visit(the place of two adjacent outputs in a matrix of sorted rows, block, index of their first
  // sum).
  template <typename Tile, typename Visit>
  static __device__ void for_each_pair(const Piece<Tile>& piece, const void* matrix, std::int64_t stride,
                                       Visit visit) {
    const int first = piece.weight_tile * kBlockRows + threadIdx.x % 4 * 2;
#pragma unroll
    for (int row = 0; row < 4; ++row) {
      const int token = token_of(row / 2, row % 2);
      const int outputs = token < piece.rows.tile.rows ? piece.gemm.width - first : 0;
      T* const place =
          static_cast<T*>(const_cast<void*>(matrix)) + (piece.rows.tile.first_row + token) * stride + first;
#pragma unroll
      for (int pair = 0; pair < kPairs; ++pair) {
        if (8 * pair < outputs)
          visit(*reinterpret_cast<std::uint32_t*>(place + 8 * pair), row / 2, 4 * pair + row % 2 * 2);
      }
    }
  }

  template <typename Tile>
  static __device__ void tap_sums(const Piece<Tile>& piece, Sums<Tile>& sums) {
    const SumTaps& taps = piece.gemm.taps;
    const auto for_both_parts = [&](const void* matrix, auto visit) {
      if (matrix == nullptr) return;
#pragma unroll
      for (int part = 0; part < 2; ++part) {
        for_each_pair(piece, static_cast<const T*>(matrix) + part * taps.up_offset, taps.stride,
                      [&](std::uint32_t& pair, int block, int i) {
                        visit(pair, sums[block][part * kCount / 2 + i],
                              sums[block][part * kCount / 2 + i + 1]);
                      });
      }
    };
    for_both_parts(taps.adapter_terms, [](std::uint32_t pair, float& low, float& high) {
      low += widen_pair<T>(pair).x;
      high += widen_pair<T>(pair).y;
    });
    for_both_parts(taps.saved,
                   [](std::uint32_t& pair, float low, float high) { pair = round_pair<T>(low, high); });
  }

  static __device__ void activate_block(const Activation& activation, const float (&sums)[kCount],
                                        std::uint32_t (&pairs)[2][kPairs]) {
    const auto apply = [&](auto function) {
#pragma unroll
      for (int i = 0; i < kCount / 2; i += 2) {
        pairs[i / 2 % 2][i / 4] = round_pair<T>(function(sums[i], sums[kCount / 2 + i]),
                                                function(sums[i + 1], sums[kCount / 2 + i + 1]));
      }
    };
    if (activation.kind == Activation::Kind::swiglu)
      return apply([](float g, float u) { return swiglu(g, u); });
    apply([&](float g, float u) { return clamped_swiglu(activation, g, u); });
  }

  // Each of four lanes has 2 of every 8 codes of a token. Returns 16 adjacent ones instead.
  static __device__ uint4 gather_adjacent(uint4 words) {
    const auto trade = [](std::uint32_t& low, std::uint32_t& high, int distance) {
      const bool upper = (threadIdx.x & distance) != 0;
      const std::uint32_t other = __shfl_xor_sync(kWholeWarp, upper ? low : high, distance);
      low = upper ? other : low;
      high = upper ? high : other;
    };
    trade(words.x, words.y, 1);
    trade(words.z, words.w, 1);
    trade(words.x, words.z, 2);
    trade(words.y, words.w, 2);
    return {__byte_perm(words.x, words.y, 0x5410), __byte_perm(words.z, words.w, 0x5410),
            __byte_perm(words.x, words.y, 0x7632), __byte_perm(words.z, words.w, 0x7632)};
  }
};

}  // namespace moekit::cuda::sm90
