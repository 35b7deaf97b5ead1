#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

#include "cpu/integer/kernels.h"
#include "cpu/quantized_product.h"
#include "moekit/spec.h"

namespace moekit::cpu::integer {

// Each says why these kernels cannot run, or gives nothing.
std::optional<std::string_view> why_unavailable(Target target);
std::optional<std::string_view> refusal(const LayerSpec& spec);
std::optional<std::string_view> refusal(const ExpertWeights& weights, Format format);

// One thread's products in one format. It keeps the tokens that it split last for the next product, so their
// values must not change while it lives.
class Multiplier {
 public:
  static constexpr int kMaxSpanSteps = 64;

  explicit Multiplier(Target target) : target_(target) {}

  // As cpu::multiply, for a multiple of kRows outputs of weights that are not refused.
  void multiply(const QuantizedMatrix& weights, const TokenRows& tokens, float* sums);

 private:
  static constexpr int kCapacity = 768;

  void split(const Levels& levels, const TokenRows& tokens, std::int64_t first_input, int steps);

  std::array<SplitStep, kCapacity> split_;
  std::array<std::uint64_t, kMaxSpanSteps> unfinished_;
  // What these hold.
  TokenRows tokens_;
  std::int64_t first_input_ = 0;
  int steps_ = 0;
  Target target_;
};

}  // namespace moekit::cpu::integer
