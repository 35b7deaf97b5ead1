#include "cpu/backward.h"

#include <algorithm>
#include <array>

#include "cpu/gather.h"
#include "cpu/input_kernels.h"
#include "cpu/saved_rows.h"
#include "cpu/sorted_slots.h"
#include "layer/activation_slopes.h"
#include "layer/scalar.h"

// The letters in comments are those of layer/training_backend.h.
namespace moekit::cpu {
namespace {

// Element-wise steps take a row in stripes of this many.
constexpr int kStripe = 1024;

struct alignas(kCacheLine) Stripe : std::array<float, kStripe> {};

int stripe_at(std::int64_t first, std::int64_t width) {
  return static_cast<int>(std::min<std::int64_t>(kStripe, width - first));
}

float dot(const float* first, const float* second, int count) {
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int index = 0; index < count; ++index) sum += first[index] * second[index];
  return sum;
}

// Each matrix has a row for each sorted slot.
struct Workspace {
  SortedSlots slots;
  MutableTensorView wide;            // dy, then u, then x
  MutableTensorView inner_gradient;  // g
  MutableTensorView weighted_inner;  // p
  MutableTensorView gate_gradient;   // dz, then q
  MutableTensorView up_gradient;
  MutableTensorView narrow;           // t2, then t1
  MutableTensorView narrow_gradient;  // d2, then d1
  float* routing_weights;
  float* routing_gradients;

  Workspace(Arena& arena, const LayerSpec& spec, std::int64_t tokens, int max_rank)
      : slots(arena, spec, tokens) {
    const auto rows = [&](std::int64_t width) { return slots.take_rows(arena, spec.io_type(), width); };
    wide = rows(spec->hidden);
    inner_gradient = slots.take_rows(arena, DType::fp32, spec->inter);
    weighted_inner = rows(spec->inter);
    if (spec->activation.gated()) gate_gradient = rows(spec->inter);
    up_gradient = rows(spec->inter);
    narrow = rows(max_rank);
    narrow_gradient = rows(max_rank);
    routing_weights = arena.take<float>(tokens * spec->top_k);
    routing_gradients = arena.take<float>(tokens * spec->top_k);
  }
};

// The intermediates that the wanted gradients depend on.
struct Needs {
  bool slot_inputs;     // u
  bool sums;            // dz
  bool inner;           // g
  bool weighted_inner;  // p

  Needs(const LayerSpec& spec, const Gradients& wanted) {
    const AdapterGradients& adapters = wanted.adapters;
    slot_inputs = wanted.x.given() || (wanted.topk_weights.given() && spec->weight_on_input);
    sums = slot_inputs || wanted.gate.weight.given() || wanted.gate.bias.given() ||
           wanted.up.weight.given() || wanted.up.bias.given() || adapters.gate_up_a.given() ||
           adapters.gate_b.given() || adapters.up_b.given();
    inner = sums || wanted.topk_weights.given();
    weighted_inner = wanted.down.weight.given() || adapters.down_a.given() || adapters.down_b.given();
  }
};

// Every thread of a parallel region calls `run`.
class Backward {
 public:
  Backward(const LayerSpec& spec, const BackwardCall& call, const Workspace& workspace)
      : spec_(spec),
        weights_(call.weights),
        adapters_(call.adapters),
        batch_(call.batch),
        wanted_(call.gradients),
        needs_(spec, call.gradients),
        saved_(spec, call.batch.saved, call.batch.tokens()),
        work_(workspace),
        slots_(workspace.slots) {}

  void run() const {
#pragma omp for schedule(static)
    for (std::int32_t row = 0; row < slots_.live_rows(); ++row)
      work_.routing_weights[row] = routing_weight(slots_.slot_of(row));
    through_down();
    through_gate_up();
  }

 private:
  void through_down() const {
    const AdapterGradients& adapter = wanted_.adapters;
    const std::int64_t rank = adapters_.down_a.shape[1];
    const MutableTensorView narrow = work_.narrow.slice(1, 0, rank);
    const MutableTensorView narrow_gradient = work_.narrow_gradient.slice(1, 0, rank);
    const auto from_y = [&](const Factor& factor) { return Term{batch_.y_gradient, factor, true}; };
    if (adapters_.down_a.given() && (needs_.inner || adapter.down_a.given()))
      slots_.multiply({from_y(Factor::back_through(adapters_.down_b))}, narrow_gradient,
                      adapters_.down_scale);
    if (needs_.inner) {
      slots_.multiply({from_y(Factor::back_through(spec_->format, weights_.down)),
                       {narrow_gradient, Factor::back_through(adapters_.down_a)}},
                      work_.inner_gradient);
    }
    if (needs_.inner || needs_.weighted_inner) {
#pragma omp for schedule(static)
      for (std::int32_t row = 0; row < slots_.live_rows(); ++row) through_activation(row);
    }

    if (wanted_.down.weight.given() || wanted_.down.bias.given() || adapter.down_b.given())
      slots_.copy_tokens(batch_.y_gradient, work_.wide);
    slots_.sum_outer_products(work_.wide, work_.weighted_inner, wanted_.down.weight);
    slots_.sum_rows(work_.wide, spec_->weight_on_input ? nullptr : work_.routing_weights, wanted_.down.bias);
    slots_.sum_outer_products(narrow_gradient, work_.weighted_inner, adapter.down_a);
    if (adapter.down_b.given()) {
      slots_.multiply({{work_.weighted_inner, {adapters_.down_a}}}, narrow, adapters_.down_scale);
      slots_.sum_outer_products(work_.wide, narrow, adapter.down_b);
    }
  }

