// The inference kernels, with the first adapter's term made before them and the second one's added after.

#include "cuda/training/forward.h"

#include "cuda/combine.h"
#include "cuda/training/adapter_products.h"
#include "cuda/training/sorting.h"

namespace moekit::cuda::training {
namespace {

// Only the adapters' kernels read these tiles, and they cut them shorter.
constexpr int kTileRows = 64;

struct Workspace {
  Sorting sorting;
  void* thin;  // t1, then t2
  std::byte* terms;
  void* intermediate;
  // The executor's, and after it the second adapter's rows.
  void* shared;
};

Workspace lay_out(Arena& arena, const Setup& setup, const Executor& executor, std::int64_t tokens) {
  const LayerSpec& spec = setup.spec;
  const std::size_t row_bytes = tokens * spec->top_k * spec->hidden * size_of(spec.io_type());
  return {.sorting = Sorting(arena, spec, tokens),
          .thin = setup.take_rows(arena, tokens, padded_rank(setup.max_rank)),
          .terms = setup.take_rows(arena, tokens, setup.taps(nullptr).stride),
          .intermediate = setup.take_rows(arena, tokens, spec->inter),
          .shared = arena.take(std::max(executor.workspace_bytes(tokens), row_bytes))};
}

// y must have the bits of inference, so another kernel runs beforehand, only to save.
void run_without_taps(const Setup& setup, const ForwardCall& call, const Execution& execution) {
  if (call.saved != nullptr) {
    const auto& saver = dynamic_cast<const GpuExecutor&>(*setup.saver);
    saver.run_tapped(saver.preferred_tactic(call.weights, call.batch), call.weights, call.batch,
                     {.sums = setup.taps(call.saved), .skips_combine = true}, execution);
  }
  call.executor.run(call.tactic, call.weights, call.batch, execution);
}

}  // namespace

Refusal forward_refusal(const Setup& setup, const ForwardCall& call) {
  if (dynamic_cast<const GpuExecutor&>(call.executor).has_taps()) return std::nullopt;
  if (call.adapters.given()) return "it takes no adapters";
  if (setup.saver == nullptr) return "it saves nothing for a backward pass";
  return setup.saver->refusal(setup.saver->preferred_tactic(call.weights, call.batch), call.weights,
                              call.batch);
}

std::size_t forward_workspace_bytes(const Setup& setup, const Executor& executor, std::int64_t tokens) {
  if (setup.max_rank == 0) return executor.workspace_bytes(tokens);
  Arena arena;
  lay_out(arena, setup, executor, tokens);
  return arena.bytes();
}

void run_forward(const Setup& setup, const ForwardCall& call, const Execution& execution) {
  const auto& executor = dynamic_cast<const GpuExecutor&>(call.executor);
  if (!executor.has_taps()) return run_without_taps(setup, call, execution);
  const LayerSpec& spec = setup.spec;
  const Adapters& adapters = call.adapters;
  const Batch& batch = call.batch;
  Taps taps{.sums = setup.taps(call.saved)};
  if (!adapters.given()) return executor.run_tapped(call.tactic, call.weights, batch, taps, execution);

  Arena arena(execution.workspace);
  const Workspace workspace = lay_out(arena, setup, executor, batch.tokens());
  const Slots slots = Slots::of({spec->first_expert, spec->experts}, batch.topk_ids, batch.topk_weights);
  const SortedSlots sorted = workspace.sorting.run(slots, {.tile_rows = kTileRows}, execution.stream);
  const AdapterProducts products(sorted, setup.gemms.choose(batch.x).family != Family::simt,
                                 execution.stream);
  constexpr auto kOverwrite = AdapterProducts::Mode::overwrite;
  if (adapters.gate_up_a.given()) {
    const Rows t1 = products.shrink(Rows::of_tokens(batch.x), ThinMatrices::of_a(adapters.gate_up_a),
                                    adapters.gate_up_scale, workspace.thin);
    if (adapters.gate_b.given())
      products.widen(t1, ThinMatrices::of_b(adapters.gate_b), workspace.terms, taps.sums.stride, kOverwrite);
    products.widen(t1, ThinMatrices::of_b(adapters.up_b),
                   workspace.terms + std::ptrdiff_t{taps.sums.up_offset} * size_of(spec.io_type()),
                   taps.sums.stride, kOverwrite);
    taps.sums.adapter_terms = workspace.terms;
  }
  if (adapters.down_a.given()) taps.intermediate = workspace.intermediate;
  Execution inner = execution;
  inner.workspace = workspace.shared;
  executor.run_tapped(call.tactic, call.weights, batch, taps, inner);
  if (!adapters.down_a.given()) return;

  const Rows t2 = products.shrink({workspace.intermediate, spec.io_type(), spec->inter, spec->inter},
                                  ThinMatrices::of_a(adapters.down_a), adapters.down_scale, workspace.thin);
  products.widen(t2, ThinMatrices::of_b(adapters.down_b), workspace.shared, spec->hidden, kOverwrite);
  Batch adding = batch;
  adding.addend = batch.y;
  combine(setup.combining(!spec->weight_on_input, false), adding, slots, {workspace.shared, sorted.positions},
          execution.stream);
}

}  // namespace moekit::cuda::training
