#include "bench/request.h"

#include <fmt/chrono.h>

#include <ctime>
#include <limits>

#include "layer/check.h"
#include "layer/fail.h"

namespace moekit::bench {
namespace {

constexpr std::int64_t kMaxTokens = 1 << 22;
constexpr std::int64_t kMaxTokenCounts = 256;
constexpr std::int64_t kMaxCheckedRows = 4096;
constexpr std::int64_t kMaxThreads = 1024;
constexpr double kMaxDurationMs = 600'000;
constexpr double kMaxTimeoutS = 1e6;

template <typename T>
Json::Value value_or_null(const std::optional<T>& value) {
  return value ? Json::Value(*value) : Json::Value();
}

Json::Value environment_json(const Hardware& hardware) {
  const Build build = this_build();
  Json::Value json;
  json["description"] = hardware.describe();
  json["moekit"] = build.version;
  json["compiler"] = build.compiler;
  json["cuda"] = build.cuda.empty() ? Json::Value() : build.cuda;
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
  json["description"] = shape.describe();
  json["model"] = shape.model.empty() ? Json::Value() : shape.model;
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

Json::Value method_json(const Method& method, Device device) {
  const RoutingRequest& routing = method.routing.request();
  const bool graph = device.kind == Device::Kind::cuda && !method.eager;
  Json::Value json;
  json["description"] =
      fmt::format("{}, {}{}", method.routing.describe(), graph ? "CUDA graph" : "eager calls",
                  method.batch_invariant ? ", batch-invariant" : "");
  json["launch"] = graph ? "graph" : "eager";
  // Absent otherwise, as in older files, so that those compare without a warning.
  if (method.batch_invariant) json["batch_invariant"] = true;
  json["seed"] = Json::Int64{method.seed};
  json["routing"] = routing.kind.value();
  json["hot"] = routing.hot.value_or(0);
  json["zipf"] = value_or_null(routing.zipf);
  json["trace"] = value_or_null(routing.trace);
  json["trace_layer"] = value_or_null(routing.trace_layer);
  json["busiest_shard"] = routing.busiest_shard;
  json["time_ms"] = method.duration_ms;
  json["check_rows"] = Json::Int64{method.checked_rows};
  return json;
}

}  // namespace

void validate(const Request& request) {
  check_range("the number of token counts", std::ssize(request.tokens), 1, kMaxTokenCounts);
  for (const std::int64_t tokens : request.tokens) check_range("--tokens", tokens, 1, kMaxTokens);
  const Method& method = request.method;
  check_range("--seed", method.seed, 0, std::numeric_limits<std::int64_t>::max());
  check_range("--check-rows", method.checked_rows, 2, kMaxCheckedRows);
  check_range("--threads", method.threads, 0, kMaxThreads);
  if (!(method.duration_ms > 0 && method.duration_ms <= kMaxDurationMs)) {
    fail("--time-ms must be above 0 and at most {}, got {}", kMaxDurationMs, method.duration_ms);
  }
  if (const auto timeout = method.timeout_s;
      timeout && !(*timeout > method.duration_ms / 1e3 && *timeout <= kMaxTimeoutS)) {
    fail("--timeout must be longer than --time-ms and at most {} s, got {}", kMaxTimeoutS, *timeout);
  }
}

Run describe_run(const Shape& shape, const Hardware& hardware, const Method& method) {
  return {.environment = environment_json(hardware),
          .shape = shape_json(shape),
          .method = method_json(method, hardware.device)};
}

}  // namespace moekit::bench
