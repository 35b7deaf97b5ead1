#include "cli/bench_table.h"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <utility>

namespace moekit::cli {
namespace {

using bench::Row;
using namespace std::chrono_literals;

constexpr std::string_view kFigures = "{:>12}{:>8}{:>10}{:>9}{:>9}{:>9}{:>10}  {:<9}{}\n";

std::string_view time_title(const bench::Run& run) { return run.has_estimates() ? "est. (us)" : "time (us)"; }

}  // namespace

BenchTable::BenchTable(std::FILE* out, const bench::Run& outline)
    : out_(out), outline_(outline), on_terminal_(isatty(STDERR_FILENO) != 0) {
  bool quantized = false;
  for (const Row& row : outline.rows) {
    const std::string variant = outline.variant_of(row);
    if (!variant.empty()) variant_width_ = std::max(variant_width_, variant.size() + 2);
    quantized = quantized || is_quantized(parse_format(row.layer.format));
  }
  // A quantised kernel's name also says what it computes in.
  label_width_ = variant_width_ + (quantized ? 46 : 26);
}

std::string BenchTable::label_of(const Row& row) const {
  return fmt::format("{:<{}}{}", outline_.variant_of(row), variant_width_, kernel_label(row));
}

void BenchTable::print_heading(const bench::Ceilings& ceilings) {
  erase_progress();
  outline_.ceilings = ceilings;
  for (const Json::Value* section : {&outline_.shape, &outline_.environment, &outline_.method}) {
    fmt::print(out_, "{}\n", bench::printable((*section)["description"]));
  }
  fmt::print(out_, "ceilings: {}\n\n", ceilings.describe());
  fmt::print(out_, "{:>8}  {:<{}}{:<{}}", "tokens", variant_width_ > 0 ? "layer" : "", variant_width_,
             "kernel", label_width_ - variant_width_);
  fmt::print(out_, kFigures, time_title(outline_), "spread", "TFLOP/s", "GB/s", "experts", "error",
             "roofline", "choice", "stages (us)");
  std::fflush(out_);
}

void BenchTable::print_row(const Row& row) {
  erase_progress();
  ++rows_done_;
  fmt::print(out_, "{:>8}  {:<{}}", row.tokens, label_of(row), label_width_);
  if (const auto& timing = row.timing) {
    const auto roofline = outline_.roofline(row);
    const std::string stages = row.no_stages.empty() ? stages_label(row) : "none: " + row.no_stages;
    fmt::print(out_, kFigures, fmt::format("{:.1f}", timing->median_us),
               timing->spread ? fmt::format("{:.1f}%", 100 * *timing->spread) : "-",
               fmt::format("{:.3f}", row.tflops()), fmt::format("{:.1f}", row.gb_per_s()),
               fmt::format("{:.1f}", row.experts_touched), fmt::format("{:.1e}", row.error.value()),
               roofline ? fmt::format("{:.0f}%", 100 * roofline->share) : "-", tuning_label(row),
               row.cold ? stages : stages + "  (the weights are too small to leave the cache)");
  } else {
    fmt::print(out_, " {}: {}\n", name_of(row.status), row.reason);
  }
  std::fflush(out_);
}

void BenchTable::print_rankings(const bench::Run& run) {
  erase_progress();
  constexpr std::string_view kLine = "{:>8}{:>6}  {:<{}}{:>12}{:>10}\n";
  for (const std::vector<const Row*>& ranking : run.rankings()) {
    fmt::print(out_, "\n");
    fmt::print(out_, kLine, "tokens", "rank", "", label_width_, time_title(run), "vs best");
    int rank = 0;
    for (const Row* row : ranking) {
      const double time_us = row->timing->median_us;
      fmt::print(out_, kLine, row->tokens, ++rank, label_of(*row), label_width_,
                 fmt::format("{:.1f}", time_us),
                 fmt::format("{:.2f}x", time_us / ranking.front()->timing->median_us));
    }
  }
}

void BenchTable::show_progress(const std::string& action) {
  const Clock::time_point now = Clock::now();
  const bool due = on_terminal_ ? now - start_ >= 1s : now - last_progress_ >= 10s;
  const std::size_t total = outline_.rows.size();
  if (!due || rows_done_ == total) return;
  last_progress_ = now;
  erase_progress();
  const double spent_s = std::chrono::duration<double>(now - start_).count();
  fmt::print(stderr, "[row {} of {}, {:.0f} s] {}{}", rows_done_ + 1, total, spent_s, action,
             on_terminal_ ? "" : "\n");
  progress_shown_ = on_terminal_;
}

void BenchTable::erase_progress() {
  if (std::exchange(progress_shown_, false)) std::fputs("\r\033[K", stderr);
}

}  // namespace moekit::cli
