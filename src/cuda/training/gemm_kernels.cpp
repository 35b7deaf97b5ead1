#include "cuda/training/gemm_kernels.h"

#include <fmt/core.h>

#include <algorithm>

#include "cuda/backends.h"

namespace moekit::cuda::training {
namespace {

Projection transposed_matrices(const LayerSpec& spec, int outputs, int inputs) {
  return {TensorView(nullptr, spec.io_type(), {spec->experts, inputs, outputs}).transposed(1, 2)};
}

}  // namespace

GemmKernels::GemmKernels(const LayerSpec& spec, Device device, std::int64_t max_tokens,
                         std::string_view tactic)
    : wanted_(tactic),
      typical_weights_{.up = transposed_matrices(spec, spec->inter, spec->hidden),
                       .down = transposed_matrices(spec, spec->hidden, spec->inter)} {
  LayerFields fields = *spec;
  fields.activation = {.kind = Activation::Kind::identity};
  fields.format = format_of(spec.io_type());
  fields.input_format = InputFormat::plain;
  fields.transforms_inputs = false;
  const LayerSpec plain(fields);

  const std::array backends = {&simt_backend(), &sm80_backend(), &sm90_backend()};
  const auto is_wanted = [&](const Backend* backend) { return tactic.starts_with(backend->name()); };
  for (auto rank = std::find_if(backends.begin(), backends.end() - 1, is_wanted) - backends.begin();
       rank >= 0; --rank) {
    const auto family = static_cast<Family>(rank);
    const Backend* backend = backends.at(rank);
    const std::vector<std::string> names = backend->tactics();
    for (int index = 0; index < std::ssize(names); ++index) {
      if (backend->refusal(index, plain, device)) continue;
      if (kernels_.empty() || kernels_.back().family != family)
        executors_.push_back(backend->prepare(plain, device, std::max<std::int64_t>(max_tokens, 1)));
      kernels_.push_back({family, &dynamic_cast<const GpuExecutor&>(*executors_.back()), index,
                          &typical_weights_, fmt::format("{}.{}", backend->name(), names[index])});
    }
  }
}

const GemmKernel& GemmKernels::choose(const TensorView& tokens) const {
  const auto accepts = [&](const GemmKernel& kernel) {
    return !kernel.executor->refusal(kernel.tactic, typical_weights_, {.x = tokens});
  };
  const auto forced = std::ranges::find(kernels_, wanted_, &GemmKernel::name);
  if (forced != kernels_.end() && accepts(*forced)) return *forced;
  // The general kernel accepts everything.
  return *std::ranges::find_if(kernels_, [&](const GemmKernel& kernel) {
    return kernel.tactic == kernel.executor->preferred_tactic(typical_weights_, {.x = tokens}) &&
           accepts(kernel);
  });
}

}  // namespace moekit::cuda::training
