#include "fuzz/input.h"
#include "fuzz/targets.h"
#include "moekit/flops.h"
#include "moekit/model.h"

namespace moekit::fuzz {
namespace {

void check(const Model& model) {
  require(!model.moe_layers().empty() && std::ssize(model.layers) <= kMaxLayers, "a model has MoE layers");
  for (const int index : model.moe_layers()) model.layer(index).block.validate();
}

void check(const ModelCost& cost) {
  Count params = 0;
  Count flops = 0;
  for (const BlockCost& block : cost.blocks) {
    params += block.total_params;
    flops += block.train_flops;
  }
  require(params == cost.total_params && flops == cost.train_flops, "the blocks add up to the totals");
  require(cost.active_params <= cost.total_params, "the active parameters are among the parameters");
  require(cost.forward_flops <= cost.train_flops && cost.sequence_flops <= cost.train_flops,
          "a step costs no less than its parts");
  // A negative product would wrap to near 2^128.
  require(cost.total_params >> 100 == 0, "no count wraps");
}

}  // namespace

bool config(std::string_view input) {
  const std::vector<std::string_view> sections = sections_of(input);
  const std::string folder = fresh_folder();
  const std::string path = write_file(folder, "config.json", sections[0]);
  // The checkpoints' seeds have their tensors there.
  if (sections.size() > 1 && sections[1].find("quantization") != std::string_view::npos) {
    write_file(folder, "hf_quant_config.json", sections[1]);
  }

  const auto model = unless_refused([&] { return load_model(path); });
  if (model) check(*model);

  // The input's length picks the step. A model without experts would refuse most of them.
  const std::size_t options = model ? input.size() : 0;
  TrainingStep step{.lengths = {1, 5000}, .mtp = (options & 1) != 0};
  if ((options & 2) != 0) step.lora = LoraRun{.rank = 64, .moe_rank_scaling = (options & 4) != 0};
  const auto cost = unless_refused([&] { return count_flops(path, step); });
  if (cost) check(*cost);
  return model || cost;
}

}  // namespace moekit::fuzz
