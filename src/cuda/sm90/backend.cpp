#include <fmt/core.h>

#include "cuda/api.h"
#include "cuda/backends.h"
#include "cuda/counters.h"
#include "cuda/executor.h"
#include "cuda/launch.h"
#include "cuda/runtime.h"
#include "cuda/sm90/fp8_cores.h"
#include "cuda/sm90/layer_launch.h"
#include "cuda/sort.h"
#include "layer/input_scale.h"

namespace moekit::cuda {
namespace sm90 {
namespace {

// The token loader counts 16-byte chunks in 32 bits.
constexpr std::int64_t kMostInputElements = std::int64_t{1} << 35;

bool has_transposed(const ExpertWeights& weights) {
  return is_transposed(layout_of(weights.gate, weights.up)) || is_transposed(layout_of({}, weights.down));
}

bool has_input_blocks(const LayerSpec& spec) { return input_group(spec->input_format) == kInputBlock; }

// With weights whose scales suit it.
Family best_family(const LayerSpec& spec) {
  if (!is_quantized(spec->format)) return Family::dense;
  if (is_four_bit(spec->format)) return Family::expanded_nibbles;
  return has_fp8_operands(spec) ? Family::fp8 : Family::expanded_bytes;
}

Family family_of(const LayerSpec& spec, const ExpertWeights& weights) {
  const Family best = best_family(spec);
  return best == Family::fp8 && !suits_fp8_cores(spec, weights) ? Family::expanded_bytes : best;
}

Family as_run_by(int tactic, Family family) {
  return family == Family::fp8 && tactic >= kFused ? Family::fp8_fused : family;
}

// For layers of Family::fp8.
Refusal fused_refusal(const LayerSpec& spec, const ExpertWeights& weights) {
  if (!has_input_blocks(spec)) return "it needs inputs with a scale for each 128 values";
  if (spec->activation.kind != Activation::Kind::swiglu &&
      spec->activation.kind != Activation::Kind::clamped_swiglu)
    return "its activations are swiglu and clamped_swiglu";
  if (std::min(spec->hidden, spec->inter) <= kInputBlock) return "hidden and inter must be over 128";
  if (spec->weight_on_input) return "it cannot weigh the inputs";
  if (reshapes(weights.gate_up_input) || reshapes(weights.down_input))
    return "it cannot transform the inputs";
  for (const Projection* projection : {&weights.gate, &weights.up, &weights.down}) {
    if (projection->bias.given()) return "it adds no biases";
    const ScaleGrid& grid = projection->grid;
    const bool one_block = grid.row_offset % grid.rows + projection->weight.shape[1] <= grid.rows;
    if (!one_block && (grid.rows % 64 != 0 || grid.row_offset % 64 != 0))
      return "each 64 weight rows must share their scales";
  }
  return std::nullopt;
}

class Sm90Executor final : public GpuExecutor {
 public:
  Sm90Executor(const LayerSpec& spec, Device device, std::int64_t chunk_tokens)
      : GpuExecutor(spec, device, chunk_tokens),
        multiprocessors_(device_info(device.index).multiprocessors),
        kernel_counters_(counters_needed(spec->experts, chunk_tokens * spec->top_k)),
        counters_(device.index, kernel_counters_ + kSortCounters) {}

  [[nodiscard]] Refusal refusal(int tactic, const ExpertWeights& weights, const Batch& batch) const override {
    if (const Refusal reason = tensor_core_refusal(spec(), weights, batch)) return reason;
    const std::int64_t longest_input =
        std::max(batch.tokens() * batch.x.strides[0],
                 batch.tokens() * spec()->top_k * std::max(spec()->hidden, spec()->inter));
    if (longest_input >= kMostInputElements) return "each GEMM's input must span less than 64 GiB";
    const Family family = family_for(tactic, weights);
    const Shape shape = shape_of(family, tactic);
    if (!shape.exists()) return "it has no kernel for these formats";
    if (family == Family::fp8_fused) return fused_refusal(spec(), weights);
    if (expands(family) && has_input_blocks(spec()) && shape.tokens > kMostTokensInBlocks)
      return "it has no kernel for these formats";
    if (shape.half_rows() < 64 && has_transposed(weights))
      return "its tiles are narrower than a line of transposed weights";
    return std::nullopt;
  }

