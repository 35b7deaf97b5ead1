#include "moekit/training.h"

#include <nanobind/stl/array.h>
#include <nanobind/stl/string_view.h>

#include <algorithm>
#include <bit>
#include <map>
#include <mutex>
#include <tuple>
#include <utility>

#include "arguments.h"
#include "bind.h"
#include "experts_call.h"
#include "layer/check.h"

namespace moekit::python {
namespace {

using namespace nb::literals;

// Each lives as long as the inference plan that it goes with, which is for one stream and one tactic.
// Each graph capture has its own.
const TrainingPlan& training_plan(const ExpertsCall& call, std::string_view tactic, int rank) {
  using Key = std::tuple<const CachedPlan*, std::optional<std::uint64_t>, std::int64_t, int>;
  static auto& plans = *new std::map<Key, TrainingPlan>;
  static std::mutex mutex;
  const auto max_tokens = static_cast<std::int64_t>(
      std::bit_ceil<std::uint64_t>(std::max(call.batch.tokens(), kDefaultChunkTokens)));
  if (max_tokens > kMaxChunkTokens) {
    fail<Unsupported>("a call with gradients or adapters takes at most {} tokens, got {}; give chunk_tokens",
                      kMaxChunkTokens, call.batch.tokens());
  }
  const TrainingOptions options{max_tokens, rank, std::string(tactic), call.batch_invariant};
  const Key key{call.cached, capture_on(call.plan().device(), call.stream), max_tokens, rank};
  const std::scoped_lock lock(mutex);
  return plans.try_emplace(key, call.plan().spec(), call.plan().device(), options).first->second;
}

// Takes apart what `fused_experts` holds for gate and up.
struct Halves {
  const LayerSpec& spec;
  bool interleaved;

  // `first` holds both, or else `second` is the up projection's. Their second dimension is the outputs.
  [[nodiscard]] std::pair<MutableTensorView, MutableTensorView> of(
      const MutableTensorView& first, const MutableTensorView& second = {}) const {
    const int inter = spec->inter;
    if (!spec->activation.gated()) return {{}, first};
    if (first.shape[1] != 2 * inter) return {first, second};
    const int step = interleaved ? 2 : 1;
    return {first.slice(1, 0, inter, step), first.slice(1, interleaved ? 1 : inter, inter, step)};
  }
};

// Returns the rank, or 0 if there is no adapter.
int check_lora(std::string_view name, const TensorView& a, const TensorView& b, const LayerSpec& spec,
               std::int64_t outputs, std::int64_t inputs) {
  if (!a.given() && !b.given()) return 0;
  if (a.rank != 3 || a.shape[0] != spec->experts || a.shape[2] != inputs)
    fail("{}.a must be [{}, rank, {}], got {}", name, spec->experts, inputs, a.shape_text());
  const std::int64_t rank = a.shape[1];
  if (rank < 1 || rank > kMaxAdapterRank)
    fail("the rank of {} must be from 1 to {}, got {}", name, kMaxAdapterRank, rank);
  if (b.rank != 3 || b.shape[0] != spec->experts || b.shape[1] != outputs || b.shape[2] != rank)
    fail("{}.b must be [{}, {}, {}], got {}", name, spec->experts, outputs, rank, b.shape_text());
  return static_cast<int>(rank);
}

// A call of `fused_experts` with its adapters. The caller keeps their tensors alive.
class TrainingCall {
 public:
  TrainingCall(const ExpertsCall& call, std::string_view tactic, bool transposed, bool interleaved,
               const Array& gate_up_a, const Array& gate_up_b, float gate_up_scale, const Array& down_a,
               const Array& down_b, float down_scale)
      : call_(call),
        arguments_("x", call.plan().device()),
        transposed_(transposed),
        halves_{call.plan().spec(), interleaved} {
    on_behalf_of(kFusedExperts, [&] {
      const LayerSpec& spec = call.plan().spec();
      const MutableTensorView both = arguments_.view("gate_up_lora.b", gate_up_b);
      adapters_ = {.gate_up_a = arguments_.view("gate_up_lora.a", gate_up_a),
                   .gate_up_scale = gate_up_scale,
                   .down_a = arguments_.view("down_lora.a", down_a),
                   .down_b = arguments_.view("down_lora.b", down_b),
                   .down_scale = down_scale};
      const int outputs = spec->inter * (spec->activation.gated() ? 2 : 1);
      const int rank = std::max(
          check_lora("gate_up_lora", adapters_.gate_up_a, both, spec, outputs, spec->hidden),
          check_lora("down_lora", adapters_.down_a, adapters_.down_b, spec, spec->hidden, spec->inter));
      std::tie(adapters_.gate_b, adapters_.up_b) = halves_.of(both);
      plan_ = &training_plan(call, tactic, rank);
    });
  }

