#include "plan/csv.h"

#include <csv.h>
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <charconv>
#include <cmath>
#include <fstream>
#include <limits>
#include <memory>
#include <system_error>
#include <tuple>
#include <utility>

#include "layer/fail.h"

namespace moekit {
namespace {

using Fields = std::vector<std::string>;

constexpr std::size_t kMaxShownBytes = 60;
// Each delimiter is tried on this much of a file.
constexpr std::size_t kHeaderSearchBytes = 1 << 20;
// Every row keeps a copy of the names of the columns that moekit does not know.
constexpr std::size_t kMaxColumnNameBytes = 256;

// With plain spaces for no-break ones, and none at either end.
std::string trimmed(std::string_view field) {
  std::string text;
  for (const char letter : field) {
    text += letter;
    if (text.ends_with("\xC2\xA0")) text.replace(text.size() - 2, 2, " ");
  }
  text.erase(text.find_last_not_of(' ') + 1);
  return text.erase(0, text.find_first_not_of(' '));
}

std::optional<double> to_number(std::string_view text) {
  double value = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  if (error != std::errc{} || end != text.end() || std::isnan(value)) return std::nullopt;
  return value;
}

// Apostrophes do not count, so that text which starts with one survives being written and read.
bool looks_like_formula(std::string_view text) {
  const std::size_t first = text.find_first_not_of('\'');
  return first != std::string_view::npos &&
         std::string_view("=+-@\t\r").find(text[first]) != std::string_view::npos && !to_number(text);
}

// As "4,096" or "4.096", which is a fraction in one country and thousands in another.
bool looks_grouped(std::string_view text, char separator) {
  const std::size_t at = text.find(separator);
  return at >= 1 && at <= 3 && text.size() == at + 4 && text.front() != '0';
}

// Calls `reader.field(text)` and `reader.end_row()`, and stops soon after `reader.too_large()`. Returns
// whether the quotation marks that it saw are in place.
template <typename Reader>
bool scan(std::string_view text, char delimiter, Reader& reader) {
  struct State {
    Reader* reader;
    int last_terminator = 0;
  } state{&reader};
  const auto on_field = [](void* data, std::size_t size, void* opaque) {
    auto& current = *static_cast<State*>(opaque);
    current.last_terminator = 0;
    current.reader->field({static_cast<const char*>(data), size});
  };
  const auto on_row = [](int terminator, void* opaque) {
    auto& current = *static_cast<State*>(opaque);
    if (std::exchange(current.last_terminator, terminator) != '\r' || terminator != '\n')
      current.reader->end_row();
  };
  constexpr std::size_t kBlockBytes = 1 << 16;
  csv_parser parser{};
  csv_init(&parser, CSV_STRICT | CSV_STRICT_FINI | CSV_REPALL_NL);
  const std::unique_ptr<csv_parser, void (*)(csv_parser*)> cleanup(&parser, csv_free);
  csv_set_delim(&parser, delimiter);
  csv_set_blk_size(&parser, std::max(kBlockBytes, text.size() / 8));
  for (std::size_t start = 0; start < text.size(); start += kBlockBytes) {
    const std::string_view block = text.substr(start, kBlockBytes);
    if (csv_parse(&parser, block.data(), block.size(), on_field, on_row, &state) != block.size())
      return false;
    if (reader.too_large()) return true;
  }
  return csv_fini(&parser, on_field, on_row, &state) == 0;
}

class Counter {
 public:
  void field(std::string_view /*text*/) {
    ++fields_;
    columns_ = std::max(columns_, ++column_);
  }
  void end_row() {
    ++rows_;
    column_ = 0;
  }
  [[nodiscard]] bool too_large() const {
    return rows_ > kMaxCsvRows || columns_ > kMaxCsvColumns || fields_ > kMaxCsvFields;
  }

 private:
  std::size_t rows_ = 0;
  std::size_t column_ = 0;
  std::size_t columns_ = 0;
  std::size_t fields_ = 0;
};

struct Records {
  std::vector<Fields> rows = {{}};
  Counter counter;
  bool well_quoted = true;

