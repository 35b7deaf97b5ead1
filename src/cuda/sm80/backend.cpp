#include "cuda/backends.h"
#include "cuda/executor.h"
#include "cuda/sm80/gemm.h"

namespace moekit::cuda {
namespace {

class Sm80Executor final : public GpuExecutor {
 public:
  using GpuExecutor::GpuExecutor;

  [[nodiscard]] Refusal refusal(int /*tactic*/, const ExpertWeights& weights,
                                const Batch& batch) const override {
    return tensor_core_refusal(spec(), weights, batch);
  }
  [[nodiscard]] int preferred_tactic(const ExpertWeights& /*weights*/, const Batch& batch) const override {
    return sm80::tactic_for(rows_per_expert(batch));
  }
  [[nodiscard]] DType product_type(int /*tactic*/, const ExpertWeights& /*weights*/) const override {
    return spec().io_type();
  }

 private:
  [[nodiscard]] bool has_taps() const override { return true; }
  [[nodiscard]] Tiling tiling(int tactic, const ExpertWeights& /*weights*/) const override {
    return {.tile_rows = sm80::kShapes.at(tactic).tokens};
  }
  void multiply(int tactic, const ExpertWeights& /*weights*/, const LayerGemms& work,
                void* stream) const override {
    const auto multiply_one = is_quantized(spec()->format) ? sm80::multiply_quantized : sm80::multiply_dense;
    launch_in_turn(work, stream, [&](const BlockGemm& gemm) { multiply_one(tactic, gemm, stream); });
  }
};

class Sm80Backend final : public Backend {
 public:
  [[nodiscard]] std::string_view name() const override { return "sm80"; }
  [[nodiscard]] std::vector<std::string> tactics() const override {
    std::vector<std::string> names;
    names.reserve(sm80::kShapes.size());
    for (const sm80::Shape& shape : sm80::kShapes) names.emplace_back(shape.name);
    return names;
  }
  [[nodiscard]] std::optional<std::string> refusal(int /*tactic*/, const LayerSpec& spec,
                                                   Device /*device*/) const override {
    return tensor_core_refusal(spec);
  }
  // Every tactic sums a row's inputs in order, whatever its tile.
  [[nodiscard]] std::string_view invariant_arithmetic(int /*tactic*/) const override { return "mma.sync"; }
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
