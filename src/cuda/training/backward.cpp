// The order of the backward pass. Letters are those of training_backend.h.

#include "cuda/training/backward.h"

#include <utility>

#include "cuda/combine.h"
#include "cuda/sm90/outer_products.h"
#include "cuda/training/adapter_products.h"
#include "cuda/training/expert_sums.h"
#include "cuda/training/slot_gradients.h"
#include "cuda/training/sorting.h"
#include "cuda/training/weight_products.h"

namespace moekit::cuda::training {
namespace {

struct Workspace {
  Sorting sorting;
  WeightProducts::Workspace products;
  // One matrix of an adapter's rank at a time.
  void* thin;
  // g, then u.
  void* wide;
  void* p;
  void* dz;
  void* q;
  float* dots;
};

int dot_parts_of(const LayerSpec& spec) { return ceil_div(spec->inter, Derivative::kDotColumns); }

Workspace lay_out(Arena& arena, const Setup& setup, std::int64_t tokens) {
  const LayerSpec& spec = setup.spec;
  const int first_outputs = setup.parts() * spec->inter;
  return {.sorting = Sorting(arena, spec, tokens),
          .products = WeightProducts::lay_out(arena, spec, tokens, setup.max_rank),
          .thin = setup.take_rows(arena, tokens, padded_rank(setup.max_rank)),
          .wide = setup.take_rows(arena, tokens, std::max(spec->hidden, spec->inter)),
          .p = setup.take_rows(arena, tokens, spec->inter),
          .dz = setup.take_rows(arena, tokens, first_outputs),
          .q = setup.take_rows(arena, tokens, spec->weight_on_input ? first_outputs : 0),
          .dots = arena.take<float>(tokens * spec->top_k * dot_parts_of(spec))};
}

// The columns of dz follow the weights' gradients, or else the weights, so that gate and up act as one
// matrix.
PartOrder order_for(const Setup& setup, const BackwardCall& call) {
  const PartOrder interleaved{setup.parts(), setup.spec->inter, true};
  const Gradients& gradients = call.gradients;
  const bool interleaves =
      gradients.gate.weight.given() || gradients.up.weight.given()
          ? joined(gradients.gate.weight, gradients.up.weight, interleaved).given()
          : !is_quantized(setup.spec->format) &&
                joined(call.weights.gate.weight, call.weights.up.weight, interleaved).given();
  return {setup.parts(), setup.spec->inter, interleaves};
}

class Backward {
 public:
  Backward(const Setup& setup, const BackwardCall& call, const Workspace& workspace, void* stream)
      : setup_(setup),
        spec_(setup.spec),
        call_(call),
        workspace_(workspace),
        stream_(stream),
        order_(order_for(setup, call)),
        x_(Rows::of_tokens(call.batch.x)),
        dy_(Rows::of_tokens(call.batch.y_gradient)),
        p_{workspace.p, x_.type, spec_->inter, spec_->inter},
        dz_{workspace.dz, x_.type, order_.outputs(), order_.outputs()},
        q_{spec_->weight_on_input ? workspace.q : workspace.dz, x_.type, order_.outputs(), order_.outputs()},
        gemm_(setup.gemms.choose(call.batch.y_gradient)),
        sorted_(workspace.sorting.run(
            Slots::of({spec_->first_expert, spec_->experts}, call.batch.topk_ids, call.batch.topk_weights),
            gemm_.executor->tiling(gemm_.tactic, *gemm_.typical_weights), stream)),
        weights_(gemm_, sorted_, workspace.products, stream),
        adapters_(sorted_, suits_tensor_cores(x_, dy_), stream),
        used_{&gemm_} {}

  BackwardKernels run() {
    through_activation();
    down_weights();
    first_weights();
    if (call_.batch.tokens() > 0) input_and_routing();
    if (!used_.outer) used_.outer = adapters_outer_;
    return used_;
  }

 private:
  // The gate's and the up projection's, or the latter alone.
  template <typename Part>
  [[nodiscard]] std::array<Part, 2> first_parts(const Part& gate, const Part& up) const {
    return order_.parts == 2 ? std::array{gate, up} : std::array{up, Part{}};
  }
  [[nodiscard]] Targets first_targets(const MutableTensorView& gate, const MutableTensorView& up) const {
    return {first_parts(gate, up), order_};
  }
  [[nodiscard]] bool needs_u() const {
    return call_.gradients.x.given() || (spec_->weight_on_input && call_.gradients.topk_weights.given());
  }

