#include "bench/run.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>

namespace moekit::bench {

bool Run::has_estimates() const { return std::ranges::any_of(rows, &Row::estimate); }

std::optional<Roofline> Run::roofline(const Row& row) const {
  const auto rate = ceilings.tflops.find(row.gemm_type);
  if (!row.timing || !ceilings.read_gb_per_s || rate == ceilings.tflops.end()) return std::nullopt;
  const double reading_us = row.bytes / *ceilings.read_gb_per_s / 1e3;
  const double multiplying_us = row.flops / rate->second / 1e6;
  const double floor_us = std::max(reading_us, multiplying_us);
  return Roofline{floor_us, floor_us / row.timing->median_us, reading_us >= multiplying_us};
}

std::vector<std::vector<const Row*>> Run::rankings() const {
  std::map<std::int64_t, std::vector<const Row*>> by_tokens;
  for (const Row& row : rows) {
    if (row.timing) by_tokens[row.tokens].push_back(&row);
  }
  std::vector<std::vector<const Row*>> ranked;
  for (auto& [tokens, timed] : by_tokens) {
    std::ranges::stable_sort(timed, {}, [](const Row* row) { return row->timing->median_us; });
    ranked.push_back(std::move(timed));
  }
  return ranked;
}

std::string Run::variant_of(const Row& row) const {
  const auto varies = [&](auto member) {
    return std::ranges::any_of(rows,
                               [&](const Row& other) { return other.layer.*member != row.layer.*member; });
  };
  std::vector<std::string> parts;
  if (varies(&LayerLabel::format)) parts.push_back(row.layer.format);
  if (varies(&LayerLabel::tp)) parts.push_back(fmt::format("TP {} EP {}", row.layer.tp, row.layer.ep));
  if (!row.layer.comm.empty()) parts.push_back(row.layer.comm);
  if (row.estimate) parts.emplace_back("estimate");
  return fmt::format("{}", fmt::join(parts, ", "));
}

std::string kernel_label(const Row& row) {
  if (row.kernel.empty()) return row.tactic;
  return row.kernel.starts_with(row.tactic + ' ') || row.kernel == row.tactic
             ? row.kernel
             : fmt::format("{} ({})", row.kernel, row.tactic);
}

std::string tuning_label(const Row& row) { return row.origin == "cost_model" ? "untuned" : row.origin; }

std::string stages_label(const Row& row) {
  std::vector<std::string> parts;
  for (const Stage& stage : row.stages) parts.push_back(fmt::format("{} {:.1f}", stage.name, stage.time_us));
  return fmt::format("{}", fmt::join(parts, ", "));
}

std::string printable(const Json::Value& value) {
  std::string text = value.type() == Json::realValue ? fmt::format("{}", value.asDouble()) : value.asString();
  std::ranges::replace_if(
      text, [](unsigned char letter) { return letter < ' ' || letter == 0x7F; }, ' ');
  return text;
}

}  // namespace moekit::bench
