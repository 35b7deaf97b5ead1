#include "support/plain_routing.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace moekit::test {
namespace {

using Values = std::vector<double>;

Values softmax(Values values) {
  const double largest = *std::max_element(values.begin(), values.end());
  for (double& value : values) value = std::exp(value - largest);
  const double sum = std::accumulate(values.begin(), values.end(), 0.0);
  for (double& value : values) value /= sum;
  return values;
}

Values scores_of(Routing::Scoring scoring, Values logits) {
  if (scoring == Routing::Scoring::softmax) return softmax(logits);
  for (double& z : logits) {
    z = scoring == Routing::Scoring::sigmoid ? 1 / (1 + std::exp(-z)) : std::sqrt(std::log1p(std::exp(z)));
  }
  return logits;
}

// Scores keep their relative precision however small they are, but not once a bias is added.
enum class Gaps { relative, absolute };

std::vector<int> top(const Values& values, int count, Gaps gaps, double& margin) {
  std::vector<int> order(values.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(),
                   [&](int left, int right) { return values[left] > values[right]; });
  for (int rank = 1; rank <= count && rank < std::ssize(order); ++rank) {
    const double gap = values[order[rank - 1]] - values[order[rank]];
    if (gap > 0) margin = std::min(margin, gaps == Gaps::relative ? gap / values[order[rank - 1]] : gap);
  }
  order.resize(count);
  return order;
}

void drop_groups(const Routing& routing, Values& choice, Gaps gaps, double& margin) {
  const int size = static_cast<int>(choice.size()) / routing.groups;
  Values group_scores;
  for (auto first = choice.begin(); first != choice.end(); first += size) {
    Values members(first, first + size);
    std::sort(members.rbegin(), members.rend());
    group_scores.push_back(members[0] +
                           (routing.group_score == Routing::GroupScore::largest ? 0 : members[1]));
  }
  Values kept(choice.size(), -INFINITY);
  for (const int group : top(group_scores, routing.kept_groups, gaps, margin)) {
    std::copy_n(choice.begin() + group * size, size, kept.begin() + group * size);
  }
  choice = kept;
}

PlainRoute sparsemixer(const Routing& routing, Values logits) {
  PlainRoute route;
  for (int round = 0; round < 2; ++round) {
    const int winner = top(logits, 1, Gaps::absolute, route.margin)[0];
    Values near = logits;
    for (double& z : near) {
      const double excess =
          (logits[winner] - z) / std::max(std::abs(z), logits[winner]) - 2.0 * routing.jitter;
      if (std::abs(excess) < route.margin) route.margin = std::abs(excess);
      if (excess > 0) z = -INFINITY;
    }
    route.ids.push_back(winner);
    route.weights.push_back(softmax(near)[winner]);
    logits[winner] = -INFINITY;
  }
  return route;
}

PlainRoute top_scores(const Routing& routing, const PlainRouteInputs& inputs) {
  PlainRoute route{inputs.table_entry, {}};
  const Values scores = scores_of(routing.scoring, inputs.logits);
  if (route.ids.empty()) {
    Values choice = scores;
    for (std::size_t expert = 0; expert < inputs.selection_bias.size(); ++expert) {
      choice[expert] += inputs.selection_bias[expert];
    }
    const Gaps gaps = inputs.selection_bias.empty() ? Gaps::relative : Gaps::absolute;
    if (routing.groups > 1) drop_groups(routing, choice, gaps, route.margin);
    for (const int expert : top(choice, routing.top_k, gaps, route.margin)) route.ids.push_back(expert);
  }
  for (const double id : route.ids) route.weights.push_back(scores[static_cast<int>(id)]);
  return route;
}

}  // namespace

PlainRoute plain_route(const Routing& routing, const PlainRouteInputs& inputs) {
  PlainRoute route = routing.scoring == Routing::Scoring::sparsemixer ? sparsemixer(routing, inputs.logits)
                                                                      : top_scores(routing, inputs);
  const double sum = std::accumulate(route.weights.begin(), route.weights.end(), 0.0);
  for (std::size_t slot = 0; slot < route.ids.size(); ++slot) {
    if (routing.renormalize) route.weights[slot] /= sum + routing.renormalize_epsilon;
    if (!inputs.expert_scale.empty())
      route.weights[slot] *= inputs.expert_scale[static_cast<int>(route.ids[slot])];
    route.weights[slot] *= routing.scale;
  }
  return route;
}

}  // namespace moekit::test
