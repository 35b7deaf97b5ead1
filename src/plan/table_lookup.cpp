#include "plan/table_lookup.h"

#include <cstdlib>
#include <filesystem>
#include <initializer_list>
#include <limits>
#include <sstream>

#include "layer/check.h"
#include "layer/fail.h"
#include "plan/devices.h"

namespace moekit {
namespace {

namespace fs = std::filesystem;

struct ShippedTable {
  std::string_view name;
  std::string_view text;
};

std::vector<std::string> environment_paths() {
  const char* value = std::getenv("MOEKIT_TABLES");
  std::istringstream list(value == nullptr ? "" : value);
  std::vector<std::string> paths;
  for (std::string path; std::getline(list, path, ':');) {
    if (!path.empty()) paths.push_back(path);
  }
  return paths;
}

// Rows of one layer may have been tuned as shards of different wholes. If the caller does not say which it
// runs, this takes the smallest that has the layer's ids.
void keep_one_total(std::vector<TableRow>& rows, const LayerSpec& spec, int total_experts) {
  const auto total_of = [](const TableRow& row) { return row.key.layer.total_experts; };
  if (total_experts == 0) {
    std::erase_if(rows,
                  [&](const TableRow& row) { return total_of(row) < spec->first_expert + spec->experts; });
    if (!rows.empty()) total_experts = total_of(*std::ranges::min_element(rows, {}, total_of));
  }
  std::erase_if(rows, [&](const TableRow& row) { return total_of(row) != total_experts; });
}

}  // namespace

std::vector<std::string> tables_of_model(const std::string& model) {
  std::error_code ignored;
  if (!fs::exists(model, ignored)) return {};
  const fs::path folder = fs::is_directory(model, ignored) ? fs::path(model) : fs::path(model).parent_path();
  if (!fs::exists(folder / kModelTableName, ignored)) return {};
  return {(folder / kModelTableName).string()};
}

std::vector<std::string> table_files(const std::string& path) {
  std::error_code error;
  if (!fs::is_directory(path, error)) return {path};
  std::vector<std::string> files;
  for (const fs::directory_entry& entry : fs::directory_iterator(path, error)) {
    const fs::path& file = entry.path();
    const std::string name = file.filename().string();
    if (name.ends_with(".csv") && !name.starts_with('.') && name.find("untuned") == std::string::npos) {
      files.push_back(file.string());
    }
  }
  if (error) fail("cannot list {}: {}", path, error.message());
  std::ranges::sort(files);
  return files;
}

const std::vector<TableRow>& shipped_rows() {
  static const std::vector<TableRow> rows = [] {
    std::vector<TableRow> all;
    for (const ShippedTable& table : std::initializer_list<ShippedTable>{
#include "shipped_tables.inc"
         }) {
      for (TableRow& row : parse_table(fmt::format("shipped {}.csv", table.name), table.text).rows) {
        all.push_back(std::move(row));
      }
    }
    return all;
  }();
  return rows;
}

BucketRows look_up(const LayerSpec& spec, Device device, const PlanOptions& options) {
  if (options.total_experts != 0) {
    check_range("total_experts", options.total_experts, spec->experts, std::numeric_limits<int>::max());
  }
  const std::string& model = device_model(device);
  LayerKey layer = LayerKey::of(spec, 0);
  std::vector<TableRow> rows;
  const auto take = [&](const std::vector<TableRow>& table) {
    for (const TableRow& row : table) {
      layer.total_experts = row.key.layer.total_experts;
      if (row.key.layer == layer && row.key.device == model) rows.push_back(row);
    }
  };
  const auto take_paths = [&](const std::vector<std::string>& paths) {
    for (const std::string& path : paths) {
      for (const std::string& file : table_files(path)) take(read_table(file).rows);
    }
  };
  take(shipped_rows());
  take_paths(options.tables);
  try {
    take_paths(environment_paths());
  } catch (const InvalidInput& error) {
    fail("MOEKIT_TABLES: {}", error.what());
  }
  keep_one_total(rows, spec, options.total_experts);

  std::ranges::stable_sort(rows, {}, &TableRow::time_us);
  BucketRows buckets;
  for (TableRow& row : rows) buckets.at(bucket_index(row.key.tokens)).push_back(std::move(row));
  return buckets;
}

}  // namespace moekit
