#include "moekit/flops.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "arguments.h"
#include "bind.h"
#include "models/flops/count.h"

namespace moekit::python {
namespace {

using namespace nb::literals;

// `name` is the config's path, unless `text` gives its content.
std::string flops(const std::string& name, const std::optional<std::string>& text,
                  const std::vector<std::int64_t>& lengths, std::int64_t batch, bool mtp,
                  std::optional<std::int64_t> lora_rank, bool moe_rank_scaling,
                  const std::vector<std::string>& lora_targets, std::optional<double> step_time,
                  std::int64_t devices, std::string_view gpu, std::optional<double> peak_tflops) {
  return on_behalf_of("flops", [&] {
    TrainingStep step{.lengths = lengths, .batch = batch, .mtp = mtp};
    if (lora_rank) step.lora = {*lora_rank, moe_rank_scaling, lora_targets};
    std::optional<StepTime> time;
    if (step_time) time = {*step_time, devices, peak_tflops.value_or(peak_tflops_of(gpu))};
    return models::flops_json(
        text ? models::count_config(models::JsonField::parse(*text, name), step) : count_flops(name, step),
        time);
  });
}

}  // namespace

void bind_flops(nb::module_& module) {
  module.def("flops", &flops, "name"_a, "text"_a.none(), "lengths"_a, "batch"_a, "mtp"_a,
             "lora_rank"_a.none(), "moe_rank_scaling"_a, "lora_targets"_a, "step_time"_a.none(), "devices"_a,
             "gpu"_a, "peak_tflops"_a.none());
}

}  // namespace moekit::python
