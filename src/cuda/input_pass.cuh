#pragma once

#include "cuda/input_pass.h"
#include "cuda/quantizing.cuh"

namespace moekit::cuda {

// One warp's work on an InputPass. A lane holds eight adjacent values. Sources are read past L1, since other
// blocks of the same launch may have written them.
class InputPassWarp {
 public:
  // `tile` is ignored unless the rows are sorted.
  __device__ InputPassWarp(const InputPass& pass, const Slots& slots, const TokenTile& tile)
      : pass_(pass), slots_(slots), tile_(tile) {}

  // Does one of `parts` equal runs of chunks. The executor has checked that all chunks number under 2^31.
  __device__ void run(unsigned part, unsigned parts) {
    const unsigned chunks_per_row = ceil_div(pass_.depth, kPassChunk);
    const unsigned chunks = (pass_.rows == InputRow::sorted ? tile_.rows : pass_.row_count) * chunks_per_row;
    const unsigned share = ceil_div(chunks, parts);
    Cursor cursor{part * share / chunks_per_row, part * share % chunks_per_row * kPassChunk};
    for (int left = part * share < chunks ? min(share, chunks - part * share) : 0; left > 0;
         left -= kInFlight) {
      // Fetch several chunks, then finish them in a rolled loop, so that its body is compiled once.
      uint4 fetched[kInFlight] = {};
      Cursor ahead = cursor;
#pragma unroll
      for (int i = 0; i < kInFlight; ++i, advance(ahead)) {
        if (pass_.reads_vectors && i < left) fetched[i] = fetch(ahead);
      }
#pragma unroll 1
      for (int i = min(left, kInFlight); i > 0; --i, advance(cursor)) {
        finish(cursor, fetched[0]);
#pragma unroll
        for (int j = 1; j < kInFlight; ++j) fetched[j - 1] = fetched[j];
      }
    }
  }

  // For a kernel that fetches its own 16-bit inputs, eight adjacent ones to a lane. Leaves in `values` what a
  // pass would write, and returns their scale. `row_largest` has the bits of the row's largest magnitude.
  __device__ float quantize_chunk(const uint4& fetched, int expert, unsigned row_largest,
                                  float (&values)[8]) {
    widen(fetched, values);
    row_largest_ = row_largest;
    const Scales scales = find_scales(values, expert);
    Packed<std::uint16_t, kCount / 2> codes{};
    quantize(scales, values, codes);
    return scales.written;
  }

 private:
  static constexpr int kCount = kPassChunk / kWarpSize;
  static constexpr int kInFlight = 8;
  static constexpr float kLargestE2m1 = 6;
  using Values = float[kCount];

  struct Cursor {
    unsigned row;
    unsigned first_column;

    [[nodiscard]] __device__ int column() const { return first_column + threadIdx.x % kWarpSize * kCount; }
  };

  __device__ void advance(Cursor& cursor) const {
    cursor.first_column += kPassChunk;
    if (cursor.first_column >= pass_.depth) cursor = {cursor.row + 1, 0};
  }

  [[nodiscard]] __device__ std::int64_t result_row(const Cursor& cursor) const {
    return pass_.rows == InputRow::sorted ? tile_.first_row + cursor.row : cursor.row;
  }
  [[nodiscard]] __device__ std::int64_t source_offset(const Cursor& cursor) const {
    return (pass_.rows == InputRow::slot ? slots_.token_of(cursor.row) : result_row(cursor)) *
           pass_.source_stride;
  }

  [[nodiscard]] __device__ uint4 fetch(const Cursor& cursor) const {
    if (cursor.column() >= pass_.depth) return {};
    return __ldcg(reinterpret_cast<const uint4*>(static_cast<const std::uint16_t*>(pass_.source) +
                                                 source_offset(cursor) + cursor.column()));
  }

  __device__ void widen(const uint4& fetched, Values& values) const {
    const std::uint32_t pairs[] = {fetched.x, fetched.y, fetched.z, fetched.w};
    if (pass_.source_type == DType::bf16) {
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        values[i] = __uint_as_float(i % 2 == 0 ? pairs[i / 2] << 16 : pairs[i / 2] & 0xFFFF0000);
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i) values[i] = __half2float(__ushort_as_half(pairs[i / 2] >> i % 2 * 16));
    }
  }

