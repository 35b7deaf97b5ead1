#include "cli/shape_options.h"

#include <fmt/format.h>

namespace moekit::cli {

void ShapeOptions::add_to(const Command& command) {
  const std::string usual_tokens = tokens.empty() ? "all" : fmt::format("{}", fmt::join(tokens, ","));
  command.option({"--model", "A preset (see `moekit models`), or a config.json; other options override it"},
                 shape.model);
  command.option({"--experts", "Routed experts, on all ranks"}, shape.experts);
  command.option({"--top-k", "Experts for each token"}, shape.top_k);
  command.option({"--hidden", "The width of the experts' input and output"}, shape.hidden);
  command.option({"--inter", "An expert's intermediate size, on all ranks"}, shape.inter);
  command.option({"--tp", "Take one of this many shards of the intermediate size"}, shape.tp);
  command.option({"--ep", "Take one of this many shards of the experts"}, shape.ep);
  command.option({"--format", "The weights' format (default: what the model's config declares, or bf16)"},
                 shape.format);
  command.option(
      {"--input-format", "What the GEMMs' inputs are quantised to (default: fp8_block for fp8, else plain)"},
      shape.input_format);
  command.option({"--io-type", "The type of x and y with quantised weights: bf16, fp16 or fp32"},
                 shape.io_type);
  command.option({"--group-size", "Inputs to a scale, or row (default: 128 for int4, row for int8)"},
                 shape.group_size);
  command.flag({"--zero-points", "Give each group of int4 weights a zero point"}, shape.zero_points);
  command.option({"--activation", "As relu2 or step_swiglu:limit=7 (default: the model's, or swiglu)"},
                 shape.activation);
  command.option({"--layout", "default, transposed, interleaved or transposed_interleaved"}, shape.layout);
  command.flag({"--bias", "Add biases to both GEMMs"}, shape.bias);
  command.option({"--tokens", fmt::format("Token counts, separated by commas (default: {})", usual_tokens)},
                 tokens);
  command.option({"--device", "cpu, cuda or cuda:N (default: the first GPU, or else the CPU)"}, device_name);
}

}  // namespace moekit::cli
