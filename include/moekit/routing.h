#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "moekit/device.h"
#include "moekit/spec.h"
#include "moekit/tensor.h"

namespace moekit {

// The widest logits: a layer's experts and as many identity ones.
inline constexpr int kMaxRouterOutputs = 2 * kMaxExperts;
inline constexpr int kMaxGroups = 1024;

// How logits become expert ids and weights. Scores and weights are computed in fp32. The lower index wins
// a tie, a NaN ranks last, and slots are ordered by falling choice score.
struct Routing {
  enum class Scoring : std::uint8_t { softmax, sigmoid, sqrt_softplus, sparsemixer };
  enum class GroupScore : std::uint8_t { largest, sum_of_two_largest };

  int top_k = 0;
  Scoring scoring = Scoring::softmax;
  // Divides the chosen scores by their sum plus `renormalize_epsilon`. A zero sum gives zero weights.
  bool renormalize = true;
  float renormalize_epsilon = 0;
  // Multiplies the weights last.
  float scale = 1;
  // Experts form `groups` consecutive runs, and only the best `kept_groups` of them are chosen from.
  int groups = 1;
  int kept_groups = 1;
  GroupScore group_score = GroupScore::sum_of_two_largest;
  // Sparsemixer's ε.
  float jitter = 0.01F;
  // Shared experts stored after the routed ones. Every token takes them, in slots after its top_k.
  int fused_shared = 0;

  // The settings of a named method, such as "renormalize" or "deepseek_v3".
  static Routing method(std::string_view name, int top_k);
  static std::vector<std::string_view> method_names();

  // Throws unless these settings can route among `experts` experts.
  void validate(int experts) const;
  bool operator==(const Routing&) const = default;
};

// The outputs are contiguous. The inputs after them are optional.
struct RouteTensors {
  TensorView logits{};               // [tokens, experts], of any float type
  MutableTensorView topk_ids{};      // [tokens, top_k + fused_shared], int32 or int64
  MutableTensorView topk_weights{};  // [tokens, top_k + fused_shared], fp32
  TensorView selection_bias{};       // [experts]: added to the scores for the choice alone
  TensorView expert_scale{};         // [experts]: multiplies each chosen expert's weight (Gemma 4)
  TensorView token_ids{};            // [tokens], with `expert_table`
  TensorView expert_table{};         // [vocabulary, top_k]: each token id's experts (DeepSeek-V4)
  TensorView shared_gate_logits{};   // [tokens]: fused shared experts weigh σ(logit) in place of 1
};

// Needs no workspace. Where a token id is outside the table, or its entry names no expert, the slot gets
// id −1 and weight 0.
void route(Device device, const Routing& routing, const RouteTensors& tensors, const Execution& execution);

}  // namespace moekit
