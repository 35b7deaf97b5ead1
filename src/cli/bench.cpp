#include <algorithm>
#include <cstdio>

#include "bench/benchmark.h"
#include "bench/json.h"
#include "cli/commands.h"
#include "cli/shape_options.h"
#include "layer/atomic_file.h"
#include "layer/fail.h"

namespace moekit::cli {
namespace {

using bench::Result;
using bench::Status;

struct Options {
  ShapeOptions layer{};
  std::vector<std::string> tactics = {std::string(bench::kAutoTactic)};
  bench::Method method{};
  std::optional<std::string> json{};
};

// A quantised kernel's name also says what it computes in.
int kernel_width(const bench::Benchmark& benchmark) {
  return is_quantized(benchmark.request().shape.spec->format) ? 46 : 26;
}

void print_heading(std::FILE* out, const bench::Benchmark& benchmark) {
  fmt::print(out, "{}\n{}\n\n", benchmark.request().shape.describe(), benchmark.hardware().describe());
  fmt::print(out, "{:>8}  {:<{}}{:>12}{:>8}{:>10}{:>9}{:>9}{:>9}\n", "tokens", "kernel",
             kernel_width(benchmark), "time (us)", "spread", "TFLOP/s", "GB/s", "experts", "error");
  std::fflush(out);
}

void print_row(std::FILE* out, int width, const Result& result) {
  std::string name = result.kernel.empty() ? result.tactic : result.kernel;
  if (result.tactic == bench::kAutoTactic && !result.kernel.empty()) name += " (auto)";
  fmt::print(out, "{:>8}  {:<{}}", result.tokens, name, width);
  if (const auto& timing = result.timing) {
    fmt::print(out, "{:>12.1f}{:>8}{:>10.3f}{:>9.1f}{:>9.1f}{:>9.1e}{}\n", timing->median_us,
               timing->spread ? fmt::format("{:.1f}%", 100 * *timing->spread) : "-", result.tflops(),
               result.gb_per_s(), result.experts_touched, result.error.value(),
               result.cold ? "" : "  (the weights are too small to leave the cache)");
  } else {
    fmt::print(out, " {}: {}\n", name_of(result.status), result.reason);
  }
  std::fflush(out);
}

void save(AtomicFile&& file, const std::string& text) {
  file.write(text);
  file.commit();
}

ExitCode run(const Options& options) {
  const bench::Benchmark benchmark({.shape = bench::resolve(options.layer.shape),
                                    .device = options.layer.device(),
                                    .tokens = options.layer.tokens,
                                    .tactics = options.tactics,
                                    .method = options.method});
  const bool json_to_stdout = options.json == "-";
  std::optional<AtomicFile> file;
  if (options.json && !json_to_stdout) file.emplace(*options.json);
  // A file is saved after each row, so that a run that is killed keeps those that it finished. A pipe
  // stays open, and is written once.
  const bool save_each_row = file && file->replaces();
  if (save_each_row) file.reset();
  std::FILE* table = json_to_stdout ? stderr : stdout;

  std::vector<Result> results;
  print_heading(table, benchmark);
  benchmark.run([&](const Result& result) {
    results.push_back(result);
    print_row(table, kernel_width(benchmark), result);
    if (save_each_row) save(AtomicFile(*options.json), bench::results_json(benchmark, results));
  });
  if (json_to_stdout) fmt::print("{}", bench::results_json(benchmark, results));
  if (file) save(std::move(*file), bench::results_json(benchmark, results));

  const auto any = [&](Status status) { return std::ranges::count(results, status, &Result::status) > 0; };
  if (any(Status::failed)) return ExitCode::check_failed;
  if (!any(Status::ok)) fail<Unsupported>("none of the tactics can run this layer");
  return ExitCode::done;
}

}  // namespace

void add_bench(Program& program) {
  const auto options = std::make_shared<Options>();
  const Command command = program.add("bench", "Time a layer's routed experts, checked against the reference",
                                      [options] { return run(*options); });
  options->layer.add_to(command);
  command.option({"--tactic", "Tactics or back ends, separated by commas; or all (default: auto)"},
                 options->tactics);
  bench::Method& method = options->method;
  command.option({"--hot", "The share of tokens that take the same top-k experts"}, method.hot_share);
  command.option({"--seed", "Decides the weights, the inputs and the routings"}, method.seed);
  command.option({"--time-ms", "How long to replay each row"}, method.duration_ms);
  command.option({"--check-rows", "Output rows to check against the reference"}, method.checked_rows);
  command.option({"--threads", "CPU threads; 0 takes all"}, method.threads);
  command.option({"--json", "Write the results to this file, or with - to standard output"}, options->json);
}

}  // namespace moekit::cli
