#include "cuda/training/backend.h"

#include <fmt/core.h>

#include <map>
#include <tuple>

#include "cuda/api.h"
#include "cuda/backends.h"
#include "cuda/runtime.h"
#include "cuda/training/backward.h"
#include "cuda/training/forward.h"

namespace moekit::cuda {
namespace training {
namespace {

// As "sm90.wide + sm90.outer", or "sm90.wide (mxfp4 as bf16) + sm80.outer".
std::string name_for(const LayerSpec& spec, const BackwardKernels& kernels) {
  std::string name = kernels.gemm->name;
  if (kernels.expanded) {
    name += is_quantized(spec->format)
                ? fmt::format(" ({} as {})", name_of(spec->format), name_of(spec.io_type()))
                : " (weights copied)";
  }
  if (kernels.outer)
    name += fmt::format(" + {}.outer", kFamilyNames.at(static_cast<std::size_t>(*kernels.outer)));
  return name;
}

std::unique_ptr<Executor> prepare_saver(const LayerSpec& spec, Device device,
                                        const TrainingOptions& options) {
  if (sm90_backend().refusal(0, spec, device)) return nullptr;
  return sm90_backend().prepare(spec, device, std::max<std::int64_t>(options.max_tokens, 1));
}

class GpuTraining final : public TrainingExecutor {
 public:
  GpuTraining(const LayerSpec& spec, Device device, const TrainingOptions& options)
      : setup_{spec,
               options.max_rank,
               options.batch_invariant,
               GemmKernels(spec, device, options.max_tokens, options.tactic),
               device_info(device.index).multiprocessors,
               Counters(device.index, 1),
               prepare_saver(spec, device, options)},
        device_index_(device.index) {
    constexpr std::array<std::optional<Family>, 4> kOuters = {std::nullopt, Family::simt, Family::sm80,
                                                              Family::sm90};
    for (const GemmKernel& gemm : setup_.gemms.all()) {
      for (const bool expanded : {false, true}) {
        for (const auto& outer : kOuters)
          names_[{&gemm, expanded, outer}] = name_for(spec, {&gemm, expanded, outer});
      }
    }
  }

  [[nodiscard]] std::size_t forward_workspace_bytes(const Executor& executor,
                                                    std::int64_t tokens) const override {
    return training::forward_workspace_bytes(setup_, executor, tokens);
  }
  [[nodiscard]] std::size_t backward_workspace_bytes(std::int64_t tokens) const override {
    return training::backward_workspace_bytes(setup_, tokens);
  }

  [[nodiscard]] Refusal refusal(const ForwardCall& call) const override {
    return forward_refusal(setup_, call);
  }
  [[nodiscard]] Refusal refusal(const BackwardCall& /*call*/) const override {
    if (!setup_.spec->transforms_inputs) return std::nullopt;
    return "there are no gradients through an input order or a pre-scale";
  }

  void forward(const ForwardCall& call, const Execution& execution) const override {
    const DeviceGuard guard(device_index_);
    run_forward(setup_, call, execution);
  }

  std::string_view backward(const BackwardCall& call, const Execution& execution) const override {
    const DeviceGuard guard(device_index_);
    const BackwardKernels kernels = run_backward(setup_, call, execution);
    return names_.at({kernels.gemm, kernels.expanded, kernels.outer});
  }

 private:
  Setup setup_;
  int device_index_;
  // Made ahead, since a call allocates nothing.
  std::map<std::tuple<const GemmKernel*, bool, std::optional<Family>>, std::string> names_;
};

class GpuTrainingBackend final : public TrainingBackend {
 public:
  [[nodiscard]] std::optional<std::string> refusal(const LayerSpec& /*spec*/, Device /*device*/,
                                                   const TrainingOptions& /*options*/) const override {
    return std::nullopt;
  }
  [[nodiscard]] std::unique_ptr<TrainingExecutor> prepare(const LayerSpec& spec, Device device,
                                                          const TrainingOptions& options) const override {
    return std::make_unique<GpuTraining>(spec, device, options);
  }
};

}  // namespace
}  // namespace training

const TrainingBackend& training_backend() {
  static const training::GpuTrainingBackend instance;
  return instance;
}

}  // namespace moekit::cuda
