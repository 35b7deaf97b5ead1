#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>

#include "layer/host_device.h"
#include "moekit/routing.h"

namespace moekit {

// A float as an integer of the same order. A NaN ranks below every number, and kExcluded below that.
using RankKey = std::uint32_t;
inline constexpr RankKey kExcluded = 0;
inline constexpr RankKey kNanKey = 1;

MOEKIT_HOST_DEVICE inline RankKey key_of(float value) {
  if (std::isnan(value)) return kNanKey;
  const auto bits = __builtin_bit_cast(RankKey, value + 0.0F);  // Adding 0 makes −0 tie with +0.
  return bits >> 31 != 0 ? ~bits : bits | 1U << 31;
}

// A NaN for kExcluded and kNanKey.
MOEKIT_HOST_DEVICE inline float value_of(RankKey key) {
  return __builtin_bit_cast(float, key >> 31 != 0 ? key & ~(1U << 31) : ~key);
}

// Routes one token. Its Team is the lanes that share the work, one CPU thread or a warp, and offers
//   kLanes, lane(), sync(), and max, min and sum over the lanes;
//   load_float, load_integer and store_integer, as in layer/scalar.h;
//   visit(tensor, start, step, count, action), which calls action(i, element start + i·step) for the lane's
//   i.
// Lane l owns the experts l, l + kLanes, …, and the slots likewise.
template <typename Team>
class TokenRouter {
 public:
  // The words that a team needs as `scratch`.
  MOEKIT_HOST_DEVICE static constexpr int scratch_words(int experts, int groups) {
    return experts + groups + kMaxTopK;
  }

  MOEKIT_HOST_DEVICE TokenRouter(const Routing& routing, const RouteTensors& tensors, std::int64_t token,
                                 RankKey* scratch)
      : routing_(routing),
        tensors_(tensors),
        token_(token),
        experts_(static_cast<int>(tensors.logits.shape[1])),
        keys_(scratch),
        group_keys_(keys_ + experts_),
        chosen_(reinterpret_cast<int*>(group_keys_ + routing.groups)) {}

  MOEKIT_HOST_DEVICE void run() {
    const TensorView& logits = tensors_.logits;
    Team::visit(logits, token_ * logits.strides[0], logits.strides[1], experts_,
                [&](int expert, float logit) { keys_[expert] = key_of(logit); });
    if (routing_.scoring == Scoring::softmax) prepare_softmax();
    if (tensors_.expert_table.rank > 0) {
      look_up();
    } else {
      // Scores rise with the logits, so without a bias the logits rank alike, and never saturate.
      if (biased()) rank_by_biased_score();
      if (routing_.kept_groups < routing_.groups) exclude_groups();
      choose();
    }
    Team::sync();
    write_slots();
  }

 private:
  using Scoring = Routing::Scoring;

  struct Candidate {
    RankKey key;
    int expert;
  };

  [[nodiscard]] MOEKIT_HOST_DEVICE bool biased() const { return tensors_.selection_bias.rank > 0; }

  [[nodiscard]] MOEKIT_HOST_DEVICE float logit_of(int expert) const {
    const TensorView& logits = tensors_.logits;
    return Team::load_float(logits.data, logits.dtype,
                            token_ * logits.strides[0] + expert * logits.strides[1]);
  }

  // e^(logit − largest). Logits of +∞ share the softmax, and −∞ and NaN get none of it.
  MOEKIT_HOST_DEVICE static float relative_exp(float logit, float largest) {
    if (!(logit > -INFINITY)) return 0;
    return logit == largest ? 1 : std::exp(logit - largest);
  }

  [[nodiscard]] MOEKIT_HOST_DEVICE float score_of(float logit) const {
    if (std::isnan(logit)) return 0;
    if (routing_.scoring == Scoring::softmax) return relative_exp(logit, largest_logit_) * softmax_scale_;
    if (routing_.scoring == Scoring::sigmoid) return sigmoid(logit);
    return std::sqrt(std::fmin(std::fmax(logit, 0.0F), FLT_MAX) + std::log1p(std::exp(-std::fabs(logit))));
  }

  MOEKIT_HOST_DEVICE static float sigmoid(float logit) { return 1 / (1 + std::exp(-logit)); }

  [[nodiscard]] MOEKIT_HOST_DEVICE Candidate best_of_lane() const {
    Candidate best{kExcluded, 0};
    for (int expert = Team::lane(); expert < experts_; expert += Team::kLanes) {
      if (keys_[expert] > best.key) best = {keys_[expert], expert};
    }
    return best;
  }

  MOEKIT_HOST_DEVICE void prepare_softmax() {
    largest_logit_ = value_of(Team::max(best_of_lane().key));
    const bool total_cancels =
        routing_.renormalize && routing_.renormalize_epsilon == 0 && !biased() && routing_.groups == 1;
    if (total_cancels) return;
    float total = 0;
    for (int expert = Team::lane(); expert < experts_; expert += Team::kLanes) {
      total += relative_exp(value_of(keys_[expert]), largest_logit_);
    }
    total = Team::sum(total);
    softmax_scale_ = total > 0 ? 1 / total : 0;
  }

  MOEKIT_HOST_DEVICE void rank_by_biased_score() {
    const TensorView& bias = tensors_.selection_bias;
    Team::visit(bias, 0, bias.strides[0], experts_, [&](int expert, float offset) {
      if (keys_[expert] != kNanKey) keys_[expert] = key_of(score_of(value_of(keys_[expert])) + offset);
    });
  }