  [[nodiscard]] std::size_t workspace_bytes(bool backward) const {
    const std::int64_t tokens = call_.batch.tokens();
    return backward ? plan_->backward_workspace_bytes(tokens) : plan_->forward_workspace_bytes(tokens);
  }

  void forward(const Array& saved, std::uintptr_t workspace, int threads) const {
    void* const to = saved.is_valid() ? saved_memory(saved) : nullptr;
    run(
        [&](const Execution& execution) {
          return plan_->forward(call_.weights, adapters_, call_.batch, to, execution);
        },
        workspace, threads);
  }

  // The gradients are in the order of _training.py's DIFFERENTIABLE.
  void backward(const Array& y_gradient, const Array& saved, const std::array<Array, 12>& arrays,
                std::uintptr_t workspace, int threads) const {
    const auto view = [&](int index) { return arguments_.view("a gradient", arrays[index]); };
    const auto matrices = [&](int index) { return transposed_ ? view(index).transposed(1, 2) : view(index); };
    Gradients gradients{.x = view(0),
                        .topk_weights = view(1),
                        .down = {matrices(6), view(7)},
                        .adapters = {.gate_up_a = view(8), .down_a = view(10), .down_b = view(11)}};
    std::tie(gradients.gate.weight, gradients.up.weight) = halves_.of(matrices(2), matrices(3));
    std::tie(gradients.gate.bias, gradients.up.bias) = halves_.of(view(4), view(5));
    std::tie(gradients.adapters.gate_b, gradients.adapters.up_b) = halves_.of(view(9));
    const Batch& forward = call_.batch;
    const BackwardBatch batch{forward.x, forward.topk_ids, forward.topk_weights,
                              arguments_.view("y_gradient", y_gradient), saved_memory(saved)};
    run(
        [&](const Execution& execution) {
          return plan_->backward(call_.weights, adapters_, batch, gradients, execution);
        },
        workspace, threads);
  }

 private:
  [[nodiscard]] void* saved_memory(const Array& saved) const {
    const MutableTensorView view = arguments_.view("saved", saved);
    const auto row_bytes = static_cast<std::int64_t>(saved_bytes_per_token(plan_->spec()));
    check_shape("saved", view, {call_.batch.tokens(), row_bytes});
    check_contiguous("saved", view);
    return view.data;
  }

  template <typename Pass>
  void run(const Pass& pass, std::uintptr_t workspace, int threads) const {
    const nb::gil_scoped_release unlocked;
    std::unique_lock lock(call_.cached->enqueuing, std::defer_lock);
    if (plan_->device().kind == Device::Kind::cuda) lock.lock();
    last_kernel = on_behalf_of(kFusedExperts, [&] {
      return pass({.workspace = as_pointer(workspace), .stream = call_.stream, .threads = threads});
    });
  }

  const ExpertsCall& call_;
  Arguments arguments_;
  bool transposed_;
  Halves halves_;
  Adapters adapters_;
  const TrainingPlan* plan_ = nullptr;
};

}  // namespace

void bind_training(nb::module_& module) {
  nb::class_<TrainingCall>(module, "TrainingCall")
      .def(nb::init<const ExpertsCall&, std::string_view, bool, bool, const Array&, const Array&, float,
                    const Array&, const Array&, float>(),
           "call"_a, "tactic"_a, "transposed"_a, "interleaved"_a, "gate_up_a"_a.none(), "gate_up_b"_a.none(),
           "gate_up_scale"_a, "down_a"_a.none(), "down_b"_a.none(), "down_scale"_a, nb::keep_alive<1, 2>())
      .def("workspace_bytes", &TrainingCall::workspace_bytes, "backward"_a)
      .def("forward", &TrainingCall::forward, "saved"_a.none(), "workspace"_a, "threads"_a)
      .def("backward", &TrainingCall::backward);
  module.attr("max_adapter_rank") = kMaxAdapterRank;
}

}  // namespace moekit::python
