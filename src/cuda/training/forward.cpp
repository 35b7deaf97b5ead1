// The inference kernels. Where they can, they take the adapters as further inputs. Otherwise the first
// adapter's term is made before them, and the second one's added after.

#include "cuda/training/forward.h"

#include "cuda/combine.h"
#include "cuda/training/adapter_copy.h"
#include "cuda/training/adapter_products.h"
#include "cuda/training/sorting.h"

namespace moekit::cuda::training {
namespace {

// Only the adapters' kernels read these tiles, and some cut them shorter.
constexpr int kTileRows = 128;

struct Workspace {
  Sorting sorting;
  void* thin;  // t1, then t2
  void* adapter;
  std::byte* terms;
  void* intermediate;
  // The executor's, and after it the second adapter's rows.
  void* shared;
};

Workspace lay_out(Arena& arena, const Setup& setup, const Executor& executor, std::int64_t tokens) {
  const LayerSpec& spec = setup.spec;
  const bool extends = dynamic_cast<const GpuExecutor&>(executor).takes_extensions();
  const std::size_t row_bytes = tokens * spec->top_k * spec->hidden * size_of(spec.io_type());
  return {.sorting = Sorting(arena, spec, tokens),
          .thin = setup.take_rows(arena, tokens, padded_rank(setup.max_rank)),
          .adapter = Extender::take_room(arena, spec, extends ? setup.max_rank : 0),
          .terms = setup.take_rows(arena, tokens, extends ? 0 : setup.taps(nullptr).stride),
          .intermediate = setup.take_rows(arena, tokens, spec->inter),
          .shared = arena.take(std::max(executor.workspace_bytes(tokens), row_bytes))};
}

class AdaptedForward {
 public:
  AdaptedForward(const Setup& setup, const ForwardCall& call, const Workspace& workspace, void* stream)
      : setup_(setup),
        spec_(setup.spec),
        call_(call),
        adapters_(call.adapters),
        executor_(dynamic_cast<const GpuExecutor&>(call.executor)),
        workspace_(workspace),
        stream_(stream),
        sorted_(workspace.sorting.run(
            Slots::of({spec_->first_expert, spec_->experts}, call.batch.topk_ids, call.batch.topk_weights),
            {.tile_rows = kTileRows}, stream)),
        products_(sorted_, setup.gemms.choose(call.batch.x).family != Family::simt, stream,
                  setup.batch_invariant),
        taps_{.sums = setup.taps(call.saved),
              .intermediate = adapters_.down_a.given() ? workspace.intermediate : nullptr} {}

  void run() { executor_.takes_extensions() ? run_extended() : run_with_terms(); }

 private:
  [[nodiscard]] Rows t1() const {
    return products_.shrink(Rows::of_tokens(call_.batch.x), ThinMatrices::of_a(adapters_.gate_up_a),
                            adapters_.gate_up_scale, workspace_.thin);
  }
  [[nodiscard]] Rows t2() const {
    return products_.shrink({workspace_.intermediate, spec_.io_type(), spec_->inter, spec_->inter},
                            ThinMatrices::of_a(adapters_.down_a), adapters_.down_scale, workspace_.thin);
  }

  void run_kernels() const {
    executor_.run_tapped(call_.tactic, call_.weights, call_.batch, taps_, {workspace_.shared, stream_});
  }

  void run_extended() {
    const Extender extender(sorted_, workspace_.adapter, stream_);
    const ExpertWeights& weights = call_.weights;
    taps_.half = Taps::Half::first;
    if (adapters_.gate_up_a.given()) {
      taps_.extension =
          extender.extension(t1(), adapters_.gate_b, adapters_.up_b, layout_of(weights.gate, weights.up));
    }
    run_kernels();
    taps_.half = Taps::Half::second;
    taps_.extension = adapters_.down_a.given()
                          ? extender.extension(t2(), {}, adapters_.down_b, layout_of({}, weights.down))
                          : Extension{};
    run_kernels();
  }

  void run_with_terms() {
    const auto widen = [&](const Rows& thin, const TensorView& b, void* result, std::int64_t stride) {
      products_.widen(thin, ThinMatrices::of_b(b), result, stride, AdapterProducts::Mode::overwrite);
    };
    if (adapters_.gate_up_a.given()) {
      const Rows thin = t1();
      SumTaps& sums = taps_.sums;
      if (adapters_.gate_b.given()) widen(thin, adapters_.gate_b, workspace_.terms, sums.stride);
      widen(thin, adapters_.up_b,
            workspace_.terms + std::ptrdiff_t{sums.up_offset} * size_of(spec_.io_type()), sums.stride);
      sums.adapter_terms = workspace_.terms;
    }
    run_kernels();
    if (!adapters_.down_a.given()) return;

    widen(t2(), adapters_.down_b, workspace_.shared, spec_->hidden);
    Batch adding = call_.batch;
    adding.addend = adding.y;
    combine(setup_.combining(!spec_->weight_on_input, false), adding, sorted_.slots,
            {workspace_.shared, sorted_.positions}, stream_);
  }

  const Setup& setup_;
  const LayerSpec& spec_;
  const ForwardCall& call_;
  const Adapters& adapters_;
  const GpuExecutor& executor_;
  Workspace workspace_;
  void* stream_;
  SortedSlots sorted_;
  AdapterProducts products_;
  Taps taps_;
};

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
  if (!call.adapters.given())
    return executor.run_tapped(call.tactic, call.weights, call.batch, {.sums = setup.taps(call.saved)},
                               execution);
  Arena arena(execution.workspace);
  AdaptedForward(setup, call, lay_out(arena, setup, executor, call.batch.tokens()), execution.stream).run();
}

}  // namespace moekit::cuda::training
