#include "layer/check.h"
#include "layer/fail.h"
#include "parallel/agreement.h"
#include "parallel/exchange.h"

namespace moekit {
namespace {

using parallel::Transport;

parallel::Facts facts_of(const LayerSpec& spec, Device device, const ParallelOptions& options) {
  parallel::Facts facts;
  const auto add = [&](const char* name, const auto& value) {
    facts.emplace_back(name, fmt::format("{}", value));
  };
  add("experts", spec->experts);
  add("top_k", spec->top_k);
  add("hidden", spec->hidden);
  add("inter", spec->inter);
  add("the activation", spec->activation.name());
  add("the format", name_of(spec->format));
  add("first_expert", spec->first_expert);
  add("identity_ids", fmt::format("{} from {}", spec->identity_ids.count, spec->identity_ids.first));
  add("weight_on_input", spec->weight_on_input);
  add("io_type", name_of(spec.io_type()));
  add("input_format", name_of(spec->input_format));
  add("transforms_inputs", spec->transforms_inputs);
  add("the kind of device", device.kind == Device::Kind::cpu ? "cpu" : "cuda");
  add("tp", options.tp);
  add("max_tokens", options.plan.max_tokens);
  const auto* all_gather = std::get_if<AllGather>(&options.exchange);
  add("the exchange", all_gather != nullptr ? "AllGather" : "AllToAll");
  const auto capacity = std::visit([](const auto& exchange) { return exchange.capacity; }, options.exchange);
  add("the capacity", capacity ? std::to_string(*capacity) : "none");
  if (all_gather != nullptr) {
    add("reduce_type", name_of(all_gather->reduce_type.value_or(spec.io_type())));
  } else {
    add("chunks", std::get<AllToAll>(options.exchange).chunks);
    add("fp8", std::get<AllToAll>(options.exchange).fp8);
  }
  return facts;
}

ShardPlace place_of(const Communicator& communicator, int tp) {
  const int ranks = communicator.size();
  if (tp < 1 || ranks % tp != 0) fail("tp must divide the {} ranks, got {}", ranks, tp);
  return {.tp = tp, .ep = ranks / tp, .rank = communicator.rank()};
}

}  // namespace

struct ParallelPlan::State {
  Communicator communicator;
  Shard shard;
  parallel::TokenExchange exchange;

  State(const LayerSpec& whole, const Communicator& ranks, Device device, const ParallelOptions& options)
      : communicator(ranks),
        shard(whole, place_of(ranks, options.tp)),
        exchange(whole, shard, Transport::of(ranks), device, options) {}
};

ParallelPlan::ParallelPlan(const LayerSpec& whole, const Communicator& communicator, Device device,
                           const ParallelOptions& options) {
  Transport& transport = Transport::of(communicator);
  require_agreement(transport, facts_of(whole, device, options));
  together(transport, [&] {
    if (const auto own = transport.device(); own && own != device) {
      fail("the communicator is NCCL's on {}, but the plan is for {}", own->name(), device.name());
    }
    state_ = std::make_unique<State>(whole, communicator, device, options);
  });
  ++transport.plans_made;
}

ParallelPlan::ParallelPlan(ParallelPlan&&) noexcept = default;
ParallelPlan& ParallelPlan::operator=(ParallelPlan&&) noexcept = default;
ParallelPlan::~ParallelPlan() = default;

const Shard& ParallelPlan::shard() const { return state_->shard; }

std::size_t ParallelPlan::workspace_bytes() const { return state_->exchange.workspace_bytes(); }

std::string_view ParallelPlan::run(const ExpertWeights& weights, const Batch& batch,
                                   const Execution& execution) const {
  ExpertWeights counted_once = weights;
  if (shard().first_inter() > 0) counted_once.down.bias = {};
  return state_->exchange.run(counted_once, batch, execution);
}

}  // namespace moekit
