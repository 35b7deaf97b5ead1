#include "cpu/training.h"

#include "cpu/backward.h"
#include "cpu/target.h"
#include "cpu/training_forward.h"

namespace moekit::cpu {
namespace {

class CpuTraining final : public TrainingExecutor {
 public:
  CpuTraining(const LayerSpec& spec, int max_rank) : spec_(spec), max_rank_(max_rank) {}

  [[nodiscard]] std::size_t forward_workspace_bytes(const Executor& executor,
                                                    std::int64_t tokens) const override {
    return training_forward_workspace_bytes(spec_, tokens, max_rank_) + executor.workspace_bytes(tokens);
  }

  [[nodiscard]] std::size_t backward_workspace_bytes(std::int64_t tokens) const override {
    return cpu::backward_workspace_bytes(spec_, tokens, max_rank_);
  }

  using TrainingExecutor::refusal;
  [[nodiscard]] Refusal refusal(const BackwardCall& /*call*/) const override {
    if (!spec_->transforms_inputs) return std::nullopt;
    return "there are no gradients through an input order or a pre-scale";
  }

  void forward(const ForwardCall& call, const Execution& execution) const override {
    run_training_forward(spec_, call, max_rank_, execution);
  }

  std::string_view backward(const BackwardCall& call, const Execution& execution) const override {
    run_backward(spec_, call, max_rank_, execution);
    return name_;
  }

 private:
  LayerSpec spec_;
  int max_rank_;
  std::string name_ = "cpu." + std::string(name_of(best_target()));
};

class CpuTrainingBackend final : public TrainingBackend {
 public:
  [[nodiscard]] std::optional<std::string> refusal(const LayerSpec& /*spec*/, Device /*device*/,
                                                   const TrainingOptions& /*options*/) const override {
    return std::nullopt;
  }

  [[nodiscard]] std::unique_ptr<TrainingExecutor> prepare(const LayerSpec& spec, Device /*device*/,
                                                          const TrainingOptions& options) const override {
    return std::make_unique<CpuTraining>(spec, options.max_rank);
  }
};

}  // namespace

const TrainingBackend& training_backend() {
  static const CpuTrainingBackend instance;
  return instance;
}

}  // namespace moekit::cpu
