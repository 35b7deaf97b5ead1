#include "plan/table_review.h"

#include <fmt/core.h>

#include <cmath>
#include <map>
#include <tuple>

#include "moekit/error.h"
#include "plan/backends.h"
#include "plan/devices.h"

namespace moekit {
namespace {

bool has_kernel(Device::Kind kind, std::string_view name) {
  for (const Backend* backend : backends_for(kind)) {
    for (const std::string& tactic : backend->tactics()) {
      if (name == fmt::format("{}.{}", backend->name(), tactic)) return true;
    }
  }
  return false;
}

// The kind of the row's device, if this build has all the kernels that there are for it. A build for another
// processor has other CPU kernels.
std::optional<Device::Kind> judged_kind(const TableRow& row) {
  if (row.key.device == device_model(Device::cpu()) || has_kernel(Device::Kind::cpu, row.first.kernel)) {
    return Device::Kind::cpu;
  }
  for (const Backend* backend : backends_for(Device::Kind::cuda)) {
    if (row.key.device.starts_with("NVIDIA") || row.first.kernel.starts_with(backend->name())) {
      return Device::Kind::cuda;
    }
  }
  return std::nullopt;
}

}  // namespace

std::optional<std::string> why_stale(const TableRow& row) {
  if (!(row.time_us > 0 && std::isfinite(row.time_us))) {
    return fmt::format("its time, {}, marks a failure", row.time_us);
  }
  const std::optional<Device::Kind> kind = judged_kind(row);
  if (!kind) return std::nullopt;
  for (const std::string& kernel : {row.first.kernel, row.second.kernel}) {
    if (!has_kernel(*kind, kernel)) return fmt::format("there is no kernel '{}'", kernel);
  }
  if (row.first.kernel != row.second.kernel) {
    return fmt::format("no tactic pairs {} with {}", row.first.kernel, row.second.kernel);
  }
  if (row.key.tokens != bucket_tokens(bucket_index(row.key.tokens))) {
    return fmt::format("{} tokens is not a power of two up to {}", row.key.tokens,
                       bucket_tokens(kBucketCount - 1));
  }
  try {
    std::ignore = row.key.layer.spec();
  } catch (const InvalidInput& error) {
    return error.what();
  }
  return std::nullopt;
}

TableReview review_rows(std::span<const TableRow> rows) {
  TableReview review;
  std::map<TableKey, std::vector<std::size_t>> by_key;
  for (std::size_t index = 0; index < rows.size(); ++index) {
    if (std::optional<std::string> reason = why_stale(rows[index])) {
      review.stale.push_back({index, std::move(*reason)});
      continue;
    }
    review.unjudged += judged_kind(rows[index]) ? 0 : 1;
    by_key[rows[index].key].push_back(index);
  }
  for (const auto& [key, rivals] : by_key) {
    const std::size_t winner =
        std::ranges::min(rivals, {}, [&](std::size_t index) { return rows[index].time_us; });
    review.winners.push_back(winner);
    for (const std::size_t index : rivals) {
      if (index == winner) continue;
      review.duplicates.push_back(
          {index, fmt::format("{} has the same key, and wins with {} us against {}", rows[winner].place,
                              rows[winner].time_us, rows[index].time_us)});
    }
  }
  return review;
}

}  // namespace moekit
