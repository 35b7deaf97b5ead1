#pragma once

#include "cuda/decode/strand/shared.cuh"
#include "cuda/formats/running_scales.cuh"
#include "cuda/sm80/mma.cuh"
#include "cuda/sm90/wgmma.cuh"

// The products of a strand, in the order and with the instructions that give the sm90 kernel's bits.
//
// An object is one warp's part in one round. Each class has the constants kBits, kPieceBytes, kFactor,
// kHasGroups and kTakesFp8, and:
//   kSharesStrands, whether each warp takes the piece in its own place, and not a whole strand;
//   add(stage, pieces, sums), which waits for a stage with so many pieces of each strand, adds them and
//   releases it; finish(sums), after which the warp at a strand's first place has its sums.
// All tokens of a product are the same one, so sums 0 and 2 are those of rows lane / 4 and lane / 4 + 8.
namespace moekit::cuda::decode::strand {

// The places of a strand lie within those of a warpgroup.
inline constexpr int kGroupWarps = 4;

// One warp's part in one round.
struct Turn {
  Round round;
  int place;
  bool has_strand;
  // Its own, among those of its strand in a stage.
  int piece;
  // That of the first stage, among all pieces of the inputs, and of the share.
  int input_piece;
  int weight_piece;
};

__device__ inline void wait_for(const Cursor& stage) { shared_state().full[stage.slot].wait(stage.parity); }

__device__ inline void release(const Cursor& stage) {
  __syncwarp();
  shared_state().empty[stage.slot].arrive_once_per_warp();
}

// A piece, as the codecs read it.
struct Piece {
  const unsigned char* bytes;

  template <int kRecordBytes>
  [[nodiscard]] __device__ const unsigned char* values(int /*row*/, int slab) const {
    return bytes + slab * (kRecordValueBytes / 2);
  }
  template <int kRecordBytes>
  [[nodiscard]] __device__ const unsigned char* scales(int /*row*/, int slab) const {
    return bytes + kStrandRows * kLineBytes + slab * kHalfScaleBytes<kRecordBytes>;
  }
  [[nodiscard]] __device__ const unsigned char* line(int /*row*/, int /*index*/) const { return bytes; }
  [[nodiscard]] __device__ const unsigned char* lines(int /*slab*/) const { return bytes; }
};

// A warp takes a strand through one chain of mma.sync, which sums 16 inputs just as wgmma does. Or, if
// kSplits is set, each warp takes the piece in its own place.
template <typename Codec, bool kSplits = false>
class ChainMath {
 public:
  using Type = typename Codec::Type;
  using Weights = Codec;
  static constexpr bool kHasGroups =
      Codec::kScaling == Scaling::groups || Codec::kScaling == Scaling::exponents;
  static constexpr bool kTakesFp8 = false;
  static_assert(Codec::kScaling == Scaling::folded || kHasGroups);
  // As sm90 does; see running_scales.cuh.
  static constexpr bool kRescales = Codec::kScaling == Scaling::groups && !kSplits;
  static constexpr int kBits = Codec::kBits;
  static constexpr int kSlabs = box_depth(kBits) / kRecordDepth;
  static constexpr int kPieceBytes = kBits == 4 ? kSlabs * Codec::kRecordBytes / 2 : kStrandRows * kLineBytes;
  static constexpr float kFactor = kRescales ? 1 : Codec::kFactor;
  static constexpr bool kSharesStrands = kSplits;

  __device__ ChainMath(const Arguments& arguments, const Phase& phase, const Turn& turn)
      : phase_(phase),
        turn_(turn),
        terms_(reinterpret_cast<const RowPairTerms*>(find(phase.group_terms)) +
               turn.weight_piece * kPieceTerms + lane_index() / 4),
        inputs_(shared_address(find(arguments.inputs)) + turn.input_piece * kInputBytes +
                lane_index() / 8 * kChunkBytes) {}

  __device__ void add(const Cursor& stage, int pieces, float (&sums)[4]) {
    Piece piece{stage.piece<ChainMath>(turn_.place)};
    const int own_pieces = kSplits ? int{turn_.piece < pieces} : pieces;
    const int input_step = kInputBytes << (kSplits ? turn_.round.shift : 0);
    wait_for(stage);
#pragma unroll 1
    for (int left = turn_.has_strand ? own_pieces : 0; left > 0;
         --left, piece.bytes += kPieceBytes, inputs_ += input_step) {
      if constexpr (kHasGroups) {
        add_groups(piece, sums);
      } else {
        add_slabs<kSlabs>(piece, 0, sums, [](int /*index*/) { return TermPair{}; });
      }
    }
    release(stage);
  }