  // From g and the saved sums to dz, p and ⟨g, a⟩.
  void through_activation(std::int32_t row) const {
    const float weight = spec_->weight_on_input ? 1 : work_.routing_weights[row];
    Stripe gate{};
    Stripe up{};
    Stripe inner{};
    Stripe inner_gradient{};
    float routing_gradient = 0;
    for (int first = 0; first < spec_->inter; first += kStripe) {
      const int count = stripe_at(first, spec_->inter);
      if (saved_.gate.given()) load(saved_.gate, row, first, gate);
      load(saved_.up, row, first, up);
      if (needs_.inner) load(work_.inner_gradient, row, first, inner_gradient);
      with_slopes(spec_->activation, [&](const auto& slopes_at) {
        for (int index = 0; index < count; ++index) {
          const ActivationSlopes slopes = slopes_at(gate[index], up[index]);
          inner[index] = slopes.value;
          gate[index] = weight * inner_gradient[index] * slopes.gate;
          up[index] = weight * inner_gradient[index] * slopes.up;
        }
      });
      routing_gradient += dot(inner.data(), inner_gradient.data(), count);
      if (needs_.sums && saved_.gate.given()) store(gate, work_.gate_gradient, row, first);
      if (needs_.sums) store(up, work_.up_gradient, row, first);
      if (!needs_.weighted_inner) continue;
      kernels_.scale(inner.data(), count, weight);
      store(inner, work_.weighted_inner, row, first);
    }
    work_.routing_gradients[row] = routing_gradient;
  }

  void through_gate_up() const {
    const AdapterGradients& adapter = wanted_.adapters;
    const std::int64_t rank = adapters_.gate_up_a.shape[1];
    const MutableTensorView narrow_gradient = work_.narrow_gradient.slice(1, 0, rank);
    const bool narrows = adapters_.gate_up_a.given() && (needs_.slot_inputs || adapter.gate_up_a.given());
    if (narrows) {
      slots_.multiply({{work_.gate_gradient, Factor::back_through(adapters_.gate_b)},
                       {work_.up_gradient, Factor::back_through(adapters_.up_b)}},
                      narrow_gradient, adapters_.gate_up_scale);
    }
    if (needs_.slot_inputs) {
      slots_.multiply({{work_.gate_gradient, Factor::back_through(spec_->format, weights_.gate)},
                       {work_.up_gradient, Factor::back_through(spec_->format, weights_.up)},
                       {narrow_gradient, Factor::back_through(adapters_.gate_up_a)}},
                      work_.wide);
    }
#pragma omp for schedule(static)
    for (std::int64_t token = 0; token < batch_.tokens(); ++token) {
      if (wanted_.x.given()) write_x_gradient(token);
      if (wanted_.topk_weights.given()) write_routing_gradients(token);
    }
    slots_.sum_rows(work_.gate_gradient, nullptr, wanted_.gate.bias);
    slots_.sum_rows(work_.up_gradient, nullptr, wanted_.up.bias);

    if (spec_->weight_on_input && needs_.sums) {
      if (work_.gate_gradient.given()) weigh(work_.gate_gradient);
      weigh(work_.up_gradient);
      if (narrows) weigh(narrow_gradient);
    }
    if (wanted_.gate.weight.given() || wanted_.up.weight.given() || adapter.gate_up_a.given())
      slots_.copy_tokens(batch_.x, work_.wide);
    slots_.sum_outer_products(work_.gate_gradient, work_.wide, wanted_.gate.weight);
    slots_.sum_outer_products(work_.up_gradient, work_.wide, wanted_.up.weight);
    slots_.sum_outer_products(narrow_gradient, work_.wide, adapter.gate_up_a);
    if (adapter.gate_b.given() || adapter.up_b.given()) {
      const MutableTensorView narrow = work_.narrow.slice(1, 0, rank);
      slots_.multiply({{batch_.x, {adapters_.gate_up_a}, true}}, narrow, adapters_.gate_up_scale);
      slots_.sum_outer_products(work_.gate_gradient, narrow, adapter.gate_b);
      slots_.sum_outer_products(work_.up_gradient, narrow, adapter.up_b);
    }
  }

