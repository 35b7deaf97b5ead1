#include "cli/bench_results.h"

#include <algorithm>

#include "bench/json.h"
#include "bench/results_csv.h"
#include "layer/fail.h"

namespace moekit::cli {

using bench::Row;
using bench::Run;
using bench::Status;

BenchResults::Output::Output(std::optional<std::string> path, std::string (*text_of)(const Run&))
    : path_(std::move(path)), text_of_(text_of) {
  if (!path_ || is_standard_output()) return;
  if (pipe_.emplace(*path_).replaces()) pipe_.reset();
}

void BenchResults::Output::save(const Run& run) {
  if (!path_) return;
  if (is_standard_output()) {
    if (run.complete) fmt::print("{}", text_of_(run));
  } else if (!pipe_) {
    write(AtomicFile(*path_), run);
  } else if (run.complete) {
    write(std::move(*pipe_), run);
  }
}

void BenchResults::Output::write(AtomicFile&& file, const Run& run) const {
  file.write(text_of_(run));
  file.commit();
}

BenchResults::BenchResults(const std::optional<Paths>& paths)
    : speaks_(paths.has_value()),
      json_(paths.value_or(Paths{}).json, [](const Run& run) { return bench::json_text(to_json(run)); }),
      csv_(paths.value_or(Paths{}).csv, bench::csv_text) {}

bench::Listener BenchResults::listener() {
  bench::Listener listener;
  listener.on_outline = [this](const Run& outline) { start(outline); };
  listener.on_ceilings = [this](const bench::Ceilings& ceilings) {
    run_.ceilings = ceilings;
    if (table_) table_->print_heading(ceilings);
  };
  listener.on_row = [this](const Row& row) { add(row); };
  listener.on_step = [this](const bench::Step& step) {
    action_ = step.action;
    show_progress();
  };
  return listener;
}

void BenchResults::show_progress() {
  if (table_) table_->show_progress(action_);
}

ExitCode BenchResults::finish(bool searched) {
  const std::vector<Row>& rows = run_.rows;
  const bool varies = std::ranges::count(rows, rows.front().layer, &Row::layer) < std::ssize(rows);
  if (table_ && (searched || varies)) table_->print_rankings(run_);
  const auto any = [&](Status status) { return std::ranges::count(rows, status, &Row::status) > 0; };
  if (any(Status::failed)) return ExitCode::check_failed;
  if (any(Status::ok)) return ExitCode::done;
  if (speaks_) fail<Unsupported>("no row could run; the first because {}", rows.front().reason);
  return ExitCode::bad_input;
}

void BenchResults::start(const Run& outline) {
  if (speaks_)
    table_.emplace(json_.is_standard_output() || csv_.is_standard_output() ? stderr : stdout, outline);
  planned_ = outline.rows.size();
  run_ = outline;
  run_.rows.clear();
}

void BenchResults::add(const Row& row) {
  run_.rows.push_back(row);
  run_.complete = run_.rows.size() == planned_;
  if (table_) table_->print_row(row);
  json_.save(run_);
  csv_.save(run_);
}

}  // namespace moekit::cli