  // Leaves the product in the wide matrix or, with a derivative, p in its own.
  void through_weights(const Rows& gradient, const WeightMatrices& weights, ProductExtras extras) {
    used_.expanded = used_.expanded || !weights_.reads_in_place(weights);
    const TensorView later = weights_.adds_adapters() ? TensorView{} : std::exchange(extras.a, {});
    weights_.multiply(gradient, weights, extras,
                      extras.derivative.dz != nullptr ? workspace_.p : workspace_.wide);
    if (later.given()) {
      adapters_.widen(extras.thin, ThinMatrices::of_a(later), workspace_.wide, weights.inputs,
                      AdapterProducts::Mode::add);
    }
  }

  // d1, or f·d1 from q.
  [[nodiscard]] Rows through_first_b(const Rows& gradient) const {
    const Adapters& adapters = call_.adapters;
    const ThinMatrices b{first_parts(Strided::of(adapters.gate_b), Strided::of(adapters.up_b)), order_,
                         static_cast<int>(adapters.up_b.shape[2])};
    return adapters_.shrink(gradient, b, adapters.gate_up_scale, workspace_.thin);
  }

  // Makes what is wanted of p, dz, q and the dots, and dA2 while d2 is at hand.
  void through_activation() {
    const Adapters& adapters = call_.adapters;
    const Gradients& wanted = call_.gradients;
    const bool needs_q = first_targets(wanted.gate.weight, wanted.up.weight).given() ||
                         first_targets(wanted.adapters.gate_b, wanted.adapters.up_b).given() ||
                         wanted.adapters.gate_up_a.given();
    const bool needs_dz = needs_q || needs_u() || first_targets(wanted.gate.bias, wanted.up.bias).given();
    const bool needs_g = needs_dz || wanted.topk_weights.given();
    const bool needs_p =
        wanted.down.weight.given() || wanted.adapters.down_a.given() || wanted.adapters.down_b.given();

    Rows d2;
    if (adapters.down_a.given() && (needs_g || wanted.adapters.down_a.given()))
      d2 = adapters_.shrink(dy_, ThinMatrices::of_b(adapters.down_b), adapters.down_scale, workspace_.thin);
    const WeightMatrices down{
        {call_.weights.down}, {.outputs_per_part = spec_->hidden}, spec_->inter, spec_->format};
    const SumTaps taps = setup_.taps(const_cast<void*>(call_.batch.saved));
    const bool fuses = needs_g && spec_->activation.kind == Activation::Kind::swiglu &&
                       !spec_->weight_on_input && weights_.takes_derivative(down);
    if (fuses) {
      through_weights(dy_, down,
                      {d2, adapters.down_a, {workspace_.dz, workspace_.dots, order_.interleaved}, taps});
      dot_parts_ = dot_parts_of(spec_);
    } else if (needs_g) {
      through_weights(dy_, down, {d2, adapters.down_a});
    }
    if (!fuses && (needs_g || needs_p) && call_.batch.tokens() > 0) {
      differentiate_activation({.sorted = sorted_,
                                .activation = spec_->activation,
                                .type = x_.type,
                                .weight_on_input = spec_->weight_on_input,
                                .order = order_,
                                .taps = taps,
                                .g = needs_g ? workspace_.wide : nullptr,
                                .p = needs_p ? workspace_.p : nullptr,
                                .dz = needs_dz ? workspace_.dz : nullptr,
                                .q = needs_q && spec_->weight_on_input ? workspace_.q : nullptr,
                                .dots = workspace_.dots},
                               stream_);
    }
    if (wanted.adapters.down_a.given())
      sum_thin(p_, d2, Targets::of(wanted.adapters.down_a.transposed(1, 2)));
  }

  void down_weights() {
    const Gradients& wanted = call_.gradients;
    if (wanted.down.weight.given()) sum_for_weights(dy_, p_, Targets::of(wanted.down.weight));
    if (wanted.down.bias.given())
      sum_columns({sorted_, dy_, !spec_->weight_on_input, Targets::of(wanted.down.bias)}, stream_);
    if (wanted.adapters.down_b.given()) {
      const Rows t2 = adapters_.shrink(p_, ThinMatrices::of_a(call_.adapters.down_a),
                                       call_.adapters.down_scale, workspace_.thin);
      sum_thin(dy_, t2, Targets::of(wanted.adapters.down_b));
    }
  }

