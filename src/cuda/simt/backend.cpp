#include "cuda/backends.h"
#include "cuda/executor.h"
#include "cuda/simt/gemm.h"

namespace moekit::cuda {
namespace {

class SimtExecutor final : public GpuExecutor {
 public:
  using GpuExecutor::GpuExecutor;

  [[nodiscard]] Refusal refusal(int /*tactic*/, const ExpertWeights& /*weights*/,
                                const Batch& /*batch*/) const override {
    return std::nullopt;
  }
  [[nodiscard]] int preferred_tactic(const ExpertWeights& /*weights*/,
                                     const Batch& /*batch*/) const override {
    return 0;
  }

 private:
  [[nodiscard]] bool has_taps() const override { return true; }
  [[nodiscard]] Tiling tiling(int /*tactic*/, const ExpertWeights& /*weights*/) const override {
    return {.tile_rows = simt::kTileRows};
  }
  void multiply(int /*tactic*/, const ExpertWeights& /*weights*/, const LayerGemms& work,
                void* stream) const override {
    launch_in_turn(work, stream, [&](const BlockGemm& gemm) { simt::multiply(gemm, stream); });
  }
};

class SimtBackend final : public Backend {
 public:
  [[nodiscard]] std::string_view name() const override { return "simt"; }
  [[nodiscard]] std::vector<std::string> tactics() const override { return {"general"}; }
  [[nodiscard]] std::optional<std::string> refusal(int /*tactic*/, const LayerSpec& /*spec*/,
                                                   Device /*device*/) const override {
    return std::nullopt;
  }
  // One thread sums each output's inputs in order.
  [[nodiscard]] std::string_view invariant_arithmetic(int /*tactic*/) const override { return "fma"; }
  [[nodiscard]] std::unique_ptr<Executor> prepare(const LayerSpec& spec, Device device,
                                                  std::int64_t chunk_tokens) const override {
    return std::make_unique<SimtExecutor>(spec, device, chunk_tokens);
  }
};

}  // namespace

const Backend& simt_backend() {
  static const SimtBackend instance;
  return instance;
}

}  // namespace moekit::cuda
