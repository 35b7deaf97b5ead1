#include "bench/tune_output.h"

#include <charconv>
#include <cmath>

#include "layer/fail.h"
#include "plan/csv.h"
#include "plan/locked_file.h"
#include "plan/table_review.h"

namespace moekit::bench {
namespace {

double to_digits(double value, int digits) {
  const std::string text = fmt::format("{:.{}g}", value, digits);
  std::from_chars(text.data(), text.data() + text.size(), value);
  return value;
}

std::string candidate_header() {
  std::vector<std::string> columns = key_columns();
  columns.insert(columns.end(),
                 {"kernel", "outcome", "cost_model", "time_us", "spread", "replays", "error", "reason"});
  return csv_line(columns);
}

}  // namespace

TableOutput::TableOutput(std::string path) : path_(std::move(path)) {
  const LockedFile file(path_);
  if (rows().empty()) file.replace(table_text({}));
}

std::vector<TableRow> TableOutput::rows() const {
  const std::string text = read_csv_text(path_);
  if (text.empty()) return {};
  Table table = parse_table(path_, text);
  if (table.from_aiter)
    fail("{} is a table of AITER's, which moekit does not rewrite; name another output", path_);
  return std::move(table.rows);
}

std::set<TableKey> TableOutput::finished() const {
  std::set<TableKey> keys;
  for (const TableRow& row : rows()) {
    if (!why_stale(row)) keys.insert(row.key);
  }
  return keys;
}

void TableOutput::save(const TableRow& row, bool overrules) const {
  const LockedFile file(path_);
  std::vector<TableRow> table = rows();
  const auto is_rival = [&](const TableRow& other) { return other.key == row.key && !why_stale(other); };
  const auto beats_it = [&](const TableRow& other) {
    return is_rival(other) && other.time_us <= row.time_us;
  };
  if (!overrules && std::ranges::any_of(table, beats_it)) return;
  const auto place = std::ranges::find_if(table, is_rival) - table.begin();
  std::erase_if(table, is_rival);
  table.insert(table.begin() + place, row);
  file.replace(table_text(table));
}

CandidateOutput::CandidateOutput(std::string path) : path_(std::move(path)) { append(""); }

void CandidateOutput::append(const std::string& lines) const {
  const LockedFile file(path_);
  std::string text = read_csv_text(path_);
  if (text.empty()) text = candidate_header();
  if (!text.starts_with(candidate_header()) || !text.ends_with('\n')) {
    fail("{} is not a file of candidates as moekit writes them; name another", path_);
  }
  file.replace(text + lines);
}

void CandidateOutput::save(const TableKey& key, const BucketResult& result) const {
  std::string lines;
  for (const Attempt& attempt : result.attempts) {
    const std::optional<Timing>& timing = attempt.timing;
    std::vector<std::string> fields = key_fields(key);
    fields.insert(fields.end(), {attempt.tactic, std::string(name_of(attempt.outcome)),
                                 attempt.cost_models_choice ? "1" : "0",
                                 timing ? fmt::format("{:.2f}", timing->median_us) : "",
                                 timing && timing->spread ? fmt::format("{:.4f}", *timing->spread) : "",
                                 timing ? std::to_string(timing->replays) : "",
                                 attempt.error ? fmt::format("{:.2g}", *attempt.error) : "", attempt.reason});
    lines += csv_line(fields);
  }
  append(lines);
}

// Only a layer's output can be checked, so the error goes to the stage that writes it.
TableRow table_row(const TableKey& key, const BucketResult& result) {
  const Attempt& winner = *result.winner();
  const double time_us = winner.timing.value().median_us;
  const double hundredths = std::max(std::round(100 * time_us), 1.0);
  const double first_hundredths = std::round(hundredths * winner.first_gemm_share);
  const std::optional<double> error = to_digits(winner.error.value(), 2);
  const bool one_stage = winner.first_gemm_share == 1;
  return {.key = key,
          .first = {winner.tactic, first_hundredths / 100, one_stage ? error : std::nullopt},
          .second = {winner.tactic, (hundredths - first_hundredths) / 100, one_stage ? std::nullopt : error},
          .time_us = hundredths / 100,
          .error = error,
          .tflops = to_digits(result.flops / time_us / 1e6, 4),
          .gb_per_s = to_digits(result.bytes / time_us / 1e3, 4)};
}

}  // namespace moekit::bench
