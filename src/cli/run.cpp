#include <fmt/core.h>

#include <algorithm>

#include "cli/commands.h"
#include "layer/atomic_file.h"
#include "layer/block_spec.h"
#include "layer/check.h"
#include "layer/fail.h"
#include "models/layer_input.h"
#include "models/safetensors.h"
#include "moekit/checkpoint.h"
#include "plan/table_lookup.h"

namespace moekit::cli {
namespace {

struct RunArguments {
  std::string folder;
  std::int64_t layer = 0;
  std::string input;
  std::string output;
  std::optional<std::string> device;
  std::optional<std::string> format;
  std::optional<std::string> input_format;
  std::string tactic;
  bool batch_invariant = false;
};

Device usable_device(const std::optional<std::string>& name) {
  const Device device = name ? Device::parse(*name) : Device::best();
  if (const auto reason = why_unavailable(device))
    fail<Unsupported>("cannot use {}: {}", device.name(), *reason);
  return device;
}

void save(const Buffer& values, const TensorLayout& layout, AtomicFile& file) {
  std::string bytes(values.size(), '\0');
  values.download(bytes.data(), bytes.size());
  file.write(models::safetensors_header(models::kHiddenStates, layout));
  file.write(bytes);
  file.commit();
}

void print_kernel(std::string_view part, std::string_view kernel, const LayerFields& layer, Device device) {
  fmt::print("{:<8} kernel {}, format {}, input format {}, activation {}, on {}\n", part, kernel,
             name_of(layer.format), name_of(layer.input_format), layer.activation.name(), device.name());
}

ExitCode run(const RunArguments& arguments) {
  const Device device = usable_device(arguments.device);
  check_range("--layer", arguments.layer, 0, kMaxLayers - 1);
  LoadOptions options{.device = device};
  if (arguments.format) options.format = parse_format(*arguments.format);
  if (arguments.input_format) options.input_format = parse_input_format(*arguments.input_format);
  const Checkpoint checkpoint(arguments.folder);
  AtomicFile output(arguments.output);

  const LoadedBlock block = checkpoint.load_block(static_cast<int>(arguments.layer), options);
  models::LayerInput input = models::read_layer_input(arguments.input, block, device);
  BlockBatch& batch = input.batch;
  const std::int64_t tokens = batch.x.shape[0];

  const BlockPlan plan(block.spec, device,
                       {.max_tokens = std::max<std::int64_t>(tokens, 1),
                        .tactic = arguments.tactic,
                        .tables = tables_of_model(arguments.folder),
                        .batch_invariant = arguments.batch_invariant});
  const Buffer workspace(device, plan.workspace_bytes());
  const Buffer y(device, batch.x.elements() * size_of(batch.x.dtype));
  batch.y = {y.data(), batch.x};
  const BlockKernels kernels = plan.run(block.weights, batch, {.workspace = workspace.data()});
  save(y, batch.y, output);

  const LayerFields& experts = block.spec.experts;
  fmt::print("layer    {} of {} ({}): {} experts, top-{}, hidden {}, inter {}\n", arguments.layer,
             arguments.folder, checkpoint.model().family, experts.experts, experts.top_k, experts.hidden,
             experts.inter);
  for (const std::string& conversion : input.conversions) fmt::print("input    {}\n", conversion);
  for (const std::string& note : block.notes) fmt::print("note     {}\n", note);
  print_kernel("experts", kernels.experts, experts, device);
  if (block.spec.shared) print_kernel("shared", kernels.shared, *shared_layer(block.spec), device);
  fmt::print("output   {} {} {} in {}\n", models::kHiddenStates, batch.y.shape_text(), name_of(batch.y.dtype),
             arguments.output);
  return ExitCode::done;
}

}  // namespace

void add_run(Program& program) {
  const auto arguments = std::make_shared<RunArguments>();
  const Command command = program.add("run", "Run one MoE layer of a Hugging Face checkpoint",
                                      [arguments] { return run(*arguments); });
  command.option({"DIR", "The checkpoint: a folder with config.json and safetensors files", true},
                 arguments->folder);
  command.option({"--layer", "The layer's number, from 0", true}, arguments->layer);
  command.option({"--input",
                  "A safetensors file with hidden_states [tokens, hidden], which are converted to the "
                  "layer's type, and input_ids or router_input if the family needs them",
                  true},
                 arguments->input);
  command.option({"--output", "The safetensors file to write: hidden_states, in the layer's type", true},
                 arguments->output);
  command.option({"--device", "cpu, cuda or cuda:N; by default the first GPU, or else the CPU"},
                 arguments->device);
  command.option(
      {"--format", "Quantises a plain checkpoint's experts to this format, or converts any to a plain one"},
      arguments->format);
  command.option(
      {"--input-format", "What each GEMM's input is quantised to; by default what the checkpoint asks for"},
      arguments->input_format);
  command.option({"--tactic", "A tactic or back end to keep to; by default the plan chooses"},
                 arguments->tactic);
  command.flag({"--batch-invariant", "Give each token the bits that it would have in any other batch"},
               arguments->batch_invariant);
}

}  // namespace moekit::cli
