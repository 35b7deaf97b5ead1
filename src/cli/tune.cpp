#include "bench/tune.h"

#include <algorithm>
#include <chrono>
#include <cstdio>

#include "bench/environment.h"
#include "cli/commands.h"
#include "cli/shape_options.h"
#include "layer/fail.h"

namespace moekit::cli {
namespace {

using bench::Attempt;
using bench::Outcome;

struct Options {
  ShapeOptions layer{.tokens = {}};
  std::optional<std::string> input{};
  bench::TuneFiles files{};
  bench::TuneOptions method{};
};

std::string as_loss(double ratio) { return fmt::format("{:.1f}%", 100 * (ratio - 1)); }

void print_untunable(const std::string& place, const std::string& reason) {
  fmt::print("{}: cannot be tuned: {}\n", place, reason);
}

class Printer final : public bench::TuneListener {
 public:
  void starting(const bench::TuneJob& job, int already_tuned) override {
    const bench::Shape& shape = job.shape;
    fmt::print(
        "\n{}{}\n", shape.describe(),
        shape.routed_ids > shape.spec->experts ? fmt::format(", routed over {} ids", shape.routed_ids) : "");
    if (already_tuned > 0)
      fmt::print("The table has {} of its {} buckets.\n", already_tuned, job.buckets.size());
    needs_heading_ = true;
    std::fflush(stdout);
  }

  void cannot_tune(const bench::TuneJob& job, const std::string& reason) override {
    if (job.places.empty()) throw Unsupported("cannot tune this layer: " + reason);
    for (const std::string& place : job.places) print_untunable(place, reason);
  }

  void searched(const bench::BucketResult& result) override {
    if (needs_heading_) {
      fmt::print("{:>8}  {:<22}{:>12}{:>10}{:>9}{:>9}  {:<22}{:>7}\n", "tokens", "fastest", "time (us)",
                 "TFLOP/s", "GB/s", "error", "cost model", "loss");
    }
    needs_heading_ = false;
    const Attempt* winner = result.winner();
    if (winner != nullptr) {
      const double time_us = winner->timing.value().median_us;
      const auto choice = std::ranges::find(result.attempts, true, &Attempt::cost_models_choice);
      const std::optional<double> ratio = result.cost_model_ratio();
      fmt::print("{:>8}  {:<22}{:>12.1f}{:>10.3f}{:>9.1f}{:>9.1e}  {:<22}{:>7}\n", result.tokens,
                 winner->tactic, time_us, result.flops / time_us / 1e6, result.bytes / time_us / 1e3,
                 winner->error.value(), choice == result.attempts.end() ? "-" : choice->tactic,
                 ratio ? as_loss(*ratio) : "-");
    }
    for (const Attempt& attempt : result.attempts) {
      if (attempt.outcome != Outcome::failed && winner != nullptr) continue;
      fmt::print("{:>8}  {} {}: {}\n", result.tokens, attempt.tactic, name_of(attempt.outcome),
                 attempt.reason);
    }
    std::fflush(stdout);
  }

 private:
  bool needs_heading_ = false;
};

ExitCode run(const Options& options) {
  const auto start = std::chrono::steady_clock::now();
  bench::TuneOptions method = options.method;
  method.device = options.layer.device();
  method.validate();
  const ShapeOptions& layer = options.layer;
  const bench::TuneJobs work = options.input ? bench::jobs_in(*options.input, layer.shape, layer.tokens)
                                             : bench::jobs_for(layer.shape, layer.tokens);

  bench::Hardware hardware = bench::hardware_of(method.device);
  if (method.threads > 0) hardware.units = static_cast<int>(method.threads);
  fmt::print("{}\n", hardware.describe());
  for (const auto& [place, reason] : work.untunable) print_untunable(place, reason);
  if (work.jobs.empty()) fail("none of the rows of {} can be tuned", options.input.value_or(""));
  Printer printer;
  const bench::TuneSummary summary = bench::tune(work.jobs, method, options.files, printer);

  fmt::print("\n{}: {} tuned in {:.1f} s, {} there already, {} failed, {} that cannot be tuned\n",
             options.files.table, summary.tuned,
             std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count(),
             summary.already_tuned, summary.failed, summary.untunable + work.untunable.size());
  if (const bench::CostModelLoss& loss = summary.loss; loss.buckets > 0) {
    fmt::print("The cost model loses {} in geometric mean over {} buckets, and {} at worst ({}).\n",
               as_loss(loss.geometric_mean()), loss.buckets, as_loss(loss.worst), loss.worst_case);
  }
  if (summary.failed > 0) return ExitCode::check_failed;
  if (summary.tuned + summary.already_tuned == 0) fail<Unsupported>("nothing could be tuned");
  return ExitCode::done;
}

}  // namespace

void add_tune(Program& program) {
  const auto options = std::make_shared<Options>();
  const Command command =
      program.add("tune", "Find the fastest kernel for each token count, and save it in a table",
                  [options] { return run(*options); });
  options->layer.add_to(command);
  command.option({"--input", "A CSV of shapes, moekit's or AITER's, in place of --model or sizes"},
                 options->input);
  command.option({"--output", "The tuning table to add to; buckets that it has are skipped", true},
                 options->files.table);
  command.flag({"--retune", "Tune the buckets that the table has too, and replace their rows"},
               options->files.retune);
  command.option({"--candidates", "A CSV to add every tactic's time to, with the cost model's choice"},
                 options->files.candidates);
  bench::TuneOptions& method = options->method;
  command.option({"--tactic", "Tactics or back ends to keep to, separated by commas (default: all)"},
                 method.tactics);
  command.option({"--seed", "Decides the weights, the inputs and the routings"}, method.seed);
  command.option({"--time-ms", "How long to time each contender in each bucket"}, method.duration_ms);
  command.option({"--check-rows", "Tokens that the reference computes, to check every bucket with"},
                 method.checked_rows);
  command.option({"--threads", "CPU threads; 0 takes all"}, method.threads);
}

}  // namespace moekit::cli