  // Multiplies each row by its routing weight.
  void weigh(const MutableTensorView& rows) const {
#pragma omp for schedule(static)
    for (std::int32_t row = 0; row < slots_.live_rows(); ++row) {
      Stripe values{};
      for (int first = 0; first < rows.shape[1]; first += kStripe) {
        load(rows, row, first, values);
        kernels_.scale(values.data(), stripe_at(first, rows.shape[1]), work_.routing_weights[row]);
        store(values, rows, row, first);
      }
    }
  }

  void write_x_gradient(std::int64_t token) const {
    for (int first = 0; first < spec_->hidden; first += kStripe) {
      Stripe sums{};
      const auto add = [&](float factor, const void* row) {
        kernels_.add(sums.data(), stripe_at(first, spec_->hidden), factor, row, spec_.io_type());
      };
      for (std::int64_t slot = token * spec_->top_k; slot < (token + 1) * spec_->top_k; ++slot) {
        if (const std::int32_t row = slots_.row_of(slot); row >= 0) {
          add(spec_->weight_on_input ? work_.routing_weights[row] : 1, address(work_.wide, row, first));
        } else if (is_identity(slot)) {
          add(routing_weight(slot), address(batch_.y_gradient, token, first));
        }
      }
      store(sums, wanted_.x, token, first);
    }
  }

  void write_routing_gradients(std::int64_t token) const {
    for (int choice = 0; choice < spec_->top_k; ++choice) {
      store_float(address(wanted_.topk_weights, token), wanted_.topk_weights.dtype, choice,
                  routing_gradient(token, token * spec_->top_k + choice));
    }
  }

  [[nodiscard]] float routing_gradient(std::int64_t token, std::int64_t slot) const {
    const std::int32_t row = slots_.row_of(slot);
    if (row < 0) return is_identity(slot) ? dot_rows(batch_.y_gradient, token, batch_.x, token) : 0;
    if (spec_->weight_on_input) return dot_rows(work_.wide, row, batch_.x, token);
    const TensorView& bias = weights_.down.bias;
    return work_.routing_gradients[row] +
           (bias.given() ? dot_rows(batch_.y_gradient, token, bias, id_of(slot) - spec_->first_expert) : 0);
  }

  [[nodiscard]] float dot_rows(const TensorView& left, std::int64_t left_row, const TensorView& right,
                               std::int64_t right_row) const {
    Stripe lefts;
    Stripe rights;
    float sum = 0;
    for (int first = 0; first < spec_->hidden; first += kStripe) {
      load(left, left_row, first, lefts);
      load(right, right_row, first, rights);
      sum += dot(lefts.data(), rights.data(), stripe_at(first, spec_->hidden));
    }
    return sum;
  }

  void load(const TensorView& rows, std::int64_t row, int first, Stripe& values) const {
    const int count = stripe_at(first, rows.shape[1]);
    const void* from = address(rows, row, first);
    Stripe adjacent;
    if (rows.strides[1] != 1) {
      gather(from, rows.dtype, rows.strides[1], count, adjacent.data());
      from = adjacent.data();
    }
    input_kernels_.widen(from, rows.dtype, 0, count, values.data());
  }

  void store(const Stripe& values, const MutableTensorView& rows, std::int64_t row, int first) const {
    kernels_.store(values.data(), stripe_at(first, rows.shape[1]), address(rows, row, first), rows.dtype);
  }

  [[nodiscard]] float routing_weight(std::int64_t slot) const {
    const TensorView& weights = batch_.topk_weights;
    return load_float(address(weights, slot / spec_->top_k), weights.dtype, slot % spec_->top_k);
  }

  [[nodiscard]] std::int64_t id_of(std::int64_t slot) const {
    const TensorView& ids = batch_.topk_ids;
    return load_integer(address(ids, slot / spec_->top_k), ids.dtype, slot % spec_->top_k);
  }

  [[nodiscard]] bool is_identity(std::int64_t slot) const {
    const std::int64_t id = id_of(slot);
    return id >= spec_->identity_ids.first && id - spec_->identity_ids.first < spec_->identity_ids.count;
  }

  const RowKernels& kernels_ = row_kernels(best_target());
  const InputKernels& input_kernels_ = input_kernels(best_target());
  const LayerSpec& spec_;
  const ExpertWeights& weights_;
  const Adapters& adapters_;
  const BackwardBatch& batch_;
  const Gradients& wanted_;
  Needs needs_;
  SavedRows<const void> saved_;
  const Workspace& work_;
  const SortedSlots& slots_;
};

}  // namespace

std::size_t backward_workspace_bytes(const LayerSpec& spec, std::int64_t tokens, int max_rank) {
  Arena arena;
  const Workspace measured(arena, spec, tokens, max_rank);
  return arena.bytes();
}

void run_backward(const LayerSpec& spec, const BackwardCall& call, int max_rank, const Execution& execution) {
  Arena arena(execution.workspace);
  Workspace workspace(arena, spec, call.batch.tokens(), max_rank);
  workspace.slots.sort(call.batch.topk_ids);
  const Backward backward(spec, call, workspace);
#pragma omp parallel num_threads(thread_count(execution))
  backward.run();
}

}  // namespace moekit::cpu
