#include "bench/trace.h"

#include <cstring>

#include "layer/fail.h"
#include "models/safetensors.h"
#include "moekit/model.h"

namespace moekit::bench {
namespace {

using models::StoredTensor;

std::vector<std::int32_t> integers_of(const StoredTensor& tensor, std::size_t rank, int lowest, int highest) {
  const std::size_t size = size_of(tensor.integer_type());
  if (tensor.shape.size() != rank || tensor.bytes.empty()) {
    tensor.refuse(
        fmt::format("is {}, but must have {} dimensions, none of them empty", tensor.shape_text(), rank));
  }
  std::vector<std::int32_t> values;
  for (std::size_t offset = 0; offset < tensor.bytes.size(); offset += size) {
    std::int64_t value = 0;
    std::memcpy(&value, &tensor.bytes[offset], size);
    if (size == sizeof(std::int32_t)) value = static_cast<std::int32_t>(value);
    if (value < lowest || value > highest) {
      tensor.refuse(fmt::format("holds {}, but its values must be from {} to {}", value, lowest, highest));
    }
    values.push_back(static_cast<std::int32_t>(value));
  }
  return values;
}

}  // namespace

std::vector<TracedLayer> read_trace(const std::string& path) {
  const models::SafetensorsFile file(path);
  if (!file.tensors().contains("trace_version")) fail("{}: is no routing trace from moekit.trace", path);
  std::int64_t stored = 0;
  for (const auto& [name, tensor] : file.tensors())
    stored += std::ssize(tensor.bytes) / size_of(tensor.integer_type());
  if (stored > kMaxTraceIds)
    fail("{}: has {} ids, and the limit for a trace is {}", path, stored, kMaxTraceIds);
  const int version = integers_of(file.at("trace_version"), 1, 0, 1 << 30).front();
  if (version != kTraceFormatVersion) {
    fail("{}: is a trace of version {}, and this moekit reads version {}", path, version,
         kTraceFormatVersion);
  }

  std::vector<TracedLayer> layers;
  // Identity experts have ids too.
  for (const int experts : integers_of(file.at("experts"), 1, 1, 2 * kMaxExperts)) {
    const StoredTensor& tensor = file.at(fmt::format("ids.{}", layers.size()));
    std::vector<std::int32_t> ids = integers_of(tensor, 2, 0, experts - 1);
    layers.push_back({.experts = experts, .top_k = static_cast<int>(tensor.shape[1]), .ids = std::move(ids)});
  }
  return layers;
}

}  // namespace moekit::bench
