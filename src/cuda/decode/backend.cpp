#include <cmath>

#include "cuda/backends.h"
#include "cuda/decode/split/launcher.h"
#include "cuda/decode/strand/launcher.h"
#include "cuda/executor.h"
#include "cuda/sm90/fp8_cores.h"

namespace moekit::cuda {
namespace decode {
namespace {

enum Tactic : int { kSplit, kStrand, kStrandSplit };

bool can_split_strands(const LayerSpec& spec) {
  return is_four_bit(spec->format) || strand::has_groups(spec);
}

bool is_streamed(WeightLayout layout) {
  return layout == WeightLayout::rows || layout == WeightLayout::records;
}

// sm90 rounds MXFP8 products in another way without them.
bool has_scale_rows(const ExpertWeights& weights) {
  return std::ranges::all_of(std::array{&weights.gate, &weights.up, &weights.down},
                             [](const Projection* projection) {
                               return !projection->scales.given() || projection->scales.strides[2] == 1;
                             });
}

struct ExpertLoad {
  double touched = 0;
  double tiles = 0;
};

// The means for an expert that each token takes with this chance.
ExpertLoad expected_load(std::int64_t tokens, double chance, int tile_rows) {
  // The chance of no token must not underflow.
  chance = std::min(chance, 0.9);
  double share = std::pow(1 - chance, tokens);
  ExpertLoad load{.touched = 1 - share};
  for (int rows = 1; rows <= tokens; ++rows) {
    share *= static_cast<double>(tokens - rows + 1) / rows * chance / (1 - chance);
    load.tiles += share * ceil_div(rows, tile_rows);
  }
  return load;
}

class DecodeExecutor final : public GpuExecutor {
 public:
  DecodeExecutor(const LayerSpec& spec, Device device, std::int64_t chunk_tokens)
      : GpuExecutor(spec, device, chunk_tokens), split_(spec, device) {
    if (!strand::format_refusal(spec)) strand_.emplace(spec, device);
  }

  [[nodiscard]] Refusal refusal(int tactic, const ExpertWeights& weights, const Batch& batch) const override {
    if (const Refusal reason =
            tactic != kSplit ? strand_refusal(weights, batch) : split_.refusal(batch.tokens()))
      return reason;
    if (const Refusal reason = tensor_core_refusal(spec(), weights, batch)) return reason;
    if (!is_streamed(layout_of(weights.gate, weights.up)) || !is_streamed(layout_of({}, weights.down)))
      return "it does not read transposed weights";
    if (reshapes(weights.gate_up_input) || reshapes(weights.down_input))
      return "it does not reorder or pre-scale inputs";
    if (tactic == kStrand && spec()->format == Format::mxfp8 && !has_scale_rows(weights))
      return "MXFP8 scales must be contiguous along a row";
    return std::nullopt;
  }

  [[nodiscard]] int preferred_tactic(const ExpertWeights& weights, const Batch& batch) const override {
    const std::int64_t tokens = batch.tokens();
    const double by_split = split_.refusal(tokens) ? 0 : saved_us(kSplit, tokens);
    const double by_strand = strand_refusal(weights, batch) ? 0 : saved_us(kStrand, tokens);
    if (std::max(by_split, by_strand) <= 0) return -1;
    // With the slots that `split` is for, sm90's prefetch takes back this much of the head start.
    const double prefetch_us = is_four_bit(spec()->format) ? 4 : 0;
    if (by_split > by_strand) return by_split > prefetch_us ? kSplit : -1;
    return can_split_strands(spec()) ? kStrandSplit : kStrand;
  }

  [[nodiscard]] DType product_type(int tactic, const ExpertWeights& /*weights*/) const override {
    if (tactic != kSplit && sm90::has_fp8_operands(spec())) return DType::fp8_e4m3;
    return split::multiplies_codes(spec()->format, spec()->input_format) ? DType::fp16 : spec().io_type();
  }

  [[nodiscard]] Tiling tiling(int /*tactic*/, const ExpertWeights& /*weights*/) const override {
    return {kTileRowStep, split::kMostSlots};
  }

  [[nodiscard]] bool combines(int tactic) const override { return tactic != kSplit; }

  void multiply(int tactic, const ExpertWeights& /*weights*/, const LayerGemms& work,
                void* stream) const override {
    if (tactic != kSplit) return strand_->run(work, tactic == kStrandSplit, stream);
    split_.run(work, stream);
  }

 private:
  [[nodiscard]] Refusal strand_refusal(const ExpertWeights& weights, const Batch& batch) const {
    return strand_ ? strand_->refusal(weights, batch.tokens()) : strand::format_refusal(spec());
  }

  // These kernels start and end sooner than sm90's. But they stream a little slower, and read an expert's
  // weights again for each of its tiles. The figures are an H100's.
  [[nodiscard]] double saved_us(Tactic tactic, std::int64_t tokens) const {
    constexpr double kBytesPerUs = 3.1e6;
    const Format format = spec()->format;
    const int bits = weight_bits(format);
    const int depth = std::max(spec()->hidden, spec()->inter);
    const int matrices = spec()->activation.gated() ? 3 : 2;
    const double all_experts_us =
        1.0 * matrices * spec()->hidden * spec()->inter * spec()->experts * bits / 8 / kBytesPerUs;
    const ExpertLoad load = expected_load(tokens, static_cast<double>(spec()->top_k) / routed_ids(spec()),
                                          tactic != kSplit ? 1 : split_.tile_rows(tokens));
    double slowdown = bits == 4 ? 1.09 : bits == 8 ? 1.05 : 1.03;
    double head_start_us = 2;
    if (split::multiplies_codes(format, spec()->input_format) && format != Format::mxfp8) {
      head_start_us += 2;
    } else if (is_quantized(format)) {
      // There, one multiprocessor expands the whole length of a weight row.
      head_start_us += 0.0018 * depth;
    }
    if (tactic != kSplit) {
      slowdown -= 0.02;
      head_start_us += 2.5;
    }
    return head_start_us - (load.tiles * slowdown - load.touched) * all_experts_us;
  }

  split::Launcher split_;
  std::optional<strand::Launcher> strand_;
};

class DecodeBackend final : public Backend {
 public:
  [[nodiscard]] std::string_view name() const override { return "decode"; }
  [[nodiscard]] std::vector<std::string> tactics() const override {
    return {"split", "strand", "strand_split"};
  }
  // It needs of the GPU and of the spec just what the sm90 kernel needs.
  [[nodiscard]] std::optional<std::string> refusal(int tactic, const LayerSpec& spec,
                                                   Device device) const override {
    std::optional<std::string> reason = sm90_backend().refusal(0, spec, device);
    if (!reason && tactic != kSplit) reason = strand::format_refusal(spec);
    if (!reason && tactic == kStrandSplit && !can_split_strands(spec)) reason = "it is for expanded weights";
    if (!reason && tactic == kStrand && spec->format == Format::mxfp8 && spec.io_type() != DType::bf16)
      reason = "it has no kernel for these formats";
    return reason;
  }
  [[nodiscard]] std::string_view invariant_arithmetic(int tactic) const override {
    return tactic == kStrand ? sm90_backend().invariant_arithmetic(0) : "";
  }
  [[nodiscard]] std::unique_ptr<Executor> prepare(const LayerSpec& spec, Device device,
                                                  std::int64_t chunk_tokens) const override {
    return std::make_unique<DecodeExecutor>(spec, device, chunk_tokens);
  }
};

}  // namespace
}  // namespace decode

const Backend& decode_backend() {
  static const decode::DecodeBackend instance;
  return instance;
}

}  // namespace moekit::cuda
