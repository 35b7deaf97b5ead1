#include "plan/table.h"

#include <algorithm>

#include "fuzz/input.h"
#include "fuzz/targets.h"

namespace moekit::fuzz {
namespace {

bool same_row(const TableRow& left, const TableRow& right) {
  return left.key == right.key && left.first == right.first && left.second == right.second &&
         left.time_us == right.time_us && left.error == right.error && left.tflops == right.tflops &&
         left.gb_per_s == right.gb_per_s && left.other_fields == right.other_fields;
}

}  // namespace

bool table(std::string_view input) {
  const auto shapes =
      unless_refused([&] { return read_shapes(write_file(fresh_folder(), "shapes.csv", input)); });
  if (shapes) {
    for (const ListedShape& shape : *shapes) unless_refused([&] { return shape.layer.spec(); });
  }
  const auto read = unless_refused([&] { return parse_table("table.csv", input); });
  if (!read) return shapes.has_value();

  const Table again = parse_table("written.csv", table_text(read->rows));
  require(std::ranges::equal(read->rows, again.rows, same_row), "a table reads back as it was written");
  return true;
}

}  // namespace moekit::fuzz