  void field(std::string_view text) {
    counter.field(text);
    if (too_large()) return;
    std::string& added = rows.back().emplace_back(trimmed(text));
    if (added.starts_with('\'') && looks_like_formula(added)) added.erase(0, 1);
  }
  void end_row() {
    counter.end_row();
    if (!too_large()) rows.emplace_back();
  }
  [[nodiscard]] bool too_large() const { return counter.too_large(); }
};

Records split(std::string_view text, char delimiter) {
  Records records;
  records.well_quoted = scan(text, delimiter, records);
  return records;
}

[[noreturn]] void refuse_counts(std::string_view name) {
  fail("{} has more than {} rows, {} columns or {} fields", name, kMaxCsvRows, kMaxCsvColumns, kMaxCsvFields);
}

void require_size(std::string_view name, std::string_view text) {
  if (text.size() > kMaxCsvBytes) fail("{} is larger than {} MiB", name, kMaxCsvBytes >> 20);
}

bool is_blank(std::span<const std::string> fields) {
  return std::ranges::all_of(fields, &std::string::empty);
}

}  // namespace

bool same_column(std::string_view left, std::string_view right) {
  // Takes the next letter off `name`, in lower case, or gives 0 at its end.
  const auto next = [](std::string_view& name) {
    while (name.starts_with(' ') || name.starts_with('-') || name.starts_with('_')) name.remove_prefix(1);
    if (name.empty()) return 0;
    const int letter = static_cast<unsigned char>(name.front());
    name.remove_prefix(1);
    return letter >= 'A' && letter <= 'Z' ? letter - 'A' + 'a' : letter;
  };
  while (!left.empty() || !right.empty()) {
    if (next(left) != next(right)) return false;
  }
  return true;
}

CsvRow::CsvRow(const Csv& csv, std::size_t number, Fields fields)
    : csv_(&csv), number_(number), fields_(std::move(fields)) {}

std::string CsvRow::place() const { return fmt::format("{}:{}", csv_->name_, number_); }

bool CsvRow::ends_early() const { return fields_.size() < csv_->header_.size(); }

std::string_view CsvRow::text(std::string_view column) const {
  const std::size_t index = csv_->index_of(column);
  return index < fields_.size() ? std::string_view(fields_[index]) : std::string_view();
}

std::string_view CsvRow::required_text(std::string_view column) const {
  const std::string_view field = text(column);
  if (field.empty())
    fail("{}: {} is {}", place(), column, ends_early() ? "missing: the row ends early" : "empty");
  return field;
}

std::optional<double> CsvRow::number(std::string_view column) const {
  const std::string_view field = text(column);
  if (field.empty()) return std::nullopt;
  std::string digits(field);
  std::ranges::replace(digits, ',', '.');
  const std::optional<double> value = to_number(digits);
  if (!value || (csv_->delimiter_ != ';' && looks_grouped(field, ','))) {
    fail("{}: {} must be a plain number, with no unit or thousands separator, got '{}'", place(), column,
         field.substr(0, kMaxShownBytes));
  }
  return value;
}

double CsvRow::required_number(std::string_view column) const {
  std::ignore = required_text(column);
  return number(column).value_or(0);
}

int CsvRow::integer(std::string_view column, std::optional<int> fallback) const {
  const std::string_view field = text(column);
  if (field.empty() && fallback) return *fallback;
  const double value = required_number(column);
  if (value < 0 || value > std::numeric_limits<int>::max() || value != std::floor(value) ||
      looks_grouped(field, '.') || looks_grouped(field, ',')) {
    fail("{}: {} must be a whole number from 0 to {}, with no thousands separator, got '{}'", place(), column,
         std::numeric_limits<int>::max(), field.substr(0, kMaxShownBytes));
  }
  return static_cast<int>(value);
}

bool CsvRow::flag(std::string_view column, bool fallback) const {
  const std::string_view field = text(column);
  if (field.empty()) return fallback;
  if (same_column(field, "true") || to_number(field) == 1) return true;
  if (same_column(field, "false") || to_number(field) == 0) return false;
  fail("{}: {} must be 0 or 1, got '{}'", place(), column, field.substr(0, kMaxShownBytes));
}

Csv::Csv(std::string name, std::string_view text, std::span<const std::string_view> header_marks)
    : name_(std::move(name)) {
  if (text.starts_with("\xEF\xBB\xBF")) text.remove_prefix(3);
  if (text.empty()) fail("{} is empty", name_);
  if (text.find('\0') != std::string_view::npos) {
    fail("{} is not UTF-8 text (UTF-16, or a workbook?): save it as CSV UTF-8", name_);
  }
  const auto is_header = [&](const Fields& fields) {
    return fields.size() > 1 && std::ranges::find_first_of(fields, header_marks, same_column) != fields.end();
  };
  Records records;
  auto header = records.rows.end();
  bool too_large = false;
  for (const char delimiter : {',', ';', '\t'}) {
    delimiter_ = delimiter;
    records = split(text.substr(0, kHeaderSearchBytes), delimiter);
    too_large = too_large || records.too_large();
    header = std::ranges::find_if(records.rows, is_header);
    if (header != records.rows.end()) break;
  }
  if (header == records.rows.end() ? too_large : records.too_large()) refuse_counts(name_);
  if (header != records.rows.end() && text.size() > kHeaderSearchBytes) {
    require_csv_limits(name_, text, delimiter_);
    records = split(text, delimiter_);
    header = std::ranges::find_if(records.rows, is_header);
  }
  if (header == records.rows.end()) {
    fail("{} has no header: no row of fields, separated by commas, semicolons or tabs, has the column {}",
         name_, fmt::join(header_marks, " or "));
  }
  if (!records.well_quoted)
    fail("{}:{}: a quotation mark is out of place or not closed", name_, records.rows.size());

  header_ = *header;
  while (header_.back().empty()) header_.pop_back();
  for (std::size_t index = 0; index < header_.size(); ++index) {
    if (header_[index].size() > kMaxColumnNameBytes) {
      fail("{}: the name of column {} is longer than {} bytes", name_, index + 1, kMaxColumnNameBytes);
    }
    if (!header_[index].empty() && index_of(header_[index]) != index) {
      fail("{} has the column {} twice", name_, header_[index]);
    }
  }
  for (auto row = header + 1; row != records.rows.end(); ++row) {
    // Files that were joined with `cat` repeat their header.
    if (is_blank(*row) || *row == *header) continue;
    const std::size_t number = row - records.rows.begin() + 1;
    if (row->size() > header_.size() && !is_blank(std::span(*row).subspan(header_.size()))) {
      fail("{}:{}: the row has {} fields, but the header has {}", name_, number, row->size(), header_.size());
    }
    row->resize(std::min(row->size(), header_.size()));
    rows_.emplace_back(*this, number, std::move(*row));
  }
}

std::size_t Csv::index_of(std::string_view column) const {
  return std::ranges::find_if(header_, [&](const std::string& name) { return same_column(name, column); }) -
         header_.begin();
}

void Csv::require(std::span<const std::string_view> columns) const {
  for (const std::string_view column : columns) {
    if (!has(column)) fail("{} lacks the column {}", name_, column);
  }
}

void require_csv_limits(std::string_view name, std::string_view text, char delimiter) {
  require_size(name, text);
  Counter counter;
  scan(text, delimiter, counter);
  if (counter.too_large()) refuse_counts(name);
}

std::string read_csv_text(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  std::string text;
  std::array<char, 1 << 16> block{};
  while (file) {
    file.read(block.data(), block.size());
    text.append(block.data(), file.gcount());
    require_size(path, text);
  }
  if (!file.eof()) fail("cannot read {}: {}", path, std::generic_category().message(errno));
  return text;
}

std::string csv_line(std::span<const std::string> fields) {
  Fields written;
  for (const std::string& field : fields) {
    const std::string text = looks_like_formula(field) ? "'" + field : field;
    if (text.find_first_of(",;\t\"\r\n") == std::string::npos) {
      written.push_back(text);
      continue;
    }
    std::string& quoted = written.emplace_back(2 * text.size() + 2, '\0');
    quoted.resize(csv_write(quoted.data(), quoted.size(), text.data(), text.size()));
  }
  return fmt::format("{}\n", fmt::join(written, ","));
}

}  // namespace moekit
