#include <fmt/format.h>
#include <json/writer.h>

#include "models/flops/count.h"

// JsonCpp's integers end at 2^64, so it only quotes the text here.
namespace moekit::models {
namespace {

using Texts = std::vector<std::string>;

std::string quoted(const std::string& text) { return Json::valueToQuotedString(text.c_str()); }

std::string list_of(Texts texts) {
  for (std::string& text : texts) text = quoted(text);
  return fmt::format("[{}]", fmt::join(texts, ", "));
}

std::string one_a_line(const Texts& values) {
  return fmt::format("[\n    {}\n  ]", fmt::join(values, ",\n    "));
}

template <typename Value>
void put(Texts& members, std::string_view key, const Value& value) {
  members.push_back(fmt::format(R"("{}": {})", key, value));
}

void put_cost(Texts& members, const Cost& cost) {
  put(members, "total_params", cost.total_params);
  put(members, "active_params", cost.active_params);
  put(members, "trainable_params", cost.trainable_params);
  put(members, "forward_flops", cost.forward_flops);
  put(members, "train_flops", cost.train_flops);
  put(members, "sequence_flops", cost.sequence_flops);
}

std::string block_json(const BlockCost& block) {
  Texts members;
  put(members, "kind", quoted(block.kind));
  put(members, "count", block.count);
  put_cost(members, block);
  return fmt::format("{{{}}}", fmt::join(members, ", "));
}

}  // namespace

std::string flops_json(const ModelCost& cost, const std::optional<StepTime>& time) {
  Texts members;
  put(members, "model_type", quoted(cost.model_type));
  put(members, "tokens", cost.tokens);
  put_cost(members, cost);
  put(members, "embedding_params", cost.embedding_params);
  put(members, "mtp_params", cost.mtp_params);
  put(members, "mtp_flops", cost.mtp_flops);
  if (time) {
    const Utilization rates = utilization(cost, *time);
    put(members, "step_time", time->seconds);
    put(members, "devices", time->devices);
    put(members, "peak_tflops", time->peak_tflops);
    put(members, "tokens_per_s", rates.tokens_per_s);
    put(members, "tflops_per_device", rates.tflops_per_device);
    put(members, "mfu", rates.mfu);
  }
  put(members, "notes", list_of(cost.notes));
  Texts blocks;
  for (const BlockCost& block : cost.blocks) blocks.push_back(block_json(block));
  put(members, "blocks", one_a_line(blocks));
  Texts layers;
  for (const Texts& kinds : cost.layers) layers.push_back(list_of(kinds));
  put(members, "layers", one_a_line(layers));
  return fmt::format("{{\n  {}\n}}\n", fmt::join(members, ",\n  "));
}

}  // namespace moekit::models
