#include "layer/reference.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>
#include <random>
#include <set>

#include "layer/check.h"
#include "layer/reference_codes.h"
#include "layer/reference_inputs.h"
#include "layer/scalar.h"

namespace moekit::reference {
namespace {

double sigmoid(double value) { return 1 / (1 + std::exp(-value)); }
double silu(double value) { return value * sigmoid(value); }
double gelu(double value) { return value / 2 * std::erfc(-value / std::numbers::sqrt2); }

double gelu_tanh(double value) {
  const double inner = std::sqrt(2 / std::numbers::pi) * (value + 0.044715 * value * value * value);
  return value / 2 * (1 + std::tanh(inner));
}

double soft_cap(double value, double cap) { return std::isinf(cap) ? value : cap * std::tanh(value / cap); }

// The value of every bit pattern of a 16-bit type.
template <DType kType>
const std::vector<float>& value_table() {
  static const std::vector<float> table = [] {
    std::vector<float> values(1 << 16);
    for (std::size_t index = 0; index < values.size(); ++index) {
      const auto bits = static_cast<std::uint16_t>(index);
      values[index] = load_float(&bits, kType, 0);
    }
    return values;
  }();
  return table;
}

// Rows of a weight are taken this many at a time, which is quick whichever way they are stored.
constexpr int kBand = 8;
using Column = std::array<double, kBand>;

// Rows `first` … of a [1, out, in] weight. Past the last row it repeats that row.
std::vector<Column> read_band(const TensorView& weight, std::int64_t first) {
  std::array<std::int64_t, kBand> starts{};
  for (int row = 0; row < kBand; ++row) {
    starts[row] = std::min(first + row, weight.shape[1] - 1) * weight.strides[1];
  }
  std::vector<Column> band(weight.shape[2]);
  const auto read_with = [&](const auto& value_at) {
    for (std::int64_t column = 0; column < weight.shape[2]; ++column) {
      for (int row = 0; row < kBand; ++row) {
        band[column][row] = value_at(starts[row] + column * weight.strides[2]);
      }
    }
  };
  if (weight.dtype == DType::fp32) {
    read_with([&](std::int64_t index) { return static_cast<const float*>(weight.data)[index]; });
  } else {
    const auto& table = weight.dtype == DType::bf16 ? value_table<DType::bf16>() : value_table<DType::fp16>();
    read_with(
        [&](std::int64_t index) { return table[static_cast<const std::uint16_t*>(weight.data)[index]]; });
  }
  return band;
}

std::vector<Column> decode_band(Format format, const Projection& projection, std::int64_t first,
                                std::int64_t width) {
  std::vector<Column> band(width);
  std::vector<double> values(width);
  for (int row = 0; row < std::min<std::int64_t>(kBand, projection.weight.shape[1] - first); ++row) {
    decode_row(format, projection, first + row, values);
    for (std::int64_t column = 0; column < width; ++column) band[column][row] = values[column];
  }
  return band;
}

// The matrix of one expert.
struct Matrix {
  Format format;
  const Projection& projection;
  std::int64_t width;
};

enum class Terms : std::uint8_t { plain, squared };

// For each row of `inputs` and each output, the sum of the products of inputs and weights, or of their
// squares.
template <Terms kTerms = Terms::plain>
std::vector<double> sums_of(const Matrix& matrix, std::span<const double> inputs) {
  constexpr std::int64_t kProductsWorthThreads = 1 << 21;
  const std::int64_t outputs = matrix.projection.weight.shape[1];
  const std::int64_t width = matrix.width;
  const std::int64_t rows = std::ssize(inputs) / width;
  std::vector<double> result(rows * outputs);
#pragma omp parallel for if (rows * outputs * width >= kProductsWorthThreads)
  for (std::int64_t first = 0; first < outputs; first += kBand) {
    const std::vector<Column> band = is_quantized(matrix.format)
                                         ? decode_band(matrix.format, matrix.projection, first, width)
                                         : read_band(matrix.projection.weight, first);
    for (std::int64_t row = 0; row < rows; ++row) {
      Column sums{};
      for (std::int64_t column = 0; column < width; ++column) {
#pragma GCC unroll 8
        for (int lane = 0; lane < kBand; ++lane) {
          const double term = band[column][lane] * inputs[row * width + column];
          sums[lane] += kTerms == Terms::squared ? term * term : term;
        }
      }
      std::copy_n(sums.begin(), std::min<std::int64_t>(kBand, outputs - first),
                  &result[row * outputs + first]);
    }
  }
  return result;
}

void add_bias(const TensorView& bias, std::vector<double>& sums) {
  if (!bias.given()) return;
  const std::vector<double> values = values_of(bias);
  for (std::size_t index = 0; index < sums.size(); ++index) sums[index] += values[index % values.size()];
}

// The gate's or the up projection's half of GEMM 1.
struct InnerSums {
  std::vector<double> values;
  // How far a right kernel's sums may be from them. Empty unless the inputs are quantised.
  std::vector<double> doubts;
};

InnerSums inner_sums(const LayerSpec& spec, const Projection& projection, std::span<const double> inputs,
                     std::span<const double> factors) {
  // FP8 tensor cores keep about 13 bits of each sum, and a fast tanh 11 of its result: see docs/formats.md.
  constexpr double kSumTolerance = 0x1p-10;
  const std::size_t count = factors.size() * spec->inter;
  const bool doubted = spec->input_format != InputFormat::plain;
  InnerSums sums{std::vector<double>(count), std::vector<double>(doubted ? count : 0)};
  if (!projection.weight.given()) return sums;
  const Matrix matrix{spec->format, projection, spec->hidden};
  sums.values = sums_of(matrix, inputs);
  for (std::size_t index = 0; index < count; ++index) sums.values[index] *= factors[index / spec->inter];
  add_bias(projection.bias, sums.values);
  if (!doubted) return sums;
  const std::vector<double> squares = sums_of<Terms::squared>(matrix, inputs);
  for (std::size_t index = 0; index < count; ++index) {
    const double terms = std::abs(factors[index / spec->inter]) * std::sqrt(squares[index]);
    sums.doubts[index] = kSumTolerance * (terms + std::abs(sums.values[index]));
  }
  return sums;
}

// For each row, the norm by which the output moves if every code of `inner` that is in doubt flips.
std::vector<double> slack_of(const LayerSpec& spec, const ExpertWeights& expert, const InnerSums& gate,
                             const InnerSums& up, std::span<const double> inner) {
  std::vector<double> lowest(inner.size());
  std::vector<double> highest(inner.size());
  for (std::size_t index = 0; index < inner.size(); ++index) {
    const auto corner = [&](int gate_side, int up_side) {
      return activate(spec->activation, gate.values[index] + gate_side * gate.doubts[index],
                      up.values[index] + up_side * up.doubts[index]);
    };
    const auto [low, high] = std::minmax({corner(-1, -1), corner(-1, 1), corner(1, -1), corner(1, 1)});
    lowest[index] = rounded(low, spec.io_type());
    highest[index] = rounded(high, spec.io_type());
  }
  const InputTransform& transform = expert.down_input;
  const std::vector<double> reach =
      quantized_reach(spec, transform, inner, transformed(spec, transform, lowest, spec->inter),
                      transformed(spec, transform, highest, spec->inter), spec->inter);
  const std::vector<double> squares =
      sums_of<Terms::squared>({spec->format, expert.down, spec->inter}, reach);
  std::vector<double> slack(inner.size() / spec->inter);
  for (std::size_t index = 0; index < squares.size(); ++index) slack[index / spec->hidden] += squares[index];
  for (double& row : slack) row = std::sqrt(row);
  return slack;
}

}  // namespace

double activate(const Activation& activation, double gate, double up) {
  using Kind = Activation::Kind;
  const double limit = activation.limit;
  switch (activation.kind) {
    case Kind::swiglu:
      return silu(gate) * up;
    case Kind::clamped_swiglu: {
      const double capped = std::min(gate, limit);
      return capped * sigmoid(activation.alpha * capped) * (std::clamp(up, -limit, limit) + activation.beta);
    }
    case Kind::step_swiglu:
      return std::min(silu(gate), limit) * std::clamp(up, -limit, limit);
    case Kind::geglu:
      return gelu(gate) * up;
    case Kind::geglu_tanh:
      return gelu_tanh(gate) * up;
    case Kind::situ:
      return soft_cap(gate, activation.gate_cap) * sigmoid(gate) * soft_cap(up, activation.up_cap);
    case Kind::relu2:
      return std::max(up, 0.0) * std::max(up, 0.0);
    case Kind::relu:
      return std::max(up, 0.0);
    case Kind::silu:
      return silu(up);
    case Kind::gelu:
      return gelu(up);
    case Kind::gelu_tanh:
      return gelu_tanh(up);
    case Kind::identity:
      break;
  }
  return up;
}

double rounded(double value, DType type) {
  std::uint32_t stored = 0;
  store_float(&stored, type, 0, static_cast<float>(value));
  return load_float(&stored, type, 0);
}

std::vector<double> values_of(const TensorView& tensor) {
  const std::int64_t columns = tensor.rank == 2 ? tensor.shape[1] : 1;
  std::vector<double> values;
  values.reserve(tensor.elements());
  for (std::int64_t row = 0; row < tensor.shape[0]; ++row) {
    for (std::int64_t column = 0; column < columns; ++column) {
      const std::int64_t index = row * tensor.strides[0] + column * tensor.strides[1];
      values.push_back(is_float(tensor.dtype)
                           ? double{load_float(tensor.data, tensor.dtype, index)}
                           : static_cast<double>(load_integer(tensor.data, tensor.dtype, index)));
    }
  }
  return values;
}

std::vector<double> project(const Projection& projection, std::span<const double> inputs) {
  std::vector<double> sums =
      sums_of({format_of(projection.weight.dtype), projection, projection.weight.shape[2]}, inputs);
  add_bias(projection.bias, sums);
  return sums;
}

ExpertOutputs apply_expert(const LayerSpec& spec, const ExpertWeights& expert, std::span<const double> inputs,
                           std::span<const double> factors) {
  const auto prepared = [&](const InputTransform& transform, std::span<const double> rows, int width) {
    return quantized(spec, transform, transformed(spec, transform, rows, width), width);
  };
  const std::vector<double> x = prepared(expert.gate_up_input, inputs, spec->hidden);
  const InnerSums gate = inner_sums(spec, expert.gate, x, factors);
  const InnerSums up = inner_sums(spec, expert.up, x, factors);
  std::vector<double> inner(up.values.size());
  for (std::size_t index = 0; index < inner.size(); ++index) {
    inner[index] = rounded(activate(spec->activation, gate.values[index], up.values[index]), spec.io_type());
  }
  inner = prepared(expert.down_input, inner, spec->inter);
  ExpertOutputs outputs{sums_of({spec->format, expert.down, spec->inter}, inner),
                        std::vector<double>(factors.size())};
  add_bias(expert.down.bias, outputs.rows);
  for (double& output : outputs.rows) output = rounded(output, spec.io_type());
  if (spec->input_format != InputFormat::plain) outputs.slack = slack_of(spec, expert, gate, up, inner);
  return outputs;
}

std::vector<std::int64_t> sample_tokens(std::int64_t tokens, int count, std::uint64_t seed) {
  check_range("tokens", tokens, 0, std::numeric_limits<std::int64_t>::max());
  check_range("the size of the sample", count, 0, std::numeric_limits<int>::max());
  std::set<std::int64_t> sample;
  const std::int64_t wanted = std::min<std::int64_t>(tokens, count);
  if (wanted > 0) sample.insert(0);
  if (wanted > 1) sample.insert(tokens - 1);
  std::mt19937_64 random(seed);
  while (std::ssize(sample) < wanted) sample.insert(static_cast<std::int64_t>(random() % tokens));
  return {sample.begin(), sample.end()};
}

// docs/layer.md and docs/formats.md derive these.
double error_limit(const LayerSpec& spec) {
  if (spec->input_format != InputFormat::plain) return 2e-2;
  if (spec.io_type() == DType::fp32) return 1e-5;
  return spec.io_type() == DType::fp16 ? 2e-3 : 1e-2;
}

}  // namespace moekit::reference
