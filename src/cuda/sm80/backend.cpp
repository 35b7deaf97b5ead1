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
    return tensor_core_refusal(weights, batch);
  }
  [[nodiscard]] int preferred_tactic(const ExpertWeights& /*weights*/, const Batch& batch) const override {
    return sm80::tactic_for(rows_per_expert(batch));
  }

 private:
  [[nodiscard]] int tile_rows(int tactic) const override { return sm80::kShapes.at(tactic).tokens; }
  void multiply(int tactic, const LayerGemms& gemms, void* stream) const override {
    for (const Gemm* gemm : {&gemms.first, &gemms.second}) {
      sm80::multiply(tactic, {.gemm = *gemm, .slots = gemms.slots, .tiles = gemms.tiles}, stream);
    }
  }
};

class Sm80Backend final : public Backend {
 public:
  [[nodiscard]] std::string_view name() const override { return "sm80"; }
  [[nodiscard]] std::vector<std::string> tactics() const override { return names_of(sm80::kShapes); }
  [[nodiscard]] std::optional<std::string> refusal(int /*tactic*/, const LayerSpec& spec,
                                                   Device /*device*/) const override {
    return tensor_core_refusal(spec);
  }
  [[nodiscard]] std::unique_ptr<Executor> prepare(const LayerSpec& spec, Device device,
                                                  std::int64_t /*chunk_tokens*/) const override {
    return std::make_unique<Sm80Executor>(spec, device);
  }
};

}  // namespace

const Backend& sm80_backend() {
  static const Sm80Backend instance;
  return instance;
}

}  // namespace moekit::cuda
