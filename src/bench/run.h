#pragma once

#include <json/value.h>

#include <optional>
#include <string>
#include <vector>

#include "bench/ceilings.h"
#include "bench/result.h"

// What a benchmark found, as it is printed, saved and read again.
namespace moekit::bench {

// What a search may vary. Of a layer that cannot exist, only the format, tp and ep are known.
struct LayerLabel {
  std::string format{};
  std::string input_format{};
  std::string io_type{};
  std::string activation{};
  // A number, "row", or empty.
  std::string group_size{};
  bool zero_points = false;
  int experts = 0;
  int inter = 0;
  int tp = 1;
  int ep = 1;
  // The exchange between the ranks, or empty for one shard alone.
  std::string comm{};

  bool operator==(const LayerLabel&) const = default;
};

struct Row : Result {
  LayerLabel layer{};
  // Who chose the kernel: see TacticOrigin.
  std::string origin{};
  // The ceiling that its FLOPs are set against.
  std::string gemm_type{};
  // Its time is a measured shard's, plus a model of the exchange.
  bool estimate = false;
  // What the busiest rank exchanges with the others in a call.
  std::optional<double> exchange_bytes{};
};

struct Roofline {
  // The least time that the ceilings allow.
  double floor_us = 0;
  double share = 0;
  bool memory_bound = false;
};

struct Run {
  // Objects of plain values, each with a `description`. docs/bench.md lists their keys.
  Json::Value environment{};
  Json::Value shape{};
  Json::Value method{};
  Ceilings ceilings{};
  std::vector<Row> rows{};
  bool complete = false;

  // On real ranks, or in an estimate.
  [[nodiscard]] bool exchanges_tokens() const { return method.isMember("ranks"); }
  [[nodiscard]] bool has_estimates() const;
  // Nothing for a row with no time, or whose ceilings are absent.
  [[nodiscard]] std::optional<Roofline> roofline(const Row& row) const;
  // The rows with a time, fastest first, for each token count in rising order.
  [[nodiscard]] std::vector<std::vector<const Row*>> rankings() const;
  // What tells the row's layer from the others, as "mxfp4, TP 4 EP 2". Any exchange, and that it is an
  // estimate, are always there.
  [[nodiscard]] std::string variant_of(const Row& row) const;
};

// The kernel that ran, marked if it was the plan's choice, or else the tactic that was asked for.
std::string kernel_label(const Row& row);
// "tuned", "untuned" or "forced"; empty if nothing ran.
std::string tuning_label(const Row& row);
// As "sort 2.1, gemm 1 30.5".
std::string stages_label(const Row& row);
// A plain value as text, with a space for each control character.
std::string printable(const Json::Value& value);

}  // namespace moekit::bench