  [[nodiscard]] __device__ float read_one(std::int64_t index) const {
    if (pass_.source_type == DType::fp32) return __ldcg(static_cast<const float*>(pass_.source) + index);
    const std::uint32_t bits = __ldcg(static_cast<const std::uint16_t*>(pass_.source) + index);
    return pass_.source_type == DType::bf16 ? __uint_as_float(bits << 16)
                                            : __half2float(__ushort_as_half(bits));
  }

  [[nodiscard]] __device__ float round_to_source(float value) const {
    if (pass_.source_type == DType::bf16) return __bfloat162float(__float2bfloat16_rn(value));
    return pass_.source_type == DType::fp16 ? __half2float(__float2half_rn(value)) : value;
  }

  // The values before quantising; zeros past the end of the row.
  __device__ void read(const Cursor& cursor, int expert, const uint4& fetched, Values& values) const {
    if (pass_.reads_vectors) widen(fetched, values);
    if (pass_.reads_vectors && pass_.pre_scale.data == nullptr) return;
    const auto* order = static_cast<const std::int32_t*>(pass_.order.data);
#pragma unroll 1
    for (int column = cursor.column(); column < cursor.column() + kCount; ++column) {
      float value = pass_.reads_vectors ? values[0] : 0;
      if (!pass_.reads_vectors && column < pass_.depth) {
        const unsigned from = order == nullptr ? column : order[pass_.order.index(expert, column)];
        // An index outside the row is an error that only the result can show.
        value = from < pass_.depth ? read_one(source_offset(cursor) + from) : NAN;
      }
      if (pass_.pre_scale.data != nullptr && column < pass_.depth) {
        value = round_to_source(value * load_float(pass_.pre_scale.data, pass_.pre_scale_type,
                                                   pass_.pre_scale.index(expert, column)));
      }
      rotate(values, value);
    }
  }

  static __device__ void rotate(Values& values, float last) {
#pragma unroll
    for (int i = 1; i < kCount; ++i) values[i - 1] = values[i];
    values[kCount - 1] = last;
  }

  // As bits, which order magnitudes as floats do, and let a NaN win.
  static __device__ unsigned largest_of(const Values& values) {
    unsigned largest = 0;
#pragma unroll
    for (const float value : values) largest = max(largest, __float_as_uint(value) & 0x7FFFFFFF);
    return largest;
  }

  static __device__ float2 from_e4m3(std::uint16_t codes) {
    return __half22float2(__nv_cvt_fp8x2_to_halfraw2(codes, __NV_E4M3));
  }

  // Adding 2^23 steps pushes all finer bits out of the mantissa, with ties to even.
  static __device__ float round_to_e2m1(float value) {
    const float magnitude = fabsf(value) > kLargestE2m1 ? kLargestE2m1 : fabsf(value);
    const float pusher = magnitude < 2 ? 0x1p22F : magnitude < 4 ? 0x1p23F : 0x1p24F;
    return copysignf(__fsub_rn(__fadd_rn(magnitude, pusher), pusher), value);
  }

  __device__ void finish(const Cursor& cursor, const uint4& fetched) {
    const InputFormat format = pass_.format;
    int expert = 0;
    if (pass_.rows != InputRow::token)
      expert = pass_.rows == InputRow::slot ? slots_.expert_of(cursor.row) : tile_.expert;
    if (expert < 0) return;

    // A scale for the whole row needs a look at all of it first. The last round reads this chunk.
    Values values = {};
    const bool measures = format == InputFormat::fp8_token && measured_row_ != cursor.row;
    if (measures) row_largest_ = 0;
#pragma unroll 1
    for (unsigned first = measures ? 0 : pass_.depth;; first += kPassChunk) {
      const bool last = first >= pass_.depth;
      const Cursor at{cursor.row, last ? cursor.first_column : first};
      read(at, expert, last || !pass_.reads_vectors ? fetched : fetch(at), values);
      if (last) break;
      row_largest_ = max(row_largest_, __reduce_max_sync(kWholeWarp, largest_of(values)));
    }
    measured_row_ = cursor.row;

    const std::int64_t row = result_row(cursor);
    const int column = cursor.column();
    Packed<std::uint16_t, kCount / 2> codes{};
    if (format != InputFormat::plain) {
      const Scales scales = find_scales(values, expert);
      const bool writes_scale = pass_.scales_per_row == 1 ? column == 0 : column % kInputBlock == 0;
      if (pass_.scales != nullptr && writes_scale && column < pass_.depth) {
        pass_.scales[row * pass_.scales_per_row + column / kInputBlock] = scales.written;
      }
      quantize(scales, values, codes);
    }
    if (column < pass_.depth) write(row * pass_.depth + column, pass_.depth - column, values, codes);
  }

