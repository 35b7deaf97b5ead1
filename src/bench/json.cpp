#include "bench/json.h"

#include <fmt/chrono.h>
#include <json/json.h>

#include <cmath>
#include <ctime>

namespace moekit::bench {
namespace {

Json::Value text_or_null(std::string_view text) {
  return text.empty() ? Json::Value() : Json::Value(std::string(text));
}

Json::Value number_or_null(std::optional<double> number) {
  return number && std::isfinite(*number) ? Json::Value(*number) : Json::Value();
}

Json::Value environment_json(const Hardware& hardware) {
  const Build build = this_build();
  Json::Value json;
  json["moekit"] = build.version;
  json["compiler"] = build.compiler;
  json["cuda"] = text_or_null(build.cuda);
  json["date"] = fmt::format("{:%FT%TZ}", fmt::gmtime(std::time(nullptr)));
  json["device"] = hardware.device.name();
  json["device_name"] = hardware.name;
  json["architecture"] = hardware.architecture;
  json[hardware.device.kind == Device::Kind::cpu ? "threads" : "multiprocessors"] = hardware.units;
  json["memory_bytes"] = Json::UInt64{hardware.memory_bytes};
  json["cache_bytes"] = Json::UInt64{hardware.cache_bytes};
  return json;
}

Json::Value shape_json(const Shape& shape) {
  Json::Value json;
  json["model"] = text_or_null(shape.model);
  json["experts"] = shape.spec->experts;
  json["top_k"] = shape.spec->top_k;
  json["hidden"] = shape.spec->hidden;
  json["inter"] = shape.spec->inter;
  json["tp"] = shape.tp;
  json["ep"] = shape.ep;
  json["layout"] = std::string(shape.layout.name());
  json["bias"] = shape.bias;
  return json;
}

Json::Value method_json(const Method& method) {
  Json::Value json;
  json["seed"] = Json::Int64{method.seed};
  json["hot"] = method.hot_share;
  json["time_ms"] = method.duration_ms;
  json["check_rows"] = Json::Int64{method.checked_rows};
  return json;
}

Json::Value result_json(const LayerSpec& spec, const Result& result) {
  const std::optional<Timing>& timing = result.timing;
  Json::Value json;
  json["tokens"] = Json::Int64{result.tokens};
  json["tactic"] = result.tactic;
  json["status"] = std::string(name_of(result.status));
  json["reason"] = text_or_null(result.reason);
  json["kernel"] = text_or_null(result.kernel);
  json["format"] = std::string(name_of(spec->format));
  json["input_format"] = std::string(name_of(spec->input_format));
  json["io_type"] = std::string(name_of(spec.io_type()));
  json["activation"] = spec->activation.name();
  json["error"] = number_or_null(result.error);
  json["time_us"] = timing ? timing->median_us : Json::Value();
  json["spread"] = timing ? number_or_null(timing->spread) : Json::Value();
  json["replays"] = timing ? timing->replays : 0;
  json["tflops"] = timing ? result.tflops() : Json::Value();
  json["gb_per_s"] = timing ? result.gb_per_s() : Json::Value();
  json["experts_touched"] = result.experts_touched;
  json["flops"] = result.flops;
  json["bytes"] = result.bytes;
  json["weight_copies"] = result.weight_copies;
  json["cold"] = result.cold;
  return json;
}

}  // namespace

std::string results_json(const Benchmark& benchmark, std::span<const Result> results) {
  const Request& request = benchmark.request();
  Json::Value json;
  json["format_version"] = kResultsFormatVersion;
  json["complete"] = results.size() == benchmark.result_count();
  json["environment"] = environment_json(benchmark.hardware());
  json["shape"] = shape_json(request.shape);
  json["method"] = method_json(request.method);
  json["results"] = Json::arrayValue;
  for (const Result& result : results) json["results"].append(result_json(request.shape.spec, result));

  Json::StreamWriterBuilder writer;
  writer["indentation"] = "  ";
  writer["precision"] = 15;
  return Json::writeString(writer, json) + '\n';
}

}  // namespace moekit::bench
