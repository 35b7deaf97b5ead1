#pragma once

#include <chrono>
#include <cstdio>
#include <string>

#include "bench/benchmark.h"

namespace moekit::cli {

// Prints a run as its rows come in, and its progress on standard error.
class BenchTable {
 public:
  BenchTable(std::FILE* out, const bench::Run& outline);
  BenchTable(const BenchTable&) = delete;
  BenchTable& operator=(const BenchTable&) = delete;
  ~BenchTable() { erase_progress(); }

  void print_heading(const bench::Ceilings& ceilings);
  void print_row(const bench::Row& row);
  void print_rankings(const bench::Run& run);
  // Says nothing in a short run. On a terminal it keeps one line up to date.
  void show_progress(const std::string& action);

 private:
  using Clock = std::chrono::steady_clock;

  void erase_progress();
  [[nodiscard]] std::string label_of(const bench::Row& row) const;

  std::FILE* out_;
  bench::Run outline_;
  std::size_t variant_width_ = 0;
  std::size_t label_width_ = 0;
  std::size_t rows_done_ = 0;
  bool on_terminal_;
  bool progress_shown_ = false;
  Clock::time_point start_ = Clock::now();
  Clock::time_point last_progress_ = start_;
};

}  // namespace moekit::cli