  // A value is code·folded·written.
  struct Scales {
    float folded;
    float written;
  };

  [[nodiscard]] __device__ Scales find_scales(const Values& values, int expert) const {
    const InputFormat format = pass_.format;
    const auto* given = static_cast<const float*>(pass_.static_scale.data);
    const float static_scale = given == nullptr ? 1 : given[pass_.static_scale.index(expert)];
    if (format == InputFormat::fp8_static) return {1, static_scale};

    unsigned bits = format == InputFormat::fp8_token ? row_largest_ : largest_of(values);
    const bool mx = format == InputFormat::mxfp8 || format == InputFormat::mxfp4;
    const int block = format == InputFormat::nvfp4 ? 16 : mx ? 32 : kInputBlock;
#pragma unroll
    for (int lanes = 1; lanes < kInputBlock / kCount; lanes *= 2) {
      if (lanes * kCount < block) bits = max(bits, __shfl_xor_sync(kWholeWarp, bits, lanes));
    }
    const float top = format == InputFormat::nvfp4   ? kLargestE2m1 * static_scale
                      : format == InputFormat::mxfp4 ? kLargestE2m1
                                                     : kLargestE4m3;
    const float scale = Divisor(top).divide(__uint_as_float(bits));
    if (format == InputFormat::nvfp4) return {from_e4m3(to_e4m3(scale, 0)).x, static_scale};
    if (mx) return {round_up_to_power_of_two(scale), 1};
    return {1, format == InputFormat::fp8_block_e8m0 ? round_up_to_power_of_two(scale) : scale};
  }

  __device__ void quantize(const Scales& scales, Values& values,
                           Packed<std::uint16_t, kCount / 2>& codes) const {
    const Divisor divisor(scales.folded * scales.written);
#pragma unroll
    for (float& value : values) value = divisor.divide(value);
    if (pass_.format == InputFormat::mxfp4 || pass_.format == InputFormat::nvfp4) {
#pragma unroll
      for (float& value : values) value = round_to_e2m1(value) * scales.folded;
      return;
    }
#pragma unroll
    for (int i = 0; i < kCount; i += 2) codes.values[i / 2] = to_e4m3(values[i], values[i + 1]);
    if (pass_.writes_fp8) return;
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      const float2 pair = from_e4m3(codes.values[i / 2]);
      values[i] = pair.x * scales.folded;
      values[i + 1] = pair.y * scales.folded;
    }
  }

  __device__ void write(std::int64_t index, int room, Values& values,
                        const Packed<std::uint16_t, kCount / 2>& codes) const {
    if (pass_.writes_fp8) {
      static_cast<Packed<std::uint16_t, kCount / 2>*>(pass_.values)[index / kCount] = codes;
    } else if (pass_.depth % kCount == 0 && pass_.source_type == DType::bf16) {
      write_rounded(static_cast<__nv_bfloat16*>(pass_.values) + index, values);
    } else if (pass_.depth % kCount == 0 && pass_.source_type == DType::fp16) {
      write_rounded(static_cast<__half*>(pass_.values) + index, values);
    } else {
#pragma unroll 1
      for (int i = 0; i < min(room, kCount); ++i, rotate(values, 0)) {
        store_float(pass_.values, pass_.source_type, index + i, values[0]);
      }
    }
  }

  const InputPass& pass_;
  const Slots& slots_;
  TokenTile tile_;
  unsigned measured_row_ = ~0U;
  unsigned row_largest_ = 0;
};

// A whole block's work on piece number `block` of pass_blocks.
__device__ inline void run_pass_block(const InputPass& pass, const Slots& slots, const TokenTiles& tiles,
                                      int block) {
  TokenTile tile{};
  if (pass.rows == InputRow::sorted) {
    if (block / pass.pieces >= *tiles.count) return;
    tile = tiles.tiles[block / pass.pieces];
  }
  const int warps = blockDim.x / kWarpSize;
  InputPassWarp(pass, slots, tile)
      .run(block % pass.pieces * warps + threadIdx.x / kWarpSize, pass.pieces * warps);
}

}  // namespace moekit::cuda
