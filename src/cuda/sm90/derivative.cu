// dy through the down weights, with SwiGLU's derivative as its epilogue. A consumer rounds g into its panels
// as GEMM 2 does. That frees its registers, so it then walks the rows with many loads of what was saved in
// flight, writes dz, and leaves p in the panels for TMA to store.

#include "cuda/sm90/dense_math.cuh"
#include "cuda/sm90/kernel.cuh"
#include "cuda/training/slot_gradients.cuh"

namespace moekit::cuda::sm90 {
namespace {

using training::kVector;

template <typename T>
struct DerivativeMath : DenseMath<T, true> {
  static constexpr int kRowLanes = Derivative::kDotColumns / kVector;
  static constexpr int kRowsPerPass = kWarpgroupThreads / kRowLanes;
  static constexpr int kPassesAhead = 4;

  using Vector = Packed<std::uint32_t, kVector / 2>;

  // What one thread needs for one row, besides g.
  struct Saved {
    Vector gate;
    Vector up;
  };

  template <typename Tile>
  static __device__ void revise_panels(const KernelArguments& arguments, const Piece<Tile>& piece) {
    static_assert(Tile::kConsumerRows == Derivative::kDotColumns);
    static_assert(Tile::kTokens <= 2 * kRowLanes * kRowsPerPass && kRowLanes % kPassesAhead == 0);
    const Gemm& gemm = arguments.gemms[1];
    const Derivative& derivative = arguments.derivative;
    const TokenTile tile = piece.rows.tile;
    if (piece.weight_tile * Derivative::kDotColumns >= gemm.width || tile.rows == 0) return;
    const int lane = threadIdx.x % kRowLanes;
    const int own_row = threadIdx.x % kWarpgroupThreads / kRowLanes;
    const int output = piece.weight_tile * Derivative::kDotColumns + lane * kVector;
    const bool in_range = output < gemm.width;

    // Rows and columns past the edges repeat others, and are never stored.
    const auto row_of = [&](int pass) { return min(pass * kRowsPerPass + own_row, tile.rows - 1); };
    const auto fetch = [&](int pass) {
      const T* gate = static_cast<const T*>(gemm.taps.saved) + (in_range ? output : 0) +
                      std::int64_t{tile.first_row + row_of(pass)} * gemm.taps.stride;
      return Saved{read_once(gate), read_once(gate + gemm.taps.up_offset)};
    };
    Saved ahead[kPassesAhead];
#pragma unroll
    for (int i = 0; i < kPassesAhead; ++i) ahead[i] = fetch(i);
    // Each lane of a row looks up the routing weights of two passes.
    const float early_weight = piece.rows.routing_weight(row_of(lane));
    const float late_weight = piece.rows.routing_weight(row_of(kRowLanes + lane));
    auto* const panels = piece.shared.stages[Tile::kept_slot(piece.stage.slot, piece.consumer)] +
                         lane / kLineChunks * Tile::kSlabBytes + swizzled(own_row, lane % kLineChunks);
    const training::PartOrder order{2, gemm.width, derivative.interleaved};
    const int dot_parts = ceil_div(gemm.width, Derivative::kDotColumns);
    sync_warpgroup(piece.consumer);

#pragma unroll 1
    for (int first = 0; first * kRowsPerPass < tile.rows; first += kPassesAhead) {
      const float weights = first < kRowLanes ? early_weight : late_weight;
#pragma unroll
      for (int i = 0; i < kPassesAhead; ++i) {
        const int pass = first + i;
        T* const place = reinterpret_cast<T*>(panels + pass * kRowsPerPass * kLineBytes);
        training::SlotValues<kVector> values;
        training::load_floats(&ahead[i].gate, kDTypeOf<T>, 0, values.gate);
        training::load_floats(&ahead[i].up, kDTypeOf<T>, 0, values.up);
        training::load_floats(place, kDTypeOf<T>, 0, values.g);
        if ((pass + kPassesAhead) * kRowsPerPass < tile.rows) ahead[i] = fetch(pass + kPassesAhead);
        float dot = values.differentiate({}, __shfl_sync(kWholeWarp, weights, pass, kRowLanes), 0);
        dot = training::sum_over_lanes<kRowLanes>(in_range ? dot : 0);
        write_rounded(place, values.p);
        const int index = pass * kRowsPerPass + own_row;
        if (index >= tile.rows || !in_range) continue;
        const std::int64_t row = tile.first_row + index;
        values.store_parts(derivative.dz, kDTypeOf<T>, order, row, output, 1);
        if (lane == 0) derivative.dots[row * dot_parts + piece.weight_tile] = dot;
      }
    }
  }

  static __device__ Vector read_once(const T* source) {
    const uint4 words = __ldcs(reinterpret_cast<const uint4*>(source));
    return {{words.x, words.y, words.z, words.w}};
  }
};

template <typename T>
void launch_for(const Launch& launch) {
  launch_tile<Tile<DerivativeMath<T>, kWidePair>>(launch);
}

}  // namespace

void launch_derivative(const Launch& launch, DType type) {
  (type == DType::fp16 ? launch_for<__half> : launch_for<__nv_bfloat16>)(launch);
}

}  // namespace moekit::cuda::sm90
