#include "moekit/flops.h"

#include <fmt/core.h>

#include <filesystem>

#include "cli/commands.h"
#include "layer/atomic_file.h"
#include "layer/fail.h"
#include "models/flops/count.h"

namespace moekit::cli {
namespace {

constexpr std::int64_t kDefaultLength = 4096;

struct Options {
  std::string config{};
  std::optional<std::int64_t> seq_len{};
  TrainingStep step{};
  std::optional<std::int64_t> lora_rank{};
  LoraRun lora{};
  std::optional<double> step_time{};
  std::optional<std::int64_t> devices{};
  std::optional<std::string> gpu{};
  std::optional<double> peak_tflops{};
  std::optional<std::string> json{};
};

TrainingStep step_of(const Options& options) {
  TrainingStep step = options.step;
  if (options.seq_len && !step.lengths.empty()) fail("give --seq-len or --lengths, not both");
  if (step.lengths.empty()) step.lengths = {options.seq_len.value_or(kDefaultLength)};
  if (options.lora_rank) {
    step.lora.emplace(options.lora).rank = *options.lora_rank;
  } else if (options.lora.moe_rank_scaling || !options.lora.targets.empty()) {
    fail("--moe-rank-scaling and --lora-targets need --lora-rank");
  }
  return step;
}

std::optional<StepTime> time_of(const Options& options) {
  if (options.gpu && options.peak_tflops) fail("give --gpu or --peak-tflops, not both");
  if (!options.step_time) {
    if (options.devices || options.gpu || options.peak_tflops)
      fail("--devices, --gpu and --peak-tflops need --step-time");
    return std::nullopt;
  }
  return StepTime{*options.step_time, options.devices.value_or(1),
                  options.peak_tflops.value_or(peak_tflops_of(options.gpu.value_or("h100")))};
}

// As "30.53 G".
std::string rounded(Count count) {
  constexpr std::string_view kPrefixes = "kMGTPEZY";
  if (count < 1000) return fmt::format("{}  ", count);
  double value = static_cast<double>(count) / 1000;
  std::size_t prefix = 0;
  for (; value >= 1000 && prefix + 1 < kPrefixes.size(); value /= 1000) ++prefix;
  return fmt::format("{:.2f} {}", value, kPrefixes[prefix]);
}

void print_blocks(const ModelCost& model) {
  constexpr std::string_view kRow = "{:<20}{:>6}{:>11}{:>11}{:>15}{:>13}{:>8}\n";
  const auto print_row = [&](std::string_view kind, const std::string& count, const Cost& cost) {
    const double share = static_cast<double>(cost.train_flops) / static_cast<double>(model.train_flops);
    fmt::print(kRow, kind, count, rounded(cost.total_params), rounded(cost.active_params),
               rounded(cost.forward_flops), rounded(cost.train_flops), fmt::format("{:.1f}%", 100 * share));
  };
  fmt::print(kRow, "block", "count", "params", "active", "forward FLOPs", "train FLOPs", "share");
  for (const BlockCost& block : model.blocks) print_row(block.kind, std::to_string(block.count), block);
  print_row("total", "", model);
}

void print(const ModelCost& cost, const TrainingStep& step, const std::optional<StepTime>& time) {
  const Utilization rates = time ? utilization(cost, *time) : Utilization{};
  const auto print_count = [](std::string_view label, Count count) {
    fmt::print("{:<24}{}\n", label, count);
  };
  fmt::print("{}, {} layers; {} tokens a step, in a batch of {}\n\n", cost.model_type, cost.layers.size(),
             cost.tokens, step.batch);
  print_blocks(cost);
  fmt::print("\n");
  print_count("total parameters", cost.total_params);
  print_count("active parameters", cost.active_params);
  if (step.lora) print_count("adapter parameters", cost.trainable_params);
  print_count("training FLOPs a step", cost.train_flops);
  if (cost.mtp_params > 0) {
    print_count("MTP parameters", cost.mtp_params);
    print_count("MTP FLOPs a step", cost.mtp_flops);
  }
  if (time) {
    fmt::print("\n{:.0f} tokens/s and {:.1f} TFLOP/s a device: MFU {:.1f}% of a peak of {} TFLOP/s\n",
               rates.tokens_per_s / static_cast<double>(time->devices), rates.tflops_per_device,
               100 * rates.mfu, time->peak_tflops);
  }
  if (!cost.notes.empty()) fmt::print("\n");
  for (const std::string& note : cost.notes) fmt::print("{}\n", note);
}

void save(const Options& options, const std::string& path, const std::string& text) {
  const std::filesystem::path config = options.config;
  std::error_code absent;
  if (std::filesystem::equivalent(config, path, absent) ||
      std::filesystem::equivalent(config / "config.json", path, absent)) {
    fail("--json would replace the config, {}", path);
  }
  AtomicFile file(path);
  file.write(text);
  file.commit();
}

ExitCode run(const Options& options) {
  const TrainingStep step = step_of(options);
  const std::optional<StepTime> time = time_of(options);
  const ModelCost cost = count_flops(options.config, step);
  if (options.json == "-") {
    fmt::print("{}", models::flops_json(cost, time));
    return ExitCode::done;
  }
  if (options.json) save(options, *options.json, models::flops_json(cost, time));
  print(cost, step, time);
  return ExitCode::done;
}

}  // namespace

void add_flops(Program& program) {
  const auto options = std::make_shared<Options>();
  const Command command =
      program.add("flops", "Count a whole model's parameters and training FLOPs, and its MFU",
                  [options] { return run(*options); });
  command.option({"CONFIG", "A config.json, or a folder that holds one", true}, options->config);
  command.option({"--seq-len", "The tokens of a row (4096)"}, options->seq_len);
  command.option({"--lengths", "The documents of a packed row, in place of --seq-len"},
                 options->step.lengths);
  command.option({"--batch", "The rows of a step, over all devices"}, options->step.batch);
  command.flag({"--mtp", "Count the multi-token prediction layers in the totals"}, options->step.mtp);
  command.option({"--lora-rank", "Count a LoRA run of this rank"}, options->lora_rank);
  command.flag({"--moe-rank-scaling", "Divide the routed experts' rank by top-k"},
               options->lora.moe_rank_scaling);
  command.option({"--lora-targets", "The modules to adapt, such as q_proj,v_proj,experts (all)"},
                 options->lora.targets);
  command.option({"--step-time", "A step's time in seconds, for MFU"}, options->step_time);
  command.option({"--devices", "The devices that share the step (1)"}, options->devices);
  command.option({"--gpu", "Take the dense bf16 peak of a100, b200, gb200, h100, h200 or l40s (h100)"},
                 options->gpu);
  command.option({"--peak-tflops", "One device's peak, in place of --gpu"}, options->peak_tflops);
  command.option({"--json", "Write JSON to this file, or - for standard output"}, options->json);
}

}  // namespace moekit::cli
