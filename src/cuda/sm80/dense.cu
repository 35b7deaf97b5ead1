#include "cuda/sm80/kernel.cuh"

namespace moekit::cuda::sm80 {
namespace {

// A warp's operands for one step of 16 inputs, with its first kTokenGroups groups of tokens.
template <typename Tile, int kTokenGroups>
class Step {
 public:
  __device__ void read(std::uint32_t stage, int part) {
    const unsigned lane = threadIdx.x % kWarpSize;
    const unsigned row = Tile::first_row(0);
    const int slab = part / 4;
    const int step = part % 4;
    const std::uint32_t weights =
        stage + kept(Tile::kTransposed
                         ? swizzled(row / 64 * 64 + lane / 16 * 8 + lane % 8, row % 64 / 8 + lane / 8 % 2)
                         : swizzled(row + lane % 16, lane / 16));
    const std::uint32_t tokens = stage + kept(Tile::first_token(0) * kLineBytes + token_fragment_offset());
#pragma unroll
    for (int group = 0; group < kTokenGroups; ++group) {
      load_matrices<false>(tokens_[group], along_line(tokens, step) + Tile::kTokensOffset +
                                               slab * Tile::kSlabBytes +
                                               group * Tile::kTokenWarps * 16 * kLineBytes);
    }
#pragma unroll
    for (int group = 0; group < Tile::kRowGroups; ++group) {
      const int lines = slab * Tile::kRows + 16 * (Tile::kTransposed ? step : group);
      load_matrices<Tile::kTransposed>(
          weights_[group], along_line(weights, Tile::kTransposed ? group : step) + lines * kLineBytes);
    }
  }

  __device__ void add_to(typename Tile::Sums& sums) const {
#pragma unroll
    for (int group = 0; group < Tile::kRowGroups; ++group) {
#pragma unroll
      for (int index = 0; index < kTokenGroups; ++index) {
        multiply_fragments<typename Tile::Type>(&sums[group][8 * index], weights_[group], tokens_[index]);
      }
    }
  }

 private:
  Fragment weights_[Tile::kRowGroups];
  Fragment tokens_[kTokenGroups];
};

template <typename T, bool kWeightsTransposed>
struct Dense {
  using Type = T;
  static constexpr int kBits = 16;
  static constexpr int kRecordBytes = 0;
  static constexpr bool kTransposed = kWeightsTransposed;

  // Each step's operands are read during the step before, even across the barrier between two stages.
  template <typename Tile>
  static __device__ void multiply(const Gemm& gemm, const TileRows& rows, int weight_tile, Steps steps,
                                  unsigned char* shared, typename Tile::Sums& sums) {
    constexpr int kParts = 4 * Tile::kSlabs;
    const LineLoader<Tile> weights(gemm, rows.tile.expert, weight_tile);
    const TokenLoader<Tile> tokens(gemm, rows);
    const std::uint32_t ring = shared_address(shared);
    const auto load = [&](int index, std::uint32_t stage) {
      // Past the depth, nothing is read.
      const int step = Tile::kSplits && index >= steps.count ? ceil_div(gemm.depth, Tile::kStageDepth)
                                                             : steps.first + index;
      weights.load(step, stage);
      tokens.load(step, stage + Tile::kTokensOffset);
      commit_copies();
    };
#pragma unroll 1
    for (int index = 0; index < Tile::kStages; ++index) load(index, ring + index * Tile::kStageBytes);
    wait_for_copies<Tile::kStages - 1>();
    __syncthreads();

    const auto run = [&]<int kTokenGroups>(Step<Tile, kTokenGroups> even) {
      Step<Tile, kTokenGroups> odd;
      std::uint32_t stage = ring;
      even.read(stage, 0);
      const int end = steps.count + Tile::kStages;
#pragma unroll 1
      for (int ahead = Tile::kStages; ahead < end; ++ahead) {
#pragma unroll
        for (int part = 1; part < kParts; ++part) {
          (part % 2 == 0 ? even : odd).read(stage, part);
          (part % 2 == 0 ? odd : even).add_to(sums);
        }
        wait_for_copies<Tile::kStages - 2>();
        __syncthreads();
        const std::uint32_t spent = stage;
        stage = stage == ring + (Tile::kStages - 1) * Tile::kStageBytes ? ring : stage + Tile::kStageBytes;
        even.read(stage, 0);
        load(ahead, spent);
        odd.add_to(sums);
      }
    };
    // A loop for each count of tokens, since a branch within one would keep its steps from overlapping.
    if constexpr (Tile::kTokenGroups == 4) {
      const int groups = ceil_div(rows.tile.rows, 16 * Tile::kTokenWarps);
      if (groups <= 2) return run(Step<Tile, 2>{});
      if (groups == 3) return run(Step<Tile, 3>{});
    }
    run(Step<Tile, Tile::kTokenGroups>{});
  }
};

template <typename T>
void launch_layout(int tactic, const BlockGemm& work, void* stream) {
  if (work.gemm.layout == WeightLayout::rows) return launch_tactic<Dense<T, false>>(tactic, work, stream);
  launch_tactic<Dense<T, true>>(tactic, work, stream);
}

}  // namespace

void multiply_dense(int tactic, const BlockGemm& work, void* stream) {
  if (work.gemm.input_type == DType::fp16) return launch_layout<__half>(tactic, work, stream);
  launch_layout<__nv_bfloat16>(tactic, work, stream);
}

}  // namespace moekit::cuda::sm80
