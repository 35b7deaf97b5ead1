#pragma once

#include <cstdint>

#include "layer/codecs.h"
#include "layer/integer.h"
#include "moekit/quantize.h"

// The arithmetic of `quantize` and `dequantize`. Every device runs this same code, in which no product feeds
// a sum that a compiler could fuse it with, so all give the same bits.
namespace moekit::quantizer {

using codec_detail::bits_of;
using codec_detail::float_of;

// Weights are handled this many adjacent inputs at a time. No piece spans two blocks.
inline constexpr int kPiece = 16;

// Indices of a weight, or of a block.
struct Place {
  std::int64_t expert;
  int row;
  int column;
};

MOEKIT_HOST_DEVICE inline std::int64_t offset_of(const TensorLayout& layout, const Place& place) {
  return place.expert * layout.strides[0] + place.row * layout.strides[1] + place.column * layout.strides[2];
}

// How far some weights reach on each side of zero. As integers, infinities and NaNs reach furthest.
struct Range {
  std::int32_t positive = 0;
  std::uint32_t negative = 0x80000000;

  MOEKIT_HOST_DEVICE void merge(const Range& other) {
    positive = other.positive > positive ? other.positive : positive;
    negative = other.negative > negative ? other.negative : negative;
  }
  MOEKIT_HOST_DEVICE void add(float value) {
    merge({static_cast<std::int32_t>(bits_of(value)), bits_of(value)});
  }

  [[nodiscard]] MOEKIT_HOST_DEVICE std::uint32_t above_bits() const { return positive; }
  [[nodiscard]] MOEKIT_HOST_DEVICE std::uint32_t below_bits() const { return negative & 0x7FFFFFFF; }
  [[nodiscard]] MOEKIT_HOST_DEVICE std::uint32_t largest_bits() const {
    return above_bits() > below_bits() ? above_bits() : below_bits();
  }
  [[nodiscard]] MOEKIT_HOST_DEVICE bool finite() const { return largest_bits() < 0x7F800000; }
};

struct Scale {
  float step = 1;
  int zero_point = Int4::kMiddle;
};

// A normal number, so that a kernel may divide by it: 1 for all zeros.
MOEKIT_HOST_DEVICE inline float safe_step(float largest, float step) {
  constexpr float kLeastNormal = 0x1p-126F;
  if (largest == 0) return 1;
  return step < kLeastNormal ? kLeastNormal : step;
}

// Its scales depend on the largest weight of each matrix, so it takes a pass to find that.
MOEKIT_HOST_DEVICE constexpr bool scales_whole_matrix(Format format) {
  return format == Format::fp8_tensor || format == Format::nvfp4;
}

// One call of `quantize`, checked.
struct Job {
  Format format;
  TensorView weight;
  QuantizedTensors result;

  [[nodiscard]] MOEKIT_HOST_DEVICE int outputs() const { return static_cast<int>(weight.shape[1]); }
  [[nodiscard]] MOEKIT_HOST_DEVICE int inputs() const { return static_cast<int>(weight.shape[2]); }

  // The blocks that work is cut into. They are those of the scales, but that a whole matrix goes by rows.
  [[nodiscard]] MOEKIT_HOST_DEVICE int block_rows() const {
    return format == Format::fp8_tensor ? 1 : result.grid.rows;
  }
  [[nodiscard]] MOEKIT_HOST_DEVICE int block_columns() const {
    return result.grid.columns < inputs() ? result.grid.columns : round_up(inputs(), kPiece);
  }

  // Chooses the scale of a block, and stores it if `store`. `matrix_largest` counts only if
  // scales_whole_matrix(format).
  [[nodiscard]] MOEKIT_HOST_DEVICE Scale choose_scale(const Place& block, const Range& range,
                                                      float matrix_largest, bool store) const {
    const float largest = float_of(range.largest_bits());
    const bool first_block = block.row == 0 && block.column == 0;
    if (format == Format::fp8_tensor) {
      const float step = safe_step(matrix_largest, matrix_largest / E4M3::kLargest);
      if (store && first_block) put(result.scales, block, step);
      return {step};
    }
    if (format == Format::nvfp4) {
      const float global = safe_step(matrix_largest, matrix_largest / (E4M3::kLargest * E2M1::kLargest));
      const std::uint8_t nearest = E4M3::encode(largest == 0 ? 1 : largest / (E2M1::kLargest * global));
      const std::uint8_t code = nearest == 0 ? 1 : nearest;
      if (store) put(result.scales, block, code);
      if (store && first_block) put(result.global_scales, block, global);
      return {E4M3::decode(code) * global};
    }
    if (format == Format::int4) return choose_int4_scale(block, range, store);
    const float highest_code = format == Format::mxfp4  ? E2M1::kLargest
                               : format == Format::int8 ? Int8::kLargest
                                                        : E4M3::kLargest;
    const float step = safe_step(largest, largest / highest_code);
    if (format != Format::mxfp4 && format != Format::mxfp8) {
      if (store) put(result.scales, block, step);
      return {step};
    }
    const std::uint8_t code = E8M0::encode_up(step);
    if (store) put(result.scales, block, code);
    return {E8M0::decode(code)};
  }

