#include "moekit/routing.h"

#include <fmt/format.h>

#include <array>
#include <cmath>

#include "layer/check.h"
#include "layer/fail.h"

namespace moekit {
namespace {

using Scoring = Routing::Scoring;

struct Method {
  std::string_view name;
  Routing settings;
};

// Methods with equal settings differ in the tensors that they bring, such as a selection bias.
constexpr std::array kMethods = {
    Method{"softmax", {.renormalize = false}},
    Method{"renormalize", {}},
    Method{"gpt_oss", {}},
    Method{"deepseek_v2", {.renormalize = false, .group_score = Routing::GroupScore::largest}},
    Method{"deepseek_v3", {.scoring = Scoring::sigmoid, .renormalize_epsilon = 1e-20F}},
    Method{"minimax", {.scoring = Scoring::sigmoid}},
    Method{"deepseek_v4", {.scoring = Scoring::sqrt_softplus}},
    Method{"ernie", {}},
    Method{"longcat", {.renormalize = false}},
    Method{"llama4", {.scoring = Scoring::sigmoid, .renormalize = false}},
    Method{"gemma4", {}},
    Method{"sparsemixer", {.scoring = Scoring::sparsemixer, .renormalize = false}},
};

void validate_groups(const Routing& routing, int experts) {
  check_range("groups", routing.groups, 1, kMaxGroups);
  check_range("kept_groups", routing.kept_groups, 1, routing.groups);
  if (experts % routing.groups != 0) fail("{} experts do not form {} equal groups", experts, routing.groups);
  const int size = experts / routing.groups;
  if (routing.top_k > routing.kept_groups * size) {
    fail("top_k is {}, but {} kept groups of {} hold only {} experts", routing.top_k, routing.kept_groups,
         size, routing.kept_groups * size);
  }
  if (routing.groups > 1 && size < 2 && routing.group_score == Routing::GroupScore::sum_of_two_largest) {
    fail(
        "a group that scores the sum of its two largest needs two experts, but {} groups of {} hold one each",
        routing.groups, experts);
  }
}

}  // namespace

Routing Routing::method(std::string_view name, int top_k) {
  for (const Method& method : kMethods) {
    if (method.name != name) continue;
    Routing routing = method.settings;
    routing.top_k = top_k;
    return routing;
  }
  fail("unknown routing method '{}'; the methods are {}", name, fmt::join(method_names(), ", "));
}

std::vector<std::string_view> Routing::method_names() {
  std::vector<std::string_view> names;
  names.reserve(kMethods.size());
  for (const Method& method : kMethods) names.push_back(method.name);
  return names;
}

void Routing::validate(int experts) const {
  check_range("the number of experts to route among", experts, 1, kMaxRouterOutputs);
  check_range("top_k", top_k, 1, kMaxTopK);
  if (top_k > experts) fail("top_k is {}, but there are only {} experts", top_k, experts);
  check_range("fused_shared", fused_shared, 0, kMaxTopK - top_k);
  validate_groups(*this, experts);
  if (!std::isfinite(scale)) fail("the routing scale must be finite, got {}", scale);
  check_not_negative("renormalize_epsilon", renormalize_epsilon);
  check_not_negative("jitter", jitter);
  if (scoring != Scoring::sparsemixer) return;
  if (top_k != 2) fail("sparsemixer chooses 2 experts, got a top_k of {}", top_k);
  if (groups != 1) fail("sparsemixer has no groups, got {}", groups);
}

}  // namespace moekit
