#include "cuda/counters.cuh"
#include "cuda/formats/e4m3.cuh"
#include "cuda/formats/fp4.cuh"
#include "cuda/formats/group_scales.cuh"
#include "cuda/formats/int4.cuh"
#include "cuda/formats/int8.cuh"
#include "cuda/input_pass.cuh"
#include "cuda/sm80/kernel.cuh"

namespace moekit::cuda::sm80 {
namespace {

// Expands the weights in registers. Their products are scaled and added to the sums wherever a scale
// changes, and after each 128 inputs.
template <typename Codec, typename Tile>
class ExpandingMultiplier {
 public:
  __device__ ExpandingMultiplier(const Gemm& gemm, const BlockTile& tile)
      : gemm_(gemm),
        tile_(tile.tokens),
        rows_(gemm, tile.weight_tile, Tile::kRows / 2, Tile::first_row),
        scales_(gemm, rows_, tile.tokens.expert) {}

  __device__ void add_stage(const unsigned char* stage, typename Tile::Sums& sums) {
    static_assert(Tile::kTokenWarps == 1);
#pragma unroll 1
    for (int slab = 0; slab < Tile::kSlabs; ++slab) {
      const std::uint32_t tokens = shared_address(stage) + Tile::kTokensOffset + slab * Tile::kSlabBytes;
      const auto* token_scales =
          reinterpret_cast<const float*>(stage + Tile::kScalesOffset) + slab / 2 * Tile::kTokens;
      Codec codecs[Tile::kRowGroups];
#pragma unroll
      for (int group = 0; group < Tile::kRowGroups; ++group) {
        codecs[group].read(WeightTile<Tile::kRows, Tile::kSlabs>{stage}, Tile::first_row(group), slab);
      }
#pragma unroll
      for (int unit = 0; unit < 2; ++unit) {
        Fragment fragments[Tile::kRowGroups][2];
        scales_.expand(codecs, 2 * unit, fragments);
        scales_.enter(codecs, 2 * unit);
#pragma unroll
        for (int i = 0; i < 2 * Tile::kTokenGroups; ++i) {
          if (i / 2 * 16 >= tile_.rows) break;
          multiply_step<typename Codec::Type>(
              products_, i / 2, tokens + i / 2 * 16 * kLineBytes, 2 * unit + i % 2,
              [&](int group) -> const Fragment& { return fragments[group][i % 2]; });
        }
        if (scales_.changes() || (unit == 1 && slab % 2 == 1)) {
          add_scaled(sums, products_, scales_, gemm_.input_scales == nullptr ? nullptr : token_scales);
          for_each_sum(products_, [](float& product, int, int, int) { product = 0; });
        }
      }
    }
  }

  __device__ void finish(typename Tile::Sums& sums) const {
    if constexpr (Codec::kFactor != 1) {
      scale_rows(sums, [&](int group, int /*upper*/) {
        return Codec::kFactor * rows_.matrices[group]->global_scale(tile_.expert);
      });
    }
  }

 private:
  const Gemm& gemm_;
  TokenTile tile_;
  ThreadRows<Tile::kRowGroups> rows_;
  RowScales<Codec, Tile::kRowGroups> scales_;
  typename Tile::Sums products_ = {};
};

template <typename Codec>
struct Expanding : StoredAsRows {
  using Type = typename Codec::Type;
  static constexpr int kBits = Codec::kBits;
  static constexpr int kRecordBytes = Codec::kRecordBytes;
  template <typename Tile>
  using Multiplier = ExpandingMultiplier<Codec, Tile>;
};

// The first blocks to start run the pass, and the rest wait for them. Returns this block's number among
// the rest, or a negative one.
__device__ __noinline__ int run_pass_first(const FusedGemm& work) {
  extern __shared__ __align__(128) int ticket[];
  unsigned* const progress = work.counters + 1;
  if (threadIdx.x == 0) ticket[0] = static_cast<int>(count_around(work.counters, gridDim.x));
  __syncthreads();
  const int block = ticket[0];
  if (block < work.pass_blocks) {
    run_pass_block(work.pass, work.slots, work.tiles, block);
  } else if (threadIdx.x == 0) {
    wait_for_count(progress, work.pass_blocks);
  }
  __syncthreads();
  // Every block counts, so that the last returns the counter to zero.
  if (threadIdx.x == 0) {
    if (block < work.pass_blocks) release_writes();
    count_around(progress, gridDim.x);
  }
  return block - work.pass_blocks;
}

template <typename Tile>
__global__ void __launch_bounds__(kThreads) expanding_kernel(const __grid_constant__ FusedGemm work) {
  wait_for_previous_kernel();
  const int block = work.pass_blocks == 0 ? static_cast<int>(blockIdx.x) : run_pass_first(work);
  if (block >= 0) multiply_tile<Tile>(work, block);
}

template <typename Operands, int kTactic>
void launch(const FusedGemm& work, void* stream) {
  using Sizes = Tile<Operands, kTactic>;
  const std::int64_t blocks = work.pass_blocks + block_count(work, Sizes::kRows, Sizes::kTokens);
  launch_chained(expanding_kernel<Sizes>, {blocks, kThreads, Sizes::kSharedBytes}, work, stream);
}

template <typename Codec>
void launch_tactic(int tactic, const FusedGemm& work, void* stream) {
  constexpr std::array kLaunchers = {launch<Expanding<Codec>, kNarrow>, launch<Expanding<Codec>, kMedium>};
  kLaunchers.at(tactic)(work, stream);
}

template <typename T>
void launch_format(int tactic, const FusedGemm& work, void* stream) {
  switch (work.gemm.format) {
    case Format::mxfp4:
      return launch_tactic<Mxfp4<T>>(tactic, work, stream);
    case Format::nvfp4:
      return launch_tactic<Nvfp4<T>>(tactic, work, stream);
    case Format::int4:
      return launch_tactic<Int4<T>>(tactic, work, stream);
    case Format::int8:
      return launch_tactic<Int8<T>>(tactic, work, stream);
    default:
      return launch_tactic<E4m3<T>>(tactic, work, stream);
  }
}

}  // namespace

void multiply_quantized(int tactic, const FusedGemm& work, void* stream) {
  if (work.gemm.input_type == DType::fp16) return launch_format<__half>(tactic, work, stream);
  launch_format<__nv_bfloat16>(tactic, work, stream);
}

}  // namespace moekit::cuda::sm80