  // Fills `codes` with kPiece bytes, or half as many for a 4-bit format.
  MOEKIT_HOST_DEVICE void encode(const float (&values)[kPiece], const Scale& scale,
                                 std::uint8_t (&codes)[kPiece]) const {
    float scaled[kPiece];
    for (int i = 0; i < kPiece; ++i) scaled[i] = values[i] / scale.step;
    const auto pairs = [&](const auto& code_of) {
      for (int i = 0; i < kPiece / 2; ++i) {
        codes[i] = static_cast<std::uint8_t>(code_of(scaled[2 * i]) | code_of(scaled[2 * i + 1]) << 4);
      }
    };
    if (format == Format::int4) {
      pairs([&](float value) { return Int4::encode(value, scale.zero_point); });
    } else if (is_four_bit(format)) {
      pairs([](float value) { return E2M1::encode(value); });
    } else if (format == Format::int8) {
      for (int i = 0; i < kPiece; ++i) codes[i] = Int8::encode(scaled[i]);
    } else {
      for (int i = 0; i < kPiece; ++i) codes[i] = E4M3::encode(scaled[i]);
    }
  }

  // Where the codes of the piece that starts at `first` go, and how many bytes they take.
  [[nodiscard]] MOEKIT_HOST_DEVICE std::uint8_t* codes_at(Place first) const {
    if (is_four_bit(format)) first.column /= 2;
    return static_cast<std::uint8_t*>(result.weight.data) + offset_of(result.weight, first);
  }
  [[nodiscard]] MOEKIT_HOST_DEVICE int code_bytes(const Place& first) const {
    const int count = inputs() - first.column < kPiece ? inputs() - first.column : kPiece;
    return is_four_bit(format) ? (count + 1) / 2 : count;
  }

 private:
  template <typename T>
  MOEKIT_HOST_DEVICE static void put(const MutableTensorView& tensor, const Place& block, T value) {
    static_cast<T*>(tensor.data)[offset_of(tensor, block)] = value;
  }

  [[nodiscard]] MOEKIT_HOST_DEVICE Scale choose_int4_scale(const Place& block, const Range& range,
                                                           bool store) const {
    const bool symmetric = result.zero_points.rank == 0;
    const float largest = float_of(range.largest_bits());
    const float above = symmetric ? largest : float_of(range.above_bits());
    const float below = symmetric ? largest : float_of(range.below_bits());
    const float exact = safe_step(largest, above / Int4::kHighest + below / Int4::kHighest);
    // Up to a bf16, so that the codes still span the range.
    const auto code = static_cast<std::uint16_t>((bits_of(exact) + 0xFFFF) >> 16);
    const float step = float_of(std::uint32_t{code} << 16);
    const std::uint8_t zero_point = symmetric ? Int4::kMiddle : Int4::encode(below / step, 0);
    if (store) put(result.scales, block, code);
    if (store && !symmetric) put(result.zero_points, block, zero_point);
    return {step, zero_point};
  }
};

// An element of a tensor of any float type, E4M3 and E8M0 included.
MOEKIT_HOST_DEVICE inline float load(const void* data, DType type, std::int64_t offset) {
  if (type == DType::fp32) return static_cast<const float*>(data)[offset];
  if (size_of(type) == 1) {
    const std::uint8_t code = static_cast<const std::uint8_t*>(data)[offset];
    return type == DType::e8m0 ? E8M0::decode(code) : E4M3::decode(code);
  }
  const std::uint32_t code = static_cast<const std::uint16_t*>(data)[offset];
  if (type == DType::bf16) return float_of(code << 16);
  const bool finite = (code & 0x7C00) != 0x7C00;
  return finite ? codec_detail::Minifloat<5, 10>::decode(code)
                : float_of(code >> 15 << 31 | 0x7F800000 | (code & 0x3FF) << 13);
}

// Reads the weights of one block of a Projection in Packing::plain.
class BlockDecoder {
 public:
  // For the block that holds `weight`.
  MOEKIT_HOST_DEVICE BlockDecoder(Format format, const Projection& projection, const Place& weight)
      : format_(format) {
    const ScaleGrid& grid = projection.grid;
    const Place block{weight.expert, (weight.row + grid.row_offset) / grid.rows,
                      (weight.column + grid.column_offset) / grid.columns};
    const TensorView& zero_points = projection.zero_points;
    const TensorView& globals = projection.global_scales;
    scale_.step = load(projection.scales.data, projection.scales.dtype, offset_of(projection.scales, block));
    if (zero_points.rank > 0) {
      scale_.zero_point = static_cast<const std::uint8_t*>(zero_points.data)[offset_of(zero_points, block)];
    }
    if (globals.rank > 0) global_ = load(globals.data, DType::fp32, weight.expert * globals.strides[0]);
  }

  [[nodiscard]] MOEKIT_HOST_DEVICE float decode(const TensorView& codes, Place weight) const {
    const int shift = is_four_bit(format_) ? weight.column % 2 * 4 : 0;
    if (is_four_bit(format_)) weight.column /= 2;
    const std::uint8_t code = static_cast<const std::uint8_t*>(codes.data)[offset_of(codes, weight)] >> shift;
    return value_of(code) * scale_.step * global_;
  }

 private:
  [[nodiscard]] MOEKIT_HOST_DEVICE float value_of(std::uint8_t code) const {
    if (format_ == Format::int4) return Int4::decode(code, scale_.zero_point);
    if (format_ == Format::int8) return Int8::decode(code);
    return is_four_bit(format_) ? E2M1::decode(code) : E4M3::decode(code);
  }

  Format format_;
  Scale scale_;
  float global_ = 1;
};

}  // namespace moekit::quantizer