  [[nodiscard]] MOEKIT_HOST_DEVICE RankKey group_key(const RankKey* members, int size) const {
    RankKey first = kExcluded;
    RankKey second = kExcluded;
    for (int member = 0; member < size; ++member) {
      const RankKey key = members[member];
      if (key > second) second = key > first ? first : key;
      if (key > first) first = key;
    }
    if (routing_.group_score == Routing::GroupScore::largest) return first;
    if (second == kNanKey) return kNanKey;
    if (biased()) return key_of(value_of(first) + value_of(second));
    return key_of(score_of(value_of(first)) + score_of(value_of(second)));
  }

  MOEKIT_HOST_DEVICE void exclude_groups() {
    const int size = experts_ / routing_.groups;
    Team::sync();
    for (int group = Team::lane(); group < routing_.groups; group += Team::kLanes) {
      group_keys_[group] = group_key(keys_ + group * size, size);
    }
    Team::sync();
    for (int group = Team::lane(); group < routing_.groups; group += Team::kLanes) {
      int better = 0;
      for (int other = 0; other < routing_.groups; ++other) {
        const bool wins_tie = group_keys_[other] == group_keys_[group] && other < group;
        if (group_keys_[other] > group_keys_[group] || wins_tie) ++better;
      }
      if (better < routing_.kept_groups) continue;
      for (int member = 0; member < size; ++member) keys_[group * size + member] = kExcluded;
    }
    Team::sync();
  }

  // Each round takes the best of the lanes' bests, and only the winning lane looks again.
  MOEKIT_HOST_DEVICE void choose() {
    Candidate best = best_of_lane();
    for (int slot = 0; slot < routing_.top_k; ++slot) {
      const bool leads = best.key == Team::max(best.key);
      const int winner = Team::min(leads ? best.expert : experts_);
      if (winner % Team::kLanes != Team::lane()) continue;
      chosen_[slot] = winner;
      keys_[winner] = kExcluded;
      if (slot + 1 < routing_.top_k) best = best_of_lane();
    }
  }

  MOEKIT_HOST_DEVICE void look_up() {
    const TensorView& ids = tensors_.token_ids;
    const TensorView& table = tensors_.expert_table;
    const std::int64_t row = Team::load_integer(ids.data, ids.dtype, token_ * ids.strides[0]);
    for (int slot = Team::lane(); slot < routing_.top_k; slot += Team::kLanes) {
      std::int64_t expert = -1;
      if (row >= 0 && row < table.shape[0]) {
        expert =
            Team::load_integer(table.data, table.dtype, row * table.strides[0] + slot * table.strides[1]);
      }
      chosen_[slot] = expert >= 0 && expert < experts_ ? static_cast<int>(expert) : -1;
    }
  }

  // The winner's share of a softmax over the experts that are near it, and that no earlier slot took.
  [[nodiscard]] MOEKIT_HOST_DEVICE float sparsemixer_share(int slot) const {
    const float winner = logit_of(chosen_[slot]);
    float total = 0;
    for (int expert = 0; expert < experts_; ++expert) {
      const float logit = logit_of(expert);
      const bool far = (winner - logit) / std::fmax(std::fabs(logit), winner) > 2 * routing_.jitter;
      if (!far && (slot == 0 || expert != chosen_[0])) total += relative_exp(logit, winner);
    }
    return total > 0 ? 1 / total : 0;
  }

  [[nodiscard]] MOEKIT_HOST_DEVICE float score_of_slot(int slot) const {
    if (chosen_[slot] < 0) return 0;
    return routing_.scoring == Scoring::sparsemixer ? sparsemixer_share(slot)
                                                    : score_of(logit_of(chosen_[slot]));
  }

  MOEKIT_HOST_DEVICE void write_slots() const {
    float scores[kMaxTopK / Team::kLanes] = {};
    float total = 0;
    for (int turn = 0; turn < kMaxTopK / Team::kLanes; ++turn) {
      const int slot = turn * Team::kLanes + Team::lane();
      if (slot < routing_.top_k) scores[turn] = score_of_slot(slot);
      total += scores[turn];
    }
    const float divisor = routing_.renormalize ? Team::sum(total) + routing_.renormalize_epsilon : 1;
    for (int turn = 0; turn < kMaxTopK / Team::kLanes; ++turn) {
      const int slot = turn * Team::kLanes + Team::lane();
      if (slot < routing_.top_k) {
        write_slot(slot, chosen_[slot],
                   routed_weight(chosen_[slot], divisor > 0 ? scores[turn] / divisor : 0));
      } else if (slot < routing_.top_k + routing_.fused_shared) {
        write_slot(slot, experts_ + slot - routing_.top_k, shared_weight());
      }
    }
  }

  [[nodiscard]] MOEKIT_HOST_DEVICE float routed_weight(int expert, float share) const {
    const TensorView& scales = tensors_.expert_scale;
    if (scales.rank > 0 && expert >= 0) {
      share *= Team::load_float(scales.data, scales.dtype, expert * scales.strides[0]);
    }
    return share * routing_.scale;
  }

  [[nodiscard]] MOEKIT_HOST_DEVICE float shared_weight() const {
    const TensorView& gate = tensors_.shared_gate_logits;
    return gate.rank > 0 ? sigmoid(Team::load_float(gate.data, gate.dtype, token_ * gate.strides[0])) : 1;
  }

  MOEKIT_HOST_DEVICE void write_slot(int slot, int id, float weight) const {
    const std::int64_t index = token_ * (routing_.top_k + routing_.fused_shared) + slot;
    Team::store_integer(tensors_.topk_ids.data, tensors_.topk_ids.dtype, index, id);
    static_cast<float*>(tensors_.topk_weights.data)[index] = weight;
  }

  const Routing& routing_;
  const RouteTensors& tensors_;
  std::int64_t token_;
  int experts_;
  RankKey* keys_;
  RankKey* group_keys_;
  int* chosen_;
  float largest_logit_ = 0;
  float softmax_scale_ = 1;
};

}  // namespace moekit
