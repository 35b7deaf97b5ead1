#include "cpu/training_forward.h"

#include "cpu/backend.h"
#include "cpu/saved_rows.h"
#include "cpu/sorted_slots.h"

namespace moekit::cpu {
namespace {

struct Workspace {
  SortedSlots slots;
  // scale·A·input, for one projection after the other.
  MutableTensorView narrow;

  Workspace(Arena& arena, const LayerSpec& spec, std::int64_t tokens, int max_rank)
      : slots(arena, spec, max_rank == 0 ? 0 : tokens),
        narrow(slots.take_rows(arena, spec.io_type(), max_rank)) {}
};

class TrainingHooks final : public ExpertsHooks {
 public:
  TrainingHooks(const LayerSpec& spec, const ForwardCall& call, const Workspace& workspace)
      : adapters_(call.adapters), saved_(spec, call.saved, call.batch.tokens()), workspace_(workspace) {}

  void narrow_down(const Term& term, float scale) const {
    if (!term.factor.given()) return;
    workspace_.slots.multiply({term}, workspace_.narrow.slice(1, 0, term.factor.matrices.shape[1]), scale);
  }

  void add_to_gate_up(const RowGroup& group, const Task& task, Sums& sums, SumsColumns gate,
                      SumsColumns up) const override {
    widen(adapters_.gate_b, group, task, sums, gate);
    widen(adapters_.up_b, group, task, sums, up);
  }

  void add_to_down(const RowGroup& group, const Task& task, Sums& sums) const override {
    widen(adapters_.down_b, group, task, sums, {});
  }

  void save(std::int64_t row, const Task& task, const float* gate, const float* up) const override {
    const auto store = [&](const float* sums, const MutableTensorView& part) {
      if (part.given()) kernels_.store(sums, task.outputs, address(part, row, task.first_output), part.dtype);
    };
    store(gate, saved_.gate);
    store(up, saved_.up);
  }

  void between_gemms(const TensorView& activations) const override {
    narrow_down({activations, {adapters_.down_a}}, adapters_.down_scale);
  }

 private:
  void widen(const TensorView& b, const RowGroup& group, const Task& task, Sums& sums,
             SumsColumns columns) const {
    if (!b.given()) return;
    Sums terms;
    clear(terms, group.rows, task);
    workspace_.slots.add_term({workspace_.narrow, {b}}, group, task, terms);
    for (int row = 0; row < group.rows; ++row) {
      float* const to = sums.row(row) + columns.first;
      if (columns.step == 1) {
        kernels_.add(to, task.outputs, 1, terms.row(row), DType::fp32);
      } else {
        for (int output = 0; output < task.outputs; ++output)
          to[output * columns.step] += terms.row(row)[output];
      }
    }
  }

  const RowKernels& kernels_ = row_kernels(best_target());
  const Adapters& adapters_;
  SavedRows<void> saved_;
  const Workspace& workspace_;
};

}  // namespace

std::size_t training_forward_workspace_bytes(const LayerSpec& spec, std::int64_t tokens, int max_rank) {
  Arena arena;
  const Workspace measured(arena, spec, tokens, max_rank);
  return arena.bytes();
}

void run_training_forward(const LayerSpec& spec, const ForwardCall& call, int max_rank,
                          const Execution& execution) {
  Arena arena(execution.workspace);
  Workspace workspace(arena, spec, call.batch.tokens(), max_rank);
  const TrainingHooks hooks(spec, call, workspace);
  if (call.adapters.given()) {
    workspace.slots.sort(call.batch.topk_ids);
#pragma omp parallel num_threads(thread_count(execution))
    hooks.narrow_down({.rows = call.batch.x, .factor = {call.adapters.gate_up_a}, .by_token = true},
                      call.adapters.gate_up_scale);
  }
  Execution rest = execution;
  rest.workspace = arena.take(0);
  run_with_hooks(call.executor, call.tactic, call.weights, call.batch, rest, hooks);
}

}  // namespace moekit::cpu
