#include "cuda/sm80/kernel.cuh"

namespace moekit::cuda::sm80 {
namespace {

template <typename Tile>
class DenseMultiplier {
 public:
  __device__ DenseMultiplier(const Gemm& /*gemm*/, const BlockTile& tile) : tokens_(tile.tokens.rows) {}

  __device__ void add_stage(const unsigned char* stage, typename Tile::Sums& sums) const {
    if (Tile::kTokenGroups == 1 || tokens_ > Tile::kTokens - 16) {
      add<true>(shared_address(stage), sums);
    } else {
      add<false>(shared_address(stage), sums);
    }
  }
  __device__ void finish(typename Tile::Sums& /*sums*/) const {}

 private:
  // With kFull, every group has tokens, and the loop is free of branches.
  template <bool kFull>
  __device__ void add(std::uint32_t stage, typename Tile::Sums& sums) const {
    const int lane = threadIdx.x % kWarpSize;
#pragma unroll
    for (int part = 0; part < 4 * Tile::kSlabs; ++part) {
      const int slab = part / 4;
      const int step = part % 4;
      Fragment weights[Tile::kRowGroups];
#pragma unroll
      for (int group = 0; group < Tile::kRowGroups; ++group) {
        const int row = Tile::first_row(group);
        const std::uint32_t offset =
            Tile::kTransposed
                ? swizzled(row / 64 * 64 + step * 16 + lane / 16 * 8 + lane % 8, row % 64 / 8 + lane / 8 % 2)
                : swizzled(row + lane % 16, 2 * step + lane / 16);
        load_matrices<Tile::kTransposed>(weights[group], stage + slab * Tile::kRows * kLineBytes + offset);
      }
#pragma unroll
      for (int index = 0; index < Tile::kTokenGroups; ++index) {
        if (!kFull && Tile::first_token(index) >= tokens_) break;
        multiply_step<typename Tile::Type>(
            sums, index,
            stage + Tile::kTokensOffset + slab * Tile::kSlabBytes + Tile::first_token(index) * kLineBytes,
            step, [&](int group) -> const Fragment& { return weights[group]; });
      }
    }
  }

  int tokens_;
};

template <typename T, bool kWeightsTransposed>
struct Dense {
  using Type = T;
  static constexpr int kBits = 16;
  static constexpr int kRecordBytes = 0;
  static constexpr bool kTransposed = kWeightsTransposed;
  template <typename Tile>
  using Multiplier = DenseMultiplier<Tile>;
};

template <typename Tile>
__global__ void __launch_bounds__(kThreads) dense_kernel(const __grid_constant__ BlockGemm work) {
  wait_for_previous_kernel();
  multiply_tile<Tile>(work, blockIdx.x);
}

template <typename Operands, int kTactic>
void launch(const BlockGemm& work, void* stream) {
  using Sizes = Tile<Operands, kTactic>;
  launch_chained(dense_kernel<Sizes>,
                 {block_count(work, Sizes::kRows, Sizes::kTokens), kThreads, Sizes::kSharedBytes}, work,
                 stream);
}

template <typename Operands>
void launch_tactic(int tactic, const BlockGemm& work, void* stream) {
  constexpr std::array kLaunchers = {launch<Operands, kNarrow>, launch<Operands, kMedium>,
                                     launch<Operands, kWide>};
  kLaunchers.at(tactic)(work, stream);
}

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
