#include <fmt/format.h>

#include "cli/commands.h"
#include "moekit/model.h"

namespace moekit::cli {
namespace {

void print_presets() {
  constexpr std::string_view kRow = "{:<18} {:>7} {:>5} {:>6} {:>6} {:>6} {:>6}  {:<14}  {}\n";
  fmt::print(kRow, "preset", "experts", "top-k", "hidden", "latent", "inter", "shared", "activation",
             "model");
  for (const std::string_view name : preset_names()) {
    const Model model = load_model(name);
    const BlockSpec& block = model.first_moe_layer().block;
    const LayerFields& experts = block.experts;
    const std::string activation = experts.activation.name();
    fmt::print(kRow, name, experts.experts, experts.top_k, block.hidden,
               block.latent ? std::to_string(experts.hidden) : "-", experts.inter,
               block.shared ? std::to_string(block.shared->inter) : "-",
               activation.substr(0, activation.find(':')), model.description);
  }
}

void print_families() {
  constexpr std::string_view kRow = "{:<18} {}\n";
  fmt::print(kRow, "family", "model_type in config.json");
  for (const ModelFamily& family : model_families()) {
    fmt::print(kRow, family.name, fmt::join(family.model_types, ", "));
  }
}

}  // namespace

void add_models(Program& program) {
  program.add("models", "List the presets, and the families whose configs and checkpoints can be read", [] {
    print_presets();
    fmt::print("\n");
    print_families();
    return ExitCode::done;
  });
}

}  // namespace moekit::cli