  void first_weights() {
    const Gradients& wanted = call_.gradients;
    const Targets weights = first_targets(wanted.gate.weight, wanted.up.weight);
    if (const MutableTensorView both = joined(wanted.gate.weight, wanted.up.weight, order_); both.given()) {
      sum_for_weights(q_, x_, Targets::of(both));
    } else {
      for (int part = 0; part < order_.parts; ++part) {
        if (!weights.parts.at(part).given()) continue;
        sum_for_weights(q_.columns(part * spec_->inter, spec_->inter), x_,
                        Targets::of(weights.parts.at(part)));
      }
    }
    if (const Targets biases = first_targets(wanted.gate.bias, wanted.up.bias); biases.given())
      sum_columns({sorted_, dz_, false, biases}, stream_);
    if (const Targets b = first_targets(wanted.adapters.gate_b, wanted.adapters.up_b); b.given()) {
      const ThinMatrices a = ThinMatrices::of_a(call_.adapters.gate_up_a);
      sum_thin(q_, adapters_.shrink(x_, a, call_.adapters.gate_up_scale, workspace_.thin), b);
    }
    if (wanted.adapters.gate_up_a.given()) {
      const Rows weighted_d1 = through_first_b(q_);
      sum_thin(x_, weighted_d1, Targets::of(wanted.adapters.gate_up_a.transposed(1, 2)));
      if (!spec_->weight_on_input) d1_ = weighted_d1;
    }
  }

  void input_and_routing() {
    const BackwardBatch& batch = call_.batch;
    const Gradients& wanted = call_.gradients;
    if (needs_u()) {
      const TensorView& a = call_.adapters.gate_up_a;
      if (a.given() && d1_.data == nullptr) d1_ = through_first_b(dz_);
      through_weights(
          dz_, {first_parts(call_.weights.gate, call_.weights.up), order_, spec_->hidden, spec_->format},
          {d1_, a});
    }
    if (wanted.x.given()) {
      combine(setup_.combining(spec_->weight_on_input, true),
              {batch.y_gradient, batch.topk_ids, batch.topk_weights, wanted.x}, sorted_.slots,
              {workspace_.wide, sorted_.positions}, stream_);
    }
    if (!wanted.topk_weights.given()) return;
    differentiate_routing_weights({.sorted = sorted_,
                                   .identity_ids = spec_->identity_ids,
                                   .x = x_,
                                   .dy = dy_,
                                   .dots = workspace_.dots,
                                   .dot_parts = dot_parts_,
                                   .u = spec_->weight_on_input ? workspace_.wide : nullptr,
                                   .bias = call_.weights.down.bias,
                                   .dw = wanted.topk_weights},
                                  stream_);
  }

  [[nodiscard]] bool suits_tensor_cores(const Rows& left, const Rows& right) const {
    return gemm_.family != Family::simt && left.has_vectors() && right.has_vectors();
  }

  Family sum_portably(const Rows& left, const Rows& right, const Targets& targets) const {
    const bool tensor_cores = suits_tensor_cores(left, right);
    (tensor_cores ? sum_outer_products_sm80 : sum_outer_products_simt)({sorted_, left, right, targets},
                                                                       stream_);
    return tensor_cores ? Family::sm80 : Family::simt;
  }

  // The right operand is as wide as a rank.
  void sum_thin(const Rows& left, const Rows& right, const Targets& targets) {
    adapters_outer_ = std::min(sum_portably(left, right, targets), adapters_outer_.value_or(Family::sm90));
  }

  // One operand is x or dy, and there is one target.
  void sum_for_weights(const Rows& left, const Rows& right, const Targets& targets) {
    const MutableTensorView& target = targets.parts[0];
    Family family = Family::sm90;
    if (gemm_.family == Family::sm90 && suits_tensor_cores(left, right) &&
        layout_of({}, {target}) != WeightLayout::irregular) {
      sm90::sum_outer_products({.sorted = sorted_,
                                .tokens = left.by_token ? left : right,
                                .rows = left.by_token ? right : left,
                                .result = left.by_token ? target : target.transposed(1, 2),
                                .next_ticket = setup_.next_ticket.data(),
                                .multiprocessors = setup_.multiprocessors},
                               stream_);
    } else {
      family = sum_portably(left, right, targets);
    }
    used_.outer = std::min(family, used_.outer.value_or(family));
  }

  const Setup& setup_;
  const LayerSpec& spec_;
  const BackwardCall& call_;
  Workspace workspace_;
  void* stream_;
  PartOrder order_;
  Rows x_;
  Rows dy_;
  Rows p_;
  Rows dz_;
  Rows q_;
  // Set while the thin matrix holds it.
  Rows d1_;
  int dot_parts_ = 1;
  const GemmKernel& gemm_;
  SortedSlots sorted_;
  WeightProducts weights_;
  AdapterProducts adapters_;
  BackwardKernels used_;
  std::optional<Family> adapters_outer_;
};

}  // namespace

std::size_t backward_workspace_bytes(const Setup& setup, std::int64_t tokens) {
  Arena arena;
  lay_out(arena, setup, tokens);
  return arena.bytes();
}

BackwardKernels run_backward(const Setup& setup, const BackwardCall& call, const Execution& execution) {
  Arena arena(execution.workspace);
  return Backward(setup, call, lay_out(arena, setup, call.batch.tokens()), execution.stream).run();
}

}  // namespace moekit::cuda::training