  __device__ void finish(float (&sums)[4]) const {
    if constexpr (kRescales) {
#pragma unroll
      for (int upper = 0; upper < 2; ++upper)
        sums[2 * upper] = __fmul_rn(sums[2 * upper], units_[upper].value() * Codec::kFactor);
    }
    if (!kSplits || turn_.round.shift == 0) return;
    float4* const exchange = &shared_state().products[0][turn_.place][lane_index() / 4];
    if (lane_index() % 4 == 0) *exchange = {sums[0], sums[2], 0, 0};
    sm90::sync_warpgroup(turn_.place / kGroupWarps);
#pragma unroll
    for (int i = 1; i < kGroupWarps; ++i) {
      if (turn_.piece + i >= turn_.round.stage_pieces()) continue;
      sums[0] += exchange[8 * i].x;
      sums[2] += exchange[8 * i].y;
    }
    sm90::sync_warpgroup(turn_.place / kGroupWarps);
  }

 private:
  static constexpr int kInputBytes = box_depth(kBits) * sizeof(Type);
  static constexpr int kGroupSlabs = kGroupInputs / kRecordDepth;
  static constexpr bool kHasExponents = Codec::kScaling == Scaling::exponents;
  // RowTerms that can be returned.
  using TermPair = Packed<std::uint32_t, 2>;
  using RowPairTerms = Packed<GroupTerms, 2>;
  static constexpr int kPieceTerms = groups_per_piece(kBits) * kStrandRows / 2;

  // Calls before(index) ahead of each 32 inputs, for their RowTerms.
  template <int kCount, typename Before>
  __device__ void add_slabs(const Piece& piece, int first, float (&sums)[4], Before before) const {
#pragma unroll
    for (int slab = first; slab < first + kCount; ++slab) {
      Codec codec;
      codec.read(piece, 0, slab);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const TermPair terms = before(2 * (slab - first) + half);
        Fragment tokens;
        sm80::load_matrices<false>(tokens, inputs_ + (2 * slab + half) * 4 * kChunkBytes);
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          Fragment weights;
          if constexpr (kHasGroups && kBits == 4) {
            codec.expand_less(2 * half + i, terms.values, weights);
          } else {
            codec.expand(2 * half + i, terms.values, weights);
          }
          sm80::mma<Type>(sums, weights, tokens[2 * i], tokens[2 * i + 1]);
        }
      }
    }
  }

  __device__ void add_groups(const Piece& piece, float (&sums)[4]) {
#pragma unroll
    for (int group = 0; group < groups_per_piece(kBits); ++group) {
      const RowPairTerms pair = terms_[group * kStrandRows / 2];
      if constexpr (kSplits) {
        add_scaled(piece, group * kGroupSlabs, pair, sums);
      } else {
        if constexpr (kRescales) rescale(pair, sums);
        add_slabs<kGroupSlabs>(piece, group * kGroupSlabs, sums,
                               [&](int index) { return row_terms(pair, index); });
      }
    }
    terms_ += kPieceTerms << (kSplits ? turn_.round.shift : 0);
  }

  static __device__ TermPair row_terms(const RowPairTerms& pair, int index) {
    const auto term_of = [&](const GroupTerms& terms) {
      if constexpr (kHasExponents && !kSplits) {
        return Codec::factors_of(both_halves(terms.exponent(index)));
      } else {
        return kBits == 4 ? terms.bits : Codec::kPlainTerm;
      }
    };
    return {{term_of(pair.values[0]), term_of(pair.values[1])}};
  }

  // Sums each group apart, or with exponents each 32 inputs.
  __device__ void add_scaled(const Piece& piece, int first, const RowPairTerms& pair,
                             float (&sums)[4]) const {
    float unscaled[4] = {};
    const auto flush = [&](int index) {
#pragma unroll
      for (int upper = 0; upper < 2; ++upper) {
        const GroupTerms& terms = pair.values[upper];
        const float scale = kHasExponents ? float_of_bits(terms.exponent(index), DType::e8m0) : terms.scale;
        sums[2 * upper] = fmaf(unscaled[2 * upper], scale, sums[2 * upper]);
        unscaled[2 * upper] = unscaled[2 * upper + 1] = 0;
      }
    };
    add_slabs<kGroupSlabs>(piece, first, unscaled, [&](int index) {
      if (kHasExponents && index > 0) flush(index - 1);
      return row_terms(pair, index);
    });
    flush(2 * kGroupSlabs - 1);
  }

  // A unit over itself need not be 1, so only where sm90 converts its sums.
  __device__ void rescale(const RowPairTerms& pair, float (&sums)[4]) {
    const bool converts = (next_input_ & (phase_.scale_span - 1)) == 0 && next_input_ < phase_.depth;
    next_input_ += kGroupInputs;
#pragma unroll
    for (int upper = 0; upper < 2; ++upper) {
      const float ratio = units_[upper].enter(pair.values[upper].scale);
      sums[2 * upper] = __fmul_rn(sums[2 * upper], converts ? ratio : 1);
    }
  }

  const Phase& phase_;
  Turn turn_;
  const RowPairTerms* terms_;
  std::uint32_t inputs_;
  // With kRescales.
  int next_input_ = 0;
  RunningUnit units_[2];
};

