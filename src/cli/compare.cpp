#include "bench/compare.h"

#include <algorithm>

#include "bench/json.h"
#include "cli/commands.h"
#include "layer/fail.h"

namespace moekit::cli {
namespace {

using bench::Change;

struct Options {
  std::string before{};
  std::string after{};
  double threshold_percent = 5;
};

std::string time_text(std::optional<double> time_us) {
  return time_us ? fmt::format("{:.1f}", *time_us) : "-";
}

void print(const std::vector<Change>& changes) {
  std::size_t width = 8;
  for (const Change& change : changes) width = std::max(width, change.label.size());
  constexpr std::string_view kLine = "{:>8}  {:<{}}{:>12}{:>12}{:>9}{:>8}  {}{}\n";
  fmt::print(kLine, "tokens", "tactic", width, "old (us)", "new (us)", "change", "noise", "verdict", "");
  for (const Change& change : changes) {
    const bool both = change.old_us && change.new_us;
    fmt::print(kLine, change.tokens, change.label, width, time_text(change.old_us), time_text(change.new_us),
               both ? fmt::format("{:+.1f}%", 100 * (*change.new_us / *change.old_us - 1)) : "-",
               change.noise ? fmt::format("{:.1f}%", 100 * *change.noise) : "-", name_of(change.verdict),
               change.note.empty() ? "" : " (" + change.note + ")");
  }
}

ExitCode run(const Options& options) {
  const double percent = options.threshold_percent;
  if (!(percent >= 0 && percent <= 1000))
    fail("--threshold must be a percentage from 0 to 1000, got {}", percent);
  const bench::Run before = bench::read_run(options.before);
  const auto [changes, warnings] = bench::compare(before, bench::read_run(options.after), percent / 100);
  for (const std::string& warning : warnings) fmt::print(stderr, "moekit: warning: {}\n", warning);
  print(changes);
  const auto regressions = std::ranges::count_if(changes, bench::is_regression, &Change::verdict);
  fmt::print("\n{} of {} rows regressed, at a threshold of {}%\n", regressions, changes.size(), percent);
  return regressions > 0 ? ExitCode::check_failed : ExitCode::done;
}

}  // namespace

void add_compare(Program& program) {
  const auto options = std::make_shared<Options>();
  const Command command =
      program.add("compare", "Compare two runs of `moekit bench`, and exit with 1 on a slowdown",
                  [options] { return run(*options); });
  command.option({"OLD", "The earlier run's JSON", true}, options->before);
  command.option({"NEW", "The later run's JSON", true}, options->after);
  command.option({"--threshold", "The slowdown to allow, in percent"}, options->threshold_percent);
}

}  // namespace moekit::cli
