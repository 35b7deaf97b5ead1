#include "bench/routing.h"

#include <algorithm>
#include <array>

#include "layer/check.h"
#include "layer/fail.h"
#include "layer/integer.h"
#include "parallel/even_runs.h"

namespace moekit::bench {
namespace {

constexpr std::array<std::string_view, 5> kKinds = {"uniform", "balanced", "zipf", "hot", "trace"};
constexpr double kUsualHotShare = 0.5;
constexpr double kUsualExponent = 0.8;
constexpr double kMaxExponent = 4;
// An expert with fewer rows takes about as long as one with this many, since reading its weights decides.
constexpr std::int64_t kRowsOfAReadExpert = 64;

void settle_kind(RoutingRequest& request) {
  if (request.kind && std::ranges::count(kKinds, *request.kind) == 0) {
    fail("--routing must be uniform, balanced, zipf, hot or trace, got '{}'", *request.kind);
  }
  const auto imply = [&](bool given, std::string_view flag, const std::string& kind) {
    if (!given) return;
    if (request.kind.value_or(kind) != kind) fail("{} does not go with {} routing", flag, *request.kind);
    request.kind = kind;
  };
  imply(request.hot.has_value(), "--hot", "hot");
  imply(request.zipf.has_value(), "--zipf", "zipf");
  imply(request.trace.has_value(), "--trace", "trace");
  imply(request.trace_layer.has_value(), "--trace-layer", "trace");
  request.kind = request.kind.value_or("uniform");
}

void bring_busiest_shard_first(const Shape& shape, std::vector<std::int32_t>& ids) {
  const parallel::EvenRuns shards{shape.whole_experts(), shape.ep};
  std::vector<std::int64_t> rows(shape.routed_ids);
  for (const std::int32_t id : ids) ++rows[id];
  std::vector<std::int64_t> work(shape.ep);
  for (int id = 0; id < shards.count; ++id)
    work[shards.part_of(id)] += rows[id] > 0 ? std::max(rows[id], kRowsOfAReadExpert) : 0;
  const auto busiest = static_cast<int>(std::ranges::max_element(work) - work.begin());
  const auto start = static_cast<std::int32_t>(shards.start(busiest));
  const auto last = static_cast<std::int32_t>(shards.start(busiest + 1)) - 1;
  for (std::int32_t& id : ids) {
    if (shards.part_of(id) == busiest) {
      id -= start;
    } else if (shards.part_of(id) == 0) {
      // The first shard may be one longer.
      id = std::min(id + start, last);
    }
  }
}

}  // namespace

RoutingPattern::RoutingPattern(RoutingRequest request) : request_(std::move(request)) {
  settle_kind(request_);
  if (request_.kind == "hot") {
    const double share = request_.hot.emplace(request_.hot.value_or(kUsualHotShare));
    if (!(share >= 0 && share <= 1)) fail("--hot must be from 0 to 1, got {}", share);
  } else if (request_.kind == "zipf") {
    const double exponent = request_.zipf.emplace(request_.zipf.value_or(kUsualExponent));
    if (!(exponent >= 0 && exponent <= kMaxExponent))
      fail("--zipf must be from 0 to {}, got {}", kMaxExponent, exponent);
  } else if (request_.kind == "trace") {
    if (!request_.trace) fail("trace routing needs --trace FILE");
    std::vector<TracedLayer> layers = read_trace(*request_.trace);
    if (const auto layer = request_.trace_layer) {
      check_range("--trace-layer", *layer, 0, std::ssize(layers) - 1);
      layers = {layers[*layer]};
    }
    layers_ = std::make_shared<const std::vector<TracedLayer>>(std::move(layers));
  }
}

std::string RoutingPattern::describe() const {
  std::string text = request_.kind.value() + " routing";
  if (request_.hot) text += fmt::format(" with a share of {}", *request_.hot);
  if (request_.zipf) text += fmt::format(" with an exponent of {}", *request_.zipf);
  if (layers_) {
    text += fmt::format(" from {} tokens in {} of {}", layers_->front().tokens(),
                        request_.trace_layer ? fmt::format("layer {}", *request_.trace_layer)
                                             : fmt::format("{} layers", layers_->size()),
                        request_.trace.value());
  }
  return request_.busiest_shard ? text + ", the busiest shard" : text;
}

void RoutingPattern::require_fit(const Shape& shape) const {
  if (!layers_) return;
  for (const TracedLayer& layer : *layers_) {
    if (layer.experts == shape.routed_ids && layer.top_k == shape.spec->top_k) continue;
    fail("{}: has a layer of {} experts, top-{}, but the shape has {} experts on all ranks, top-{}",
         request_.trace.value(), layer.experts, layer.top_k, shape.routed_ids, shape.spec->top_k);
  }
}

RandomRouting RoutingPattern::draw(const Shape& shape, const RoutingPlace& place) const {
  require_fit(shape);
  RandomRouting routing =
      layers_
          ? replay(place)
          : random_routing({.tokens = place.tokens,
                            .experts = shape.routed_ids,
                            .top_k = shape.spec->top_k,
                            .seed = place.seed,
                            .hot_share = request_.hot.value_or(0),
                            .zipf_exponent = request_.zipf.value_or(0),
                            .balanced_over =
                                request_.kind == "balanced" ? ceil_div(shape.whole_experts(), shape.ep) : 0});
  if (request_.busiest_shard) bring_busiest_shard_first(shape, routing.ids);
  return routing;
}

// Consecutive tokens of one layer, from a seeded start. A replay's routings are spread over the layers.
RandomRouting RoutingPattern::replay(const RoutingPlace& place) const {
  const TracedLayer& layer = (*layers_)[(2 * place.index + 1) * std::ssize(*layers_) / (2 * place.count)];
  const std::uint64_t starts = std::max<std::int64_t>(layer.tokens() - place.tokens, 0) + 1;
  const std::size_t first = derive_seed(place.seed, 0) % starts * layer.top_k;
  std::vector<std::int32_t> ids(place.tokens * layer.top_k);
  for (std::size_t slot = 0; slot < ids.size(); ++slot)
    ids[slot] = layer.ids[(first + slot) % layer.ids.size()];
  return with_random_weights(std::move(ids), layer.top_k, derive_seed(place.seed, 1));
}

}  // namespace moekit::bench