// Only wgmma rounds FP8 products as wgmma does. So four places count as one tile of 64 rows, each warp lays
// down the inputs of its own place as one of the tile's tokens, and it keeps only its products with those.
template <typename T>
class Fp8Math {
 public:
  using Type = T;
  static constexpr bool kHasGroups = false;
  static constexpr bool kTakesFp8 = true;
  static constexpr int kBits = 8;
  static constexpr int kPieceBytes = kStrandRows * kLineBytes;
  static constexpr float kFactor = 1;
  static constexpr bool kSharesStrands = true;

  __device__ Fp8Math(const Arguments& arguments, const Phase& phase, const Turn& turn)
      : warp_(turn.place),
        leads_(turn.piece == 0),
        stage_pieces_(turn.round.stage_pieces()),
        inputs_(reinterpret_cast<const std::uint32_t*>(find(arguments.inputs)) +
                turn.input_piece * kWarpSize + lane_index()),
        input_scale_(find(arguments.input_scales) + turn.input_piece),
        weight_scale_(find(phase.weight_scales) + turn.weight_piece) {
    lay_down_inputs();
    sm90::publish_to_tma();
    sm90::sync_warpgroup(group());
  }

  __device__ void add(const Cursor& stage, int pieces, float (&sums)[4]) {
    SharedState& shared = shared_state();
    const int lane = lane_index();
    const sm90::TileDescriptor weights(shared_address(stage.piece<Fp8Math>(group() * kGroupWarps)));
    const sm90::TileDescriptor tokens(shared_address(shared.token_tiles[turn_][group()]));
    float products[4] = {};
    wait_for(stage);
    sm90::begin_products();
#pragma unroll
    for (int offset = 0; offset < kLineBytes; offset += sm90::kStepBytes)
      sm90::start_fp8_product(products, weights.at(offset), tokens.at(offset), offset > 0);
    sm90::commit_products();

    // Meanwhile, get ready for the next stage.
    const float scale = *weight_scale_ * *input_scale_;
    weight_scale_ += stage_pieces_;
    input_scale_ += stage_pieces_;
    inputs_ += stage_pieces_ * kWarpSize;
    turn_ ^= 1;
    lay_down_inputs();
    sm90::publish_to_tma();
    sm90::wait_for_products<0>();
    sm90::pin(products);

    float4* const exchange = &shared.products[turn_][warp_][lane / 4];
    if (lane % 4 == warp_ % kGroupWarps) *exchange = {products[0], products[2], scale, 0};
    release(stage);
    sm90::sync_warpgroup(group());
#pragma unroll
    for (int i = 0; i < kGroupWarps; ++i) {
      if (i >= pieces || !leads_) continue;
      const float4 piece = exchange[8 * i];
      sums[0] = fmaf(piece.x, piece.z, sums[0]);
      sums[2] = fmaf(piece.y, piece.z, sums[2]);
    }
  }

  __device__ void finish(float (&/*sums*/)[4]) const {}

 private:
  [[nodiscard]] __device__ int group() const { return static_cast<unsigned>(warp_) / kGroupWarps; }

  // Past the end of a strand they are any bytes, whose products are not added.
  __device__ void lay_down_inputs() const {
    const int lane = lane_index();
    unsigned char* const tile = shared_state().token_tiles[turn_][group()];
    reinterpret_cast<std::uint32_t*>(tile + swizzled(warp_ % kGroupWarps * 2, lane / 4))[lane % 4] = *inputs_;
  }

  int warp_;
  bool leads_;
  int stage_pieces_;
  const std::uint32_t* inputs_;
  const float* input_scale_;
  const float* weight_scale_;
  // Each buffer is double, so that a stage needs only one barrier.
  int turn_ = 0;
};

}  // namespace moekit::cuda::decode::strand
