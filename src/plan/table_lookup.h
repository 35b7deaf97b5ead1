#pragma once

#include <array>
#include <string>
#include <string_view>
#include <vector>

#include "moekit/plan.h"
#include "plan/table.h"

// Finds the rows that a plan goes by.
namespace moekit {

// A model's own table lies beside its config.json, under this name.
inline constexpr std::string_view kModelTableName = "moekit_tuning.csv";

// That table, if `model` is the path of a config or its folder and has one. For PlanOptions::tables.
std::vector<std::string> tables_of_model(const std::string& model);

// The file itself, or the .csv files of a folder that do not have "untuned" in their names.
std::vector<std::string> table_files(const std::string& path);

// The rows of tables/, which are compiled into the library.
const std::vector<TableRow>& shipped_rows();

// For each bucket, the rows for this layer on this device, the fastest first. Stale ones are among them.
using BucketRows = std::array<std::vector<TableRow>, kBucketCount>;

// Merges the shipped tables, those of the options and those of MOEKIT_TABLES.
BucketRows look_up(const LayerSpec& spec, Device device, const PlanOptions& options);

}  // namespace moekit
