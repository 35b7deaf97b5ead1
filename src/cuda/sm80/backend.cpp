#include "cuda/backends.h"
#include "cuda/counters.h"
#include "cuda/executor.h"
#include "cuda/runtime.h"
#include "cuda/sm80/gemm.h"
#include "cuda/sort.h"

namespace moekit::cuda {
namespace {

// The first tactic is `narrow` with the depth split among blocks. Those of sm80::kShapes follow it.
constexpr int kSplit = 0;
constexpr sm80::Shape kSplitShape = sm80::kShapes[sm80::kNarrow];
// Of sorted rows times weight tiles times parts. There are no more tiles than that.
constexpr int kMostPassedRows = 1024;
// A count of arrivals for each, and then the sums.
constexpr std::size_t kSplitWords = std::size_t{kMostPassedRows} * (1 + kSplitShape.weight_rows);

int shape_of(int tactic) { return tactic == kSplit ? sm80::kNarrow : tactic - 1; }

class Sm80Executor final : public GpuExecutor {
 public:
  Sm80Executor(const LayerSpec& spec, Device device, std::int64_t chunk_tokens)
      : GpuExecutor(spec, device, chunk_tokens),
        multiprocessors_(device_info(device.index).multiprocessors),
        memory_(device.index, kSplitWords + kSortCounters) {}

  [[nodiscard]] Refusal refusal(int /*tactic*/, const ExpertWeights& weights,
                                const Batch& batch) const override {
    return tensor_core_refusal(spec(), weights, batch);
  }
  [[nodiscard]] int preferred_tactic(const ExpertWeights& /*weights*/, const Batch& batch) const override {
    const int shape = sm80::tactic_for(rows_per_expert(batch));
    const std::int64_t slots = batch.tokens() * spec()->top_k;
    const Gemm first{.activation = spec()->activation, .depth = spec()->hidden, .width = spec()->inter};
    const Gemm second{.depth = spec()->inter, .width = spec()->hidden};
    return shape == sm80::kNarrow && std::max(parts_for(first, slots), parts_for(second, slots)) > 1
               ? kSplit
               : shape + 1;
  }
  [[nodiscard]] DType product_type(int /*tactic*/, const ExpertWeights& /*weights*/) const override {
    return spec().io_type();
  }

 private:
  [[nodiscard]] bool has_taps() const override { return true; }
  [[nodiscard]] unsigned* sort_counters() const override { return memory_.data() + kSplitWords; }
  [[nodiscard]] Tiling tiling(int tactic, const ExpertWeights& /*weights*/) const override {
    const int rows = sm80::kShapes.at(shape_of(tactic)).tokens;
    return {rows, rows == kTileRowStep ? kSlotsSortedInBlock : 0};
  }
  void multiply(int tactic, const ExpertWeights& /*weights*/, const LayerGemms& work,
                void* stream) const override {
    const auto multiply_one = is_quantized(spec()->format) ? sm80::multiply_quantized : sm80::multiply_dense;
    launch_in_turn(work, stream, [&](BlockGemm one) {
      if (tactic == kSplit) {
        one.split = {.parts = parts_for(one.gemm, work.slots.count),
                     .arrivals = memory_.data(),
                     .sums = reinterpret_cast<float*>(memory_.data() + kMostPassedRows)};
      }
      multiply_one(shape_of(tactic), one, stream);
    });
  }

  // More blocks than this, or shorter ones, were slower on an H100.
  [[nodiscard]] int parts_for(const Gemm& gemm, std::int64_t slots) const {
    constexpr int kBlocksEach = 2;
    constexpr int kLeastSteps = 4;
    if (slots == 0 || slots > kMostPassedRows) return 1;
    const int weight_tiles = gemm.weight_tiles(kSplitShape.weight_rows);
    const int tiles = most_token_tiles(spec()->experts, slots, kSplitShape.tokens) * weight_tiles;
    const int steps = ceil_div(gemm.depth, kSplitShape.stage_depth(is_quantized(spec()->format)));
    return std::max(std::min({kBlocksEach * multiprocessors_ / tiles, steps / kLeastSteps, sm80::kMostParts,
                              kMostPassedRows / weight_tiles / static_cast<int>(slots)}),
                    1);
  }

  int multiprocessors_;
  Counters memory_;
};

class Sm80Backend final : public Backend {
 public:
  [[nodiscard]] std::string_view name() const override { return "sm80"; }
  [[nodiscard]] std::vector<std::string> tactics() const override {
    std::vector<std::string> names = {"split"};
    for (const sm80::Shape& shape : sm80::kShapes) names.emplace_back(shape.name);
    return names;
  }
  [[nodiscard]] std::optional<std::string> refusal(int /*tactic*/, const LayerSpec& spec,
                                                   Device /*device*/) const override {
    return tensor_core_refusal(spec);
  }
  // The others sum a row's inputs in order, whatever their tile.
  [[nodiscard]] std::string_view invariant_arithmetic(int tactic) const override {
    return tactic == kSplit ? "" : "mma.sync";
  }
  [[nodiscard]] std::unique_ptr<Executor> prepare(const LayerSpec& spec, Device device,
                                                  std::int64_t chunk_tokens) const override {
    return std::make_unique<Sm80Executor>(spec, device, chunk_tokens);
  }
};

}  // namespace

const Backend& sm80_backend() {
  static const Sm80Backend instance;
  return instance;
}

}  // namespace moekit::cuda