  [[nodiscard]] int preferred_tactic(const ExpertWeights& weights, const Batch& batch) const override {
    const Family family = family_of(spec(), weights);
    const double rows = rows_per_expert(batch);
    if (family == Family::dense ? rows <= 8 && !has_transposed(weights) : batch.tokens() <= 2)
      return kStreamNarrow;
    if (rows <= 20) return kStream;
    if (expands(family)) return rows <= 52 || has_input_blocks(spec()) ? kMedium : kWide;
    if (family == Family::dense) return rows <= 170 ? kMedium : kWidePair;
    if (fused_refusal(spec(), weights)) return rows <= 80 ? kMedium : kWide;
    return rows >= 384 && spec()->inter >= kWideExpert ? kFusedPair : kFused;
  }

  [[nodiscard]] DType product_type(int /*tactic*/, const ExpertWeights& weights) const override {
    return family_of(spec(), weights) == Family::fp8 ? DType::fp8_e4m3 : spec().io_type();
  }

 private:
  [[nodiscard]] bool has_taps() const override { return true; }
  [[nodiscard]] bool takes_extensions() const override { return !is_quantized(spec()->format); }
  [[nodiscard]] bool takes_derivative(int tactic, WeightLayout layout) const override {
    return takes_extensions() && tactic == kWidePair && layout == WeightLayout::columns;
  }
  [[nodiscard]] bool takes_stripes(int tactic, const ExpertWeights& weights,
                                   const Batch& batch) const override {
    if (!shape_of(family_for(tactic, weights), tactic).takes_all_registers()) return true;
    // It must leave whole multiprocessors to the combine, which pays only while memory limits it.
    return tactic == kMedium && !is_quantized(spec()->format) &&
           rows_per_expert(batch) <= std::min(64.0, 0.3 * spec()->inter);
  }
  [[nodiscard]] BlockPass block_pass(int tactic, const LayerGemms& work) const override {
    return tactic >= kFused ? fused_first_pass(work) : BlockPass{};
  }
  [[nodiscard]] unsigned* sort_counters() const override { return counters_.data() + kernel_counters_; }
  [[nodiscard]] Tiling tiling(int tactic, const ExpertWeights& weights) const override {
    const Family family = family_for(tactic, weights);
    const Shape shape = shape_of(family, tactic);
    return {shape.tokens * shape.cluster(), shape.own_sort_slots(), token_step(family) * shape.cluster()};
  }

  [[nodiscard]] Family family_for(int tactic, const ExpertWeights& weights) const {
    return as_run_by(tactic, family_of(spec(), weights));
  }

  void multiply(int tactic, const ExpertWeights& weights, const LayerGemms& work,
                void* stream) const override {
    launch_layer(work, {.family = family_for(tactic, weights),
                        .tactic = tactic,
                        .multiprocessors = multiprocessors_,
                        .counters = counters_.data(),
                        .stream = stream});
  }

  int multiprocessors_;
  std::size_t kernel_counters_;
  Counters counters_;
};

class Sm90Backend final : public Backend {
 public:
  [[nodiscard]] std::string_view name() const override { return "sm90"; }
  [[nodiscard]] std::vector<std::string> tactics() const override {
    return {kTacticNames.begin(), kTacticNames.end()};
  }
  [[nodiscard]] std::optional<std::string> refusal(int tactic, const LayerSpec& spec,
                                                   Device device) const override {
    const DeviceInfo& info = device_info(device.index);
    if (info.capability != 90) return fmt::format("it needs a Hopper GPU, not {}", info.name);
    const DeviceGuard guard(device.index);
    if (!runs_sm90_code()) return "the driver is set to load PTX only, and these kernels have none";
    if (spec->transforms_inputs && !is_quantized(spec->format))
      return "it transforms inputs for quantised weights only";
    if (std::optional<std::string> reason = tensor_core_refusal(spec)) return reason;
    if (!shape_of(as_run_by(tactic, best_family(spec)), tactic).exists())
      return "it has no kernel for these formats";
    return std::nullopt;
  }
  // Every tactic sums a row's inputs in order, whatever its tile.
  [[nodiscard]] std::string_view invariant_arithmetic(int /*tactic*/) const override { return "wgmma"; }
  [[nodiscard]] std::unique_ptr<Executor> prepare(const LayerSpec& spec, Device device,
                                                  std::int64_t chunk_tokens) const override {
    return std::make_unique<Sm90Executor>(spec, device, chunk_tokens);
  }
};

}  // namespace
}  // namespace sm90

const Backend& sm90_backend() {
  static const sm90::Sm90Backend instance;
  return instance;
}

}  // namespace moekit::cuda
