#pragma once

#include <string>
#include <vector>

#include "plan/csv.h"
#include "plan/table.h"

// The fused-MoE tables of AMD's AITER, in moekit's terms. A name with no counterpart stays as it is.
namespace moekit::aiter {

// Throws if the file is one of AITER's, but lacks a shape column.
bool wrote(const Csv& csv);
LayerKey layer_of(const CsvRow& row);
// AITER defines errors and bandwidth otherwise, so those columns are not translated.
TableRow row_of(const CsvRow& row);
std::vector<std::string> translated_columns();

}  // namespace moekit::aiter
