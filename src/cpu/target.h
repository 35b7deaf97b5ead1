#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

namespace moekit::cpu {

// A set of vector instructions. The baseline is what every processor of the architecture has.
enum class Target : std::uint8_t { avx512, avx2, baseline };

// One value for each Target, in its order.
template <typename T>
using PerTarget = std::array<T, 3>;

// The targets of this architecture, fastest first.
std::vector<Target> all_targets();
std::string_view name_of(Target target);
// Why this build on this processor cannot use `target`, or nothing if it can.
std::optional<std::string_view> why_unavailable(Target target);
Target best_target();

}  // namespace moekit::cpu
