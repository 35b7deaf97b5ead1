#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace moekit {

inline constexpr std::size_t kMaxCsvBytes = 64 << 20;
inline constexpr std::size_t kMaxCsvRows = 250'000;
inline constexpr std::size_t kMaxCsvColumns = 256;
// A field takes 32 bytes in memory, though it may be just a comma in the file.
inline constexpr std::size_t kMaxCsvFields = 10'000'000;

class Csv;

// A row below the header. Columns go by name, in any case. Errors name the file, the row and the column.
class CsvRow {
 public:
  CsvRow(const Csv& csv, std::size_t number, std::vector<std::string> fields);

  // As "FILE:7", counting rows as a spreadsheet does.
  [[nodiscard]] std::string place() const;
  // Empty if the file has no such column, or the row ends before it.
  [[nodiscard]] std::string_view text(std::string_view column) const;
  [[nodiscard]] std::string_view required_text(std::string_view column) const;
  // Takes a decimal point or a decimal comma, and "inf".
  [[nodiscard]] std::optional<double> number(std::string_view column) const;
  [[nodiscard]] double required_number(std::string_view column) const;
  // From 0 to 2³¹ − 1. Without a `fallback`, the field is required.
  [[nodiscard]] int integer(std::string_view column, std::optional<int> fallback = {}) const;
  [[nodiscard]] bool flag(std::string_view column, bool fallback) const;
  // Whether it has fewer fields than the header.
  [[nodiscard]] bool ends_early() const;

 private:
  const Csv* csv_;
  std::size_t number_;
  std::vector<std::string> fields_;
};

// A CSV as programs and spreadsheets write it: UTF-8, with commas, semicolons or tabs.
class Csv {
 public:
  // The header is the first row that has one of `header_marks`. Empty rows are skipped.
  Csv(std::string name, std::string_view text, std::span<const std::string_view> header_marks);
  Csv(const Csv&) = delete;
  Csv& operator=(const Csv&) = delete;

  [[nodiscard]] const std::vector<std::string>& header() const { return header_; }
  [[nodiscard]] const std::vector<CsvRow>& rows() const { return rows_; }
  [[nodiscard]] bool has(std::string_view column) const { return index_of(column) < header_.size(); }
  void require(std::span<const std::string_view> columns) const;

 private:
  friend class CsvRow;
  [[nodiscard]] std::size_t index_of(std::string_view column) const;

  std::string name_;
  char delimiter_ = ',';
  std::vector<std::string> header_;
  std::vector<CsvRow> rows_;
};

// Whether two names are the same but for case, spaces, hyphens and underscores.
bool same_column(std::string_view left, std::string_view right);

// Throws, naming `name`, if the text passes a limit above. It keeps no field, and stops at the limit.
void require_csv_limits(std::string_view name, std::string_view text, char delimiter = ',');

// Up to kMaxCsvBytes, from a file or a pipe.
std::string read_csv_text(const std::string& path);

// One row, with its newline. Text that a spreadsheet would run as a formula gets a leading apostrophe, which
// Csv takes off again.
std::string csv_line(std::span<const std::string> fields);

}  // namespace moekit
