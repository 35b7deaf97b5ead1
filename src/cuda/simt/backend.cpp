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
  [[nodiscard]] int tile_rows(int /*tactic*/) const override { return simt::kTileRows; }
  void multiply(int /*tactic*/, const LayerGemms& gemms, void* stream) const override {
    for (const Gemm* gemm : {&gemms.first, &gemms.second}) {
      simt::multiply({.gemm = *gemm, .slots = gemms.slots, .tiles = gemms.tiles}, stream);
    }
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
  [[nodiscard]] std::unique_ptr<Executor> prepare(const LayerSpec& spec, Device device,
                                                  std::int64_t /*chunk_tokens*/) const override {
    return std::make_unique<SimtExecutor>(spec, device);
  }
};

}  // namespace

const Backend& simt_backend() {
  static const SimtBackend instance;
  return instance;
}

}  // namespace moekit::cuda
