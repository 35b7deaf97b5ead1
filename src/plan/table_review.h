#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "plan/table.h"

// The rules that say which rows of tuning tables count.
namespace moekit {

// Why no device will ever use the row with this version of moekit, or nothing.
std::optional<std::string> why_stale(const TableRow& row);

struct TableFinding {
  std::size_t row;
  std::string reason;
};

// Rows go by their index.
struct TableReview {
  // For each key, the fastest row that is not stale, or the first of equals. In the order of the keys.
  std::vector<std::size_t> winners;
  std::vector<TableFinding> duplicates;
  std::vector<TableFinding> stale;
  // Rows whose kernels this build cannot judge, since it has no back end for their device.
  std::size_t unjudged = 0;
};

TableReview review_rows(std::span<const TableRow> rows);

}  // namespace moekit
