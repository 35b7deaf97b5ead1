#include <fmt/core.h>

#include <filesystem>
#include <map>

#include "cli/commands.h"
#include "layer/fail.h"
#include "plan/locked_file.h"
#include "plan/table_lookup.h"
#include "plan/table_review.h"

namespace moekit::cli {
namespace {

struct Options {
  std::vector<std::string> files{};
  std::string output{};
  bool keep_stale = false;
};

std::vector<TableRow> read_rows(const Options& options) {
  std::vector<TableRow> rows;
  for (const std::string& path : options.files) {
    for (const std::string& file : table_files(path)) {
      const Table table = read_table(file);
      std::error_code ignored;
      if (table.from_aiter && std::filesystem::equivalent(file, options.output, ignored)) {
        fail("{} is a table of AITER's, which moekit does not rewrite; name another output", file);
      }
      rows.insert(rows.end(), table.rows.begin(), table.rows.end());
    }
  }
  return rows;
}

void print_review(const std::vector<TableRow>& rows, const TableReview& review) {
  for (const auto& [row, reason] : review.duplicates)
    fmt::print("{}: duplicate: {}\n", rows[row].place, reason);
  for (const auto& [row, reason] : review.stale) fmt::print("{}: stale: {}\n", rows[row].place, reason);
  std::map<std::string, int> rows_by_device;
  for (const TableRow& row : rows) ++rows_by_device[row.key.device];
  for (const auto& [device, count] : rows_by_device) fmt::print("rows for {}: {}\n", device, count);
  fmt::print("rows: {}, duplicates: {}, stale: {}\n", rows.size(), review.duplicates.size(),
             review.stale.size());
  if (review.unjudged > 0) {
    fmt::print("This build has no back end for the device of {} of them, so it cannot judge their kernels.\n",
               review.unjudged);
  }
}

ExitCode check(const Options& options) {
  const std::vector<TableRow> rows = options.files.empty() ? shipped_rows() : read_rows(options);
  const TableReview review = review_rows(rows);
  print_review(rows, review);
  return review.duplicates.empty() && review.stale.empty() ? ExitCode::done : ExitCode::check_failed;
}

ExitCode merge(const Options& options) {
  // Bad input must fail before the output is made. But a tuner may add to an input that is also the output,
  // so that one is read under the lock.
  std::error_code ignored;
  const bool exists = std::filesystem::exists(options.output, ignored);
  std::vector<TableRow> rows;
  if (!exists) rows = read_rows(options);
  const LockedFile output(options.output);
  if (exists) rows = read_rows(options);

  const TableReview review = review_rows(rows);
  std::vector<TableRow> kept;
  for (const std::size_t winner : review.winners) kept.push_back(rows[winner]);
  for (const TableFinding& stale : review.stale) {
    if (options.keep_stale) kept.push_back(rows[stale.row]);
  }
  output.replace(table_text(kept));
  print_review(rows, review);
  fmt::print("{} has {} of them.\n", options.output, kept.size());
  return ExitCode::done;
}

}  // namespace

void add_tables(Program& program) {
  const auto options = std::make_shared<Options>();
  const Command tables = program.add_group("tables", "Check or merge tuning tables");
  const Command check_command =
      program.add(tables, "check", "Report duplicate and stale rows; exit with 1 if there are any",
                  [options] { return check(*options); });
  check_command.paths({"FILE", "Tables, or folders of them (default: the shipped tables)"}, options->files);
  const Command merge_command =
      program.add(tables, "merge", "Keep the fastest row of each key, and drop stale rows",
                  [options] { return merge(*options); });
  merge_command.paths({"FILE", "Tables, or folders of them", true}, options->files);
  merge_command.option({"--output", "The table to write; it may be one of the inputs", true},
                       options->output);
  merge_command.flag({"--keep-stale", "Keep stale rows too, for another version of moekit"},
                     options->keep_stale);
}

}  // namespace moekit::cli
