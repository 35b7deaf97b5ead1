#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace moekit::bench {

inline constexpr int kTraceFormatVersion = 1;
inline constexpr std::int64_t kMaxTraceIds = std::int64_t{1} << 28;

// The experts that a real model's tokens chose in one MoE layer.
struct TracedLayer {
  int experts = 0;
  int top_k = 0;
  // [tokens, top_k], with at least one token.
  std::vector<std::int32_t> ids{};

  [[nodiscard]] std::int64_t tokens() const { return std::ssize(ids) / top_k; }
};

// Reads what `moekit.trace` saves. There is at least one layer.
std::vector<TracedLayer> read_trace(const std::string& path);

}  // namespace moekit::bench
