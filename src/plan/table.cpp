#include "plan/table.h"

#include <array>
#include <cctype>
#include <iterator>
#include <tuple>

#include "layer/fail.h"
#include "plan/csv.h"
#include "plan/table_aiter.h"

namespace moekit {
namespace {

using namespace std::string_view_literals;

constexpr std::array kHeaderMarks = {"hidden"sv, "inter"sv, "model_dim"sv, "inter_dim"sv};
constexpr std::array kSizeColumns = {"experts"sv, "top_k"sv, "hidden"sv, "inter"sv};
constexpr std::array kRequiredColumns = {"format_version"sv, "device"sv,  "format"sv,  "activation"sv,
                                         "tokens"sv,         "kernel1"sv, "kernel2"sv, "time_us"sv};

std::vector<std::string> table_columns() {
  std::vector<std::string> columns = key_columns();
  columns.insert(columns.begin(), "format_version");
  columns.insert(columns.end(), {"kernel1", "time1_us", "error1", "kernel2", "time2_us", "error2", "time_us",
                                 "error", "tflops", "gb_per_s"});
  return columns;
}

std::string lower_case(std::string lower) {
  for (char& letter : lower) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return lower;
}

DType parse_io_type(std::string_view name) {
  for (const DType type : {DType::bf16, DType::fp16, DType::fp32}) {
    if (name == name_of(type)) return type;
  }
  fail("the type of x and y must be fp32, fp16 or bf16, got '{}'", name);
}

// Names may come in any case, and parameters in any order. Unknown ones stay as they are, whoever wrote them.
LayerKey canonical(LayerKey layer) {
  const auto respell = [](std::string& name, auto spelling_of) {
    try {
      name = spelling_of(lower_case(name));
    } catch (const InvalidInput&) {
    }
  };
  respell(layer.format, [](std::string_view name) { return name_of(parse_format(name)); });
  respell(layer.input_format, [](std::string_view name) { return name_of(parse_input_format(name)); });
  respell(layer.io_type, [](std::string_view name) { return name_of(parse_io_type(name)); });
  respell(layer.activation, [](std::string_view name) { return Activation::parse(name).name(); });
  return layer;
}

LayerKey layer_of(const CsvRow& row) {
  const int experts = row.integer("experts");
  const auto text_or = [&](std::string_view column, std::string_view absent) {
    return std::string(row.text(column).empty() ? absent : row.text(column));
  };
  const std::string format = lower_case(text_or("format", "bf16"));
  return {.experts = experts,
          .total_experts = row.integer("total_experts", experts),
          .top_k = row.integer("top_k"),
          .hidden = row.integer("hidden"),
          .inter = row.integer("inter"),
          .format = text_or("format", "bf16"),
          .input_format = text_or("input_format", "plain"),
          .io_type = text_or("io_type", format == "fp32" || format == "fp16" ? format : "bf16"),
          .activation = text_or("activation", "swiglu"),
          .weight_on_input = row.flag("weight_on_input", false)};
}

TableRow row_of(const CsvRow& row) {
  if (const int version = row.integer("format_version"); version != kTableFormatVersion) {
    fail("{}: the table has format version {}, but this moekit reads version {}", row.place(), version,
         kTableFormatVersion);
  }
  // A row that was cut within its time would look fast.
  if (row.ends_early() && row.text("error").empty()) fail("{}: the row ends early", row.place());
  for (const std::string_view column : {"format", "activation"}) std::ignore = row.required_text(column);
  return {.key = {std::string(row.required_text("device")), layer_of(row), row.integer("tokens")},
          .first = {std::string(row.text("kernel1")), row.number("time1_us"), row.number("error1")},
          .second = {std::string(row.text("kernel2")), row.number("time2_us"), row.number("error2")},
          .time_us = row.required_number("time_us"),
          .error = row.number("error"),
          .tflops = row.number("tflops"),
          .gb_per_s = row.number("gb_per_s")};
}

bool lists(std::span<const std::string> columns, std::string_view name) {
  return std::ranges::any_of(columns, [&](const std::string& column) { return same_column(column, name); });
}

std::string field_of(std::optional<double> value) { return value ? fmt::format("{}", *value) : ""; }

}  // namespace

LayerKey LayerKey::of(const LayerSpec& spec, int total_experts) {
  return {.experts = spec->experts,
          .total_experts = total_experts,
          .top_k = spec->top_k,
          .hidden = spec->hidden,
          .inter = spec->inter,
          .format = std::string(name_of(spec->format)),
          .input_format = std::string(name_of(spec->input_format)),
          .io_type = std::string(name_of(spec.io_type())),
          .activation = spec->activation.name(),
          .weight_on_input = spec->weight_on_input};
}

LayerSpec LayerKey::spec() const {
  const LayerSpec spec({.experts = experts,
                        .top_k = top_k,
                        .hidden = hidden,
                        .inter = inter,
                        .activation = Activation::parse(activation),
                        .format = parse_format(format),
                        .weight_on_input = weight_on_input,
                        .io_type = parse_io_type(io_type),
                        .input_format = parse_input_format(input_format)});
  // Identity experts may double the ids.
  if (total_experts < experts || total_experts > 2 * kMaxExperts) {
    fail("total_experts must be from {} to {}, got {}", experts, 2 * kMaxExperts, total_experts);
  }
  if (top_k > total_experts) fail("top-k, {}, is more than the {} experts", top_k, total_experts);
  return spec;
}

Table parse_table(const std::string& name, std::string_view text) {
  const Csv csv(name, text, kHeaderMarks);
  Table table{.rows = {}, .from_aiter = aiter::wrote(csv)};
  if (!csv.has(table.from_aiter ? "us" : "time_us") && !csv.has("kernel1")) {
    fail("{} has shapes but no times, so it is not a tuning table; `moekit tune --input` reads such files",
         name);
  }
  if (table.from_aiter) {
    csv.require(std::array{"cu_num"sv, "kernelName1"sv, "kernelName2"sv});
  } else {
    csv.require(kRequiredColumns);
    csv.require(kSizeColumns);
  }
  std::vector<std::string> known = table_columns();
  if (table.from_aiter) std::ranges::copy(aiter::translated_columns(), std::back_inserter(known));
  std::vector<std::string> others = csv.header();
  std::erase_if(others, [&](const std::string& column) { return column.empty() || lists(known, column); });

  for (const CsvRow& source : csv.rows()) {
    TableRow& row = table.rows.emplace_back(table.from_aiter ? aiter::row_of(source) : row_of(source));
    row.key.layer = canonical(std::move(row.key.layer));
    row.place = source.place();
    for (const std::string& column : others) row.other_fields.emplace_back(column, source.text(column));
  }
  return table;
}

Table read_table(const std::string& path) { return parse_table(path, read_csv_text(path)); }

std::vector<std::string> key_columns() {
  return {"device", "experts",      "total_experts", "top_k",      "hidden",          "inter",
          "format", "input_format", "io_type",       "activation", "weight_on_input", "tokens"};
}

std::vector<std::string> key_fields(const TableKey& key) {
  using std::to_string;
  const LayerKey& layer = key.layer;
  return {key.device,
          to_string(layer.experts),
          to_string(layer.total_experts),
          to_string(layer.top_k),
          to_string(layer.hidden),
          to_string(layer.inter),
          layer.format,
          layer.input_format,
          layer.io_type,
          layer.activation,
          layer.weight_on_input ? "1" : "0",
          to_string(key.tokens)};
}

std::string table_text(std::span<const TableRow> rows) {
  std::vector<std::string> columns = table_columns();
  for (const TableRow& row : rows) {
    for (const auto& [column, value] : row.other_fields) {
      if (!lists(columns, column)) columns.push_back(column);
    }
  }
  std::string text = csv_line(columns);
  for (const TableRow& row : rows) {
    std::vector<std::string> fields = key_fields(row.key);
    fields.insert(fields.begin(), std::to_string(kTableFormatVersion));
    for (const TableStage* stage : {&row.first, &row.second}) {
      fields.insert(fields.end(), {stage->kernel, field_of(stage->time_us), field_of(stage->error)});
    }
    fields.insert(fields.end(),
                  {field_of(row.time_us), field_of(row.error), field_of(row.tflops), field_of(row.gb_per_s)});
    while (fields.size() < columns.size()) {
      const auto other = std::ranges::find_if(row.other_fields, [&](const auto& field) {
        return same_column(field.first, columns[fields.size()]);
      });
      fields.push_back(other == row.other_fields.end() ? "" : other->second);
    }
    text += csv_line(fields);
  }
  // A table that cannot be read again must not replace one that can.
  require_csv_limits("the resulting table", text);
  return text;
}

std::vector<ListedShape> read_shapes(const std::string& path) {
  const Csv csv(path, read_csv_text(path), kHeaderMarks);
  const bool from_aiter = aiter::wrote(csv);
  if (!from_aiter) csv.require(kSizeColumns);
  const std::string_view tokens = from_aiter ? "token" : "tokens";
  std::vector<ListedShape> shapes;
  for (const CsvRow& row : csv.rows()) {
    shapes.push_back({canonical(from_aiter ? aiter::layer_of(row) : layer_of(row)),
                      row.text(tokens).empty() ? std::nullopt : std::optional(row.integer(tokens)),
                      row.place()});
  }
  if (shapes.empty()) fail("{} has a header, but no shapes", path);
  return shapes;
}

}  // namespace moekit
