#include "bench/json.h"

#include <json/writer.h>

#include <cmath>
#include <limits>

#include "layer/fail.h"

namespace moekit::bench {
namespace {

using models::JsonField;

constexpr int kMaxInt = std::numeric_limits<int>::max();

Json::Value text_or_null(std::string_view text) {
  return text.empty() ? Json::Value() : Json::Value(std::string(text));
}

Json::Value number_or_null(std::optional<double> number) {
  return number && std::isfinite(*number) ? Json::Value(*number) : Json::Value();
}

Json::Value size_or_null(int size) { return size > 0 ? Json::Value(size) : Json::Value(); }

std::string text_of(const JsonField& field) { return printable(field.text_or("")); }

// The bounds keep every ratio of two such numbers finite.
double amount_of(const JsonField& field, bool may_be_zero = true) {
  const double value = field.value().isNumeric() ? field.value().asDouble() : -1;
  if (value <= 1e30 && value >= (may_be_zero ? 0 : 1e-30)) return value;
  field.must_be(may_be_zero ? "a number from 0 to 1e30" : "a number above 0, up to 1e30");
}

std::optional<double> amount_if_given(const JsonField& field, bool may_be_zero = true) {
  return field.given() ? std::optional(amount_of(field, may_be_zero)) : std::nullopt;
}

Json::Value plain_values_of(const JsonField& section) {
  if (!section.given()) section.must_be("an object");
  Json::Value values = Json::objectValue;
  for (const std::string& key : section.keys()) {
    const Json::Value& value = section[key].value();
    if (!value.isArray() && !value.isObject()) values[printable(key)] = value;
  }
  return values;
}

LayerLabel parse_layer(const JsonField& json) {
  return {.format = printable(json["format"].text()),
          .input_format = text_of(json["input_format"]),
          .io_type = text_of(json["io_type"]),
          .activation = text_of(json["activation"]),
          .group_size = text_of(json["group_size"]),
          .zero_points = json["zero_points"].flag_or(false),
          .experts = json["experts"].integer_or(0, 1, kMaxInt),
          .inter = json["inter"].integer_or(0, 1, kMaxInt),
          .tp = json["tp"].integer(1, kMaxInt),
          .ep = json["ep"].integer(1, kMaxInt),
          .comm = text_of(json["comm"])};
}

// What the rows of every benchmark have.
Row parse_outcome(const JsonField& json) {
  Row row;
  row.tokens = json["tokens"].integer(1, kMaxInt);
  row.tactic = printable(json["tactic"].text());
  row.status = static_cast<Status>(json["status"].choice({"ok", "skipped", "failed"}));
  row.reason = text_of(json["reason"]);
  row.kernel = text_of(json["kernel"]);
  if (row.status == Status::ok) {
    row.timing = {.median_us = amount_of(json["time_us"], false),
                  .spread = amount_if_given(json["spread"]),
                  .replays = json["replays"].integer(1, kMaxInt)};
  }
  return row;
}

Row parse_training_row(const JsonField& json) {
  Row row = parse_outcome(json);
  row.layer.format = printable(json["format"].text());
  return row;
}

}  // namespace

Json::Value to_json(const Ceilings& ceilings) {
  Json::Value json;
  json["read_gb_per_s"] = number_or_null(ceilings.read_gb_per_s);
  json["tflops"] = Json::objectValue;
  for (const auto& [type, rate] : ceilings.tflops) json["tflops"][type] = rate;
  json["missing"] = text_or_null(ceilings.missing);
  return json;
}

Ceilings parse_ceilings(const JsonField& json) {
  Ceilings ceilings{.read_gb_per_s = amount_if_given(json["read_gb_per_s"], false),
                    .missing = text_of(json["missing"])};
  for (const std::string& type : json["tflops"].keys())
    ceilings.tflops[printable(type)] = amount_of(json["tflops"][type], false);
  return ceilings;
}

Json::Value to_json(const Row& row) {
  const std::optional<Timing>& timing = row.timing;
  Json::Value json;
  json["tokens"] = Json::Int64{row.tokens};
  json["tactic"] = row.tactic;
  json["status"] = std::string(name_of(row.status));
  json["reason"] = text_or_null(row.reason);
  json["kernel"] = text_or_null(row.kernel);
  json["origin"] = text_or_null(row.origin);
  json["tuned"] = row.origin.empty() ? Json::Value() : row.origin == "tuned";
  json["format"] = row.layer.format;
  json["input_format"] = text_or_null(row.layer.input_format);
  json["io_type"] = text_or_null(row.layer.io_type);
  json["activation"] = text_or_null(row.layer.activation);
  json["group_size"] = text_or_null(row.layer.group_size);
  json["zero_points"] = row.layer.zero_points;
  json["experts"] = size_or_null(row.layer.experts);
  json["inter"] = size_or_null(row.layer.inter);
  json["tp"] = row.layer.tp;
  json["ep"] = row.layer.ep;
  json["error"] = number_or_null(row.error);
  json["time_us"] = timing ? timing->median_us : Json::Value();
  json["spread"] = timing ? number_or_null(timing->spread) : Json::Value();
  json["replays"] = timing ? timing->replays : 0;
  json["stages"] = Json::arrayValue;
  for (const Stage& stage : row.stages) {
    Json::Value& entry = json["stages"].append(Json::objectValue);
    entry["name"] = stage.name;
    entry["time_us"] = stage.time_us;
  }
  json["no_stages"] = text_or_null(row.no_stages);
  json["tflops"] = timing ? row.tflops() : Json::Value();
  json["gb_per_s"] = timing ? row.gb_per_s() : Json::Value();
  json["gemm_type"] = text_or_null(row.gemm_type);
  json["experts_touched"] = row.experts_touched;
  json["flops"] = row.flops;
  json["bytes"] = row.bytes;
  json["weight_copies"] = row.weight_copies;
  json["cold"] = row.cold;
  if (row.layer.comm.empty()) return json;
  json["comm"] = row.layer.comm;
  json["estimate"] = row.estimate;
  json["exchange_bytes"] = number_or_null(row.exchange_bytes);
  return json;
}

Row parse_row(const JsonField& json) {
  Row row = parse_outcome(json);
  row.origin = text_of(json["origin"]);
  row.layer = parse_layer(json);
  row.error = amount_if_given(json["error"]);
  for (const JsonField& stage : json["stages"].list())
    row.stages.push_back({text_of(stage["name"]), amount_of(stage["time_us"])});
  row.no_stages = text_of(json["no_stages"]);
  row.gemm_type = text_of(json["gemm_type"]);
  row.experts_touched = amount_of(json["experts_touched"]);
  row.flops = amount_of(json["flops"]);
  row.bytes = amount_of(json["bytes"], row.status != Status::ok);
  row.weight_copies = json["weight_copies"].integer(1, kMaxInt);
  row.cold = json["cold"].flag();
  row.estimate = !row.layer.comm.empty() && json["estimate"].flag();
  row.exchange_bytes = amount_if_given(json["exchange_bytes"]);
  return row;
}

Json::Value to_json(const Run& run) {
  Json::Value json;
  json["format_version"] = format_version(run.exchanges_tokens());
  json["complete"] = run.complete;
  json["environment"] = run.environment;
  json["shape"] = run.shape;
  json["method"] = run.method;
  json["ceilings"] = to_json(run.ceilings);
  Json::Value& results = json["results"] = Json::arrayValue;
  for (const Row& row : run.rows) {
    Json::Value& entry = results.append(to_json(row));
    const std::optional<Roofline> roofline = run.roofline(row);
    entry["floor_us"] = roofline ? roofline->floor_us : Json::Value();
    entry["share"] = roofline ? roofline->share : Json::Value();
    entry["bound"] = roofline ? (roofline->memory_bound ? "memory" : "compute") : Json::Value();
    entry["rank"] = Json::Value();
  }
  for (const std::vector<const Row*>& ranking : run.rankings()) {
    int rank = 0;
    for (const Row* row : ranking) results[static_cast<int>(row - run.rows.data())]["rank"] = ++rank;
  }
  return json;
}

Run parse_run(const JsonField& json) {
  if (!json["format_version"].given())
    fail("{}: is not from `moekit bench --json`: it has no format_version", json.source());
  const bool exchanges_tokens = json["method"].value().isObject() && json["method"]["ranks"].given();
  if (const std::int64_t version = json["format_version"].count();
      version != format_version(exchanges_tokens)) {
    fail("{}: has format version {}, and this moekit reads version {}, or {} for a run with an exchange",
         json.source(), version, format_version(false), format_version(true));
  }
  Run run{.environment = plain_values_of(json["environment"]),
          .shape = plain_values_of(json["shape"]),
          .method = plain_values_of(json["method"]),
          .ceilings = parse_ceilings(json["ceilings"]),
          .complete = json["complete"].flag()};
  const bool is_training = json["shape"]["workload"].given();
  for (const JsonField& row : json["results"].list())
    run.rows.push_back(is_training ? parse_training_row(row) : parse_row(row));
  return run;
}

Run read_run(const std::string& path) {
  return parse_run(JsonField::read(path, kMaxResultsBytes, {.list_items = kMaxResultsRows}));
}

std::string json_text(const Json::Value& json) {
  Json::StreamWriterBuilder writer;
  writer["indentation"] = "  ";
  writer["precision"] = 15;
  return Json::writeString(writer, json) + '\n';
}

}  // namespace moekit::bench
