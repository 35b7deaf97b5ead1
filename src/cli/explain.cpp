#include <fmt/core.h>

#include <algorithm>
#include <limits>

#include "bench/environment.h"
#include "bench/unallocated.h"
#include "cli/commands.h"
#include "cli/shape_options.h"
#include "layer/check.h"
#include "plan/table_lookup.h"

namespace moekit::cli {
namespace {

struct Options {
  ShapeOptions layer{};
  std::vector<std::string> tables{};
  bool batch_invariant = false;
};

ExitCode run(const Options& options) {
  const bench::Shape shape = bench::resolve(options.layer.shape);
  const Device device = options.layer.device();
  PlanOptions plan_options{.max_tokens = 0,
                           .tables = options.tables,
                           .total_experts = shape.routed_ids,
                           .batch_invariant = options.batch_invariant};
  for (const std::string& table : tables_of_model(shape.model)) plan_options.tables.push_back(table);
  for (const std::int64_t tokens : options.layer.tokens) {
    check_range("--tokens", tokens, 1, std::numeric_limits<std::int32_t>::max());
    plan_options.max_tokens = std::max(plan_options.max_tokens, tokens);
  }
  const Plan plan(shape.spec, device, plan_options);
  const ExpertWeights weights = bench::unallocated_weights(shape, device);

  fmt::print("{}\n{}\n\n", shape.describe(), bench::hardware_of(device).describe());
  constexpr std::string_view kRow = "{:>8}  {:<36}{:<12}{:>15}  {}\n";
  fmt::print(kRow, "tokens", "kernel", "origin", "workspace (MB)", "reason");
  for (const std::int64_t tokens : options.layer.tokens) {
    const TacticChoice choice = plan.explain(weights, bench::unallocated_batch(shape.spec, tokens));
    fmt::print(kRow, tokens, choice.kernel, name_of(choice.origin),
               fmt::format("{:.1f}", static_cast<double>(plan.workspace_bytes(tokens)) / 1e6), choice.reason);
  }
  std::string_view heading = "\nCannot run this layer here:\n";
  for (const TacticInfo& tactic : list_tactics(shape.spec, device)) {
    if (!tactic.refusal && (tactic.batch_invariant || !options.batch_invariant)) continue;
    fmt::print("{}  {}: {}\n", heading, tactic.name, tactic.refusal.value_or("it is not batch-invariant"));
    heading = "";
  }
  return ExitCode::done;
}

}  // namespace

void add_explain(Program& program) {
  const auto options = std::make_shared<Options>();
  const Command command =
      program.add("explain", "Say which kernel a layer would take, and why, without running it",
                  [options] { return run(*options); });
  options->layer.add_to(command);
  command.paths({"--tables", "Tuning tables, or folders of them, besides the shipped ones and MOEKIT_TABLES"},
                options->tables);
  command.flag({"--batch-invariant", "Keep to tactics that give a token the same bits in any batch"},
               options->batch_invariant);
}

}  // namespace moekit::cli
