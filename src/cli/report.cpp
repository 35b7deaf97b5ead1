#include "bench/report.h"

#include <filesystem>

#include "bench/json.h"
#include "cli/commands.h"
#include "layer/atomic_file.h"
#include "layer/fail.h"

namespace moekit::cli {
namespace {

struct Options {
  std::string results{};
  std::string output{};
};

ExitCode run(const Options& options) {
  std::error_code absent;
  if (std::filesystem::equivalent(options.results, options.output, absent))
    fail("--output would replace the results, {}", options.results);
  const bench::Run results = bench::read_run(options.results);
  if (results.shape.isMember("workload"))
    fail("{}: is from the training benchmark, which has no plots", options.results);
  const std::string page = bench::report_html(results);
  if (options.output == "-") {
    fmt::print("{}", page);
    return ExitCode::done;
  }
  AtomicFile file(options.output);
  file.write(page);
  file.commit();
  return ExitCode::done;
}

}  // namespace

void add_report(Program& program) {
  const auto options = std::make_shared<Options>();
  const Command command = program.add("report", "Plot a run of `moekit bench` on one HTML page",
                                      [options] { return run(*options); });
  command.option({"FILE", "The run's JSON", true}, options->results);
  command.option({"--output", "The page to write, or - for standard output", true}, options->output);
}

}  // namespace moekit::cli
