// Stands in for the tuning tables, whose reader needs libcsv. The kernels' tests use no table.
#include "plan/table_lookup.h"
#include "plan/table_review.h"

namespace moekit {

BucketRows look_up(const LayerSpec& /*spec*/, Device /*device*/, const PlanOptions& /*options*/) {
  return {};
}

std::optional<std::string> why_stale(const TableRow& /*row*/) { return std::nullopt; }

}  // namespace moekit
