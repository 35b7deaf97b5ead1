#include "bench/results_csv.h"

#include <array>

#include "bench/json.h"
#include "plan/csv.h"

namespace moekit::bench {
namespace {

// Keys of the JSON. A row's own value comes before that of the run.
constexpr std::array kColumns = {
    "format_version", "device_name", "model",      "experts",     "top_k",
    "hidden",         "inter",       "tp",         "ep",          "format",
    "input_format",   "io_type",     "group_size", "zero_points", "activation",
    "layout",         "bias",        "routing",    "launch",      "tokens",
    "tactic",         "status",      "reason",     "kernel",      "tuned",
    "rank",           "time_us",     "spread",     "replays",     "tflops",
    "gb_per_s",       "floor_us",    "share",      "bound",       "experts_touched",
    "flops",          "bytes",       "error",      "cold",        "stages",
    "batch_invariant"};
constexpr std::array kExchangeColumns = {"comm",          "estimate",        "ranks",         "transport",
                                         "link_gb_per_s", "link_latency_us", "exchange_bytes"};

}  // namespace

std::string csv_text(const Run& run) {
  Json::Value json = to_json(run);
  std::vector<std::string> columns(kColumns.begin(), kColumns.end());
  if (run.exchanges_tokens()) columns.insert(columns.end(), kExchangeColumns.begin(), kExchangeColumns.end());
  std::string text = csv_line(columns);
  auto row = run.rows.begin();
  for (Json::Value& entry : json["results"]) {
    entry["format_version"] = format_version(run.exchanges_tokens());
    entry["stages"] = stages_label(*row++);
    std::vector<std::string> fields;
    fields.reserve(columns.size());
    for (const std::string& column : columns) {
      fields.push_back(printable(
          entry.get(column, run.shape.get(column, run.method.get(column, run.environment[column])))));
    }
    text += csv_line(fields);
  }
  return text;
}

}  // namespace moekit::bench
