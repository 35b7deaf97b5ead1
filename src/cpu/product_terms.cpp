#include "cpu/product_terms.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "cpu/gather.h"
#include "layer/codecs.h"
#include "layer/integer.h"
#include "layer/quantizer.h"

namespace moekit::cpu {
namespace {

// Matrices that no kernel reads in place pass through a dense piece, made once for all of a product's tokens.
constexpr int kPieceOutputs = 256;
constexpr int kPieceInputs = 128;
using PieceValues = std::array<float, std::size_t{kPieceOutputs} * kPieceInputs>;

struct Piece {
  std::int64_t expert;
  int first_output;
  int outputs;
  int first_input;
  int inputs;
};

// What each byte of codes stands for, before the zero point and the scales: one weight, or two.
using CodeValues = std::array<std::array<float, 2>, 256>;

const CodeValues& code_values(Format format) {
  const auto table = [](const auto& decode, int mask) {
    CodeValues values;
    for (int byte = 0; byte < std::ssize(values); ++byte)
      values[byte] = {decode(byte & mask), decode(byte >> 4)};
    return values;
  };
  static const CodeValues e4m3 = table(E4M3::decode, 0xFF);
  static const CodeValues int8 = table(Int8::decode, 0xFF);
  static const CodeValues e2m1 = table(E2M1::decode, 0xF);
  static const CodeValues int4 = table(Int8::decode, 0xF);
  if (is_four_bit(format)) return format == Format::int4 ? int4 : e2m1;
  return format == Format::int8 ? int8 : e4m3;
}

// Decodes `count` weights of a row, from `place`, whose column is even. An odd count may write one more.
void decode_run(Format format, const Projection& projection, quantizer::Place place, int count, float* to) {
  const CodeValues& values = code_values(format);
  const std::int64_t step = projection.weight.strides[2];
  const auto* codes = static_cast<const std::uint8_t*>(address(projection.weight, place.expert, place.row));
  if (is_four_bit(format)) {
    codes += place.column / 2 * step;
#pragma GCC unroll 4
    for (int index = 0; index < count; index += 2, codes += step)
      std::memcpy(to + index, values[*codes].data(), 2 * sizeof(float));
  } else {
    codes += place.column * step;
#pragma GCC unroll 8
    for (int index = 0; index < count; ++index, codes += step) to[index] = values[*codes][0];
  }

  const auto element = [](const TensorView& tensor, const quantizer::Place& at) {
    return quantizer::load(tensor.data, tensor.dtype, quantizer::offset_of(tensor, at));
  };
  const ScaleGrid& grid = projection.grid;
  const TensorView& zero_points = projection.zero_points;
  const float global =
      projection.global_scales.given() ? element(projection.global_scales, {place.expert, 0, 0}) : 1;
  const int start = place.column + grid.column_offset;
  quantizer::Place block{place.expert, (place.row + grid.row_offset) / grid.rows, start / grid.columns};
  for (int first = 0; first < count; ++block.column) {
    const int end = std::min(count, (block.column + 1) * grid.columns - start);
    const float scale = element(projection.scales, block) * global;
    float zero = format == Format::int4 ? Int4::kMiddle : 0;
    if (zero_points.given())
      zero = static_cast<const std::uint8_t*>(zero_points.data)[quantizer::offset_of(zero_points, block)];
#pragma omp simd
    for (int index = first; index < end; ++index) to[index] = (to[index] - zero) * scale;
    first = end;
  }
}

Matrix decoded(const Factor& factor, const Piece& piece, PieceValues& room) {
  for (int input = 0; input < piece.inputs; ++input) {
    decode_run(factor.format, *factor.transposed_codes,
               {piece.expert, piece.first_input + input, piece.first_output}, piece.outputs,
               &room[input * kPieceOutputs]);
  }
  return {room.data(), DType::fp32, Layout::outputs_adjacent, piece.outputs, piece.inputs, 1, kPieceOutputs};
}

Matrix gathered(const TensorView& matrices, const Piece& piece, PieceValues& room) {
  const TensorView part = matrices.slice(2, piece.first_input, piece.inputs);
  const MutableTensorView dense(room.data(), part.dtype, {piece.outputs, kPieceInputs});
  for (int output = 0; output < piece.outputs; ++output) {
    gather(address(part, piece.expert, piece.first_output + output), part.dtype, part.strides[2],
           piece.inputs, address(dense, output));
  }
  return Matrix::of(dense.slice(1, 0, piece.inputs));
}

void add_dense(const Matrix& matrix, const TokenRows& tokens, Sums& sums, int first_output) {
  Sums product;
  const Target target = best_target();
  multiply(target, matrix, tokens, product.row(0));
  for (int token = 0; token < tokens.count; ++token) {
    row_kernels(target).add(sums.row(token) + first_output, static_cast<int>(matrix.outputs), 1,
                            product.row(token), DType::fp32);
  }
}

void add_in_pieces(const Factor& factor, std::int64_t expert, const Task& task, const TokenRows& tokens,
                   Sums& sums) {
  const Projection* codes = factor.transposed_codes;
  const auto inputs = static_cast<int>(codes != nullptr ? codes->weight.shape[1] : factor.matrices.shape[2]);
  alignas(kCacheLine) PieceValues room;
  TokenRows rest = tokens;
  for (int input = 0; input < inputs; input += kPieceInputs) {
    for (int token = 0; token < tokens.count; ++token)
      rest.rows[token] = static_cast<const std::byte*>(tokens.rows[token]) + input * size_of(tokens.dtype);
    for (int output = 0; output < task.outputs; output += kPieceOutputs) {
      const Piece piece{expert, static_cast<int>(task.first_output) + output,
                        std::min(kPieceOutputs, task.outputs - output), input,
                        std::min(kPieceInputs, inputs - input)};
      add_dense(codes != nullptr ? decoded(factor, piece, room) : gathered(factor.matrices, piece, room),
                rest, sums, output);
    }
  }
}

}  // namespace

Factor Factor::back_through(const TensorView& matrices) { return {matrices.transposed(1, 2)}; }

Factor Factor::back_through(Format format, const Projection& projection) {
  if (!is_quantized(format) || !projection.weight.given()) return back_through(projection.weight);
  return {.transposed_codes = &projection, .format = format};
}

void clear(Sums& sums, int tokens, const Task& task) {
  for (int token = 0; token < tokens; ++token)
    std::fill_n(sums.row(token), round_up(task.outputs, kSumsPadding), 0.0F);
}

void add_product(const Factor& factor, std::int64_t expert, const Task& task, const TokenRows& tokens,
                 Sums& sums) {
  if (factor.matrices.given()) {
    const Matrix matrix = Matrix::of(factor.matrices, expert);
    if (matrix.layout != Layout::strided)
      return add_dense(matrix.slice(task.first_output, task.outputs), tokens, sums, 0);
  }
  if (factor.given()) add_in_pieces(factor, expert, task, tokens, sums);
}

}  // namespace moekit::cpu
