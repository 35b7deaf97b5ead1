#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "bench/run.h"
#include "bench/shape.h"

namespace moekit::bench {

// In a list of tactics: the plan's own choice, and each tactic of the device.
inline constexpr std::string_view kAutoTactic = "auto";
inline constexpr std::string_view kAllTactics = "all";

// The axes whose product is timed.
struct Search {
  bool backend = false;
  bool tactic = false;
  bool format = false;
  bool parallel = false;
  bool comm = false;

  static Search parse(const std::vector<std::string>& axes);
};

// One point of the format and parallel axes.
struct Variant {
  LayerLabel label;
  // Either the layer, or why there can be none.
  std::optional<Shape> shape{};
  std::string refusal{};
};

// `request.format` may list several, with commas. Throws InvalidInput if no variant has a shape.
std::vector<Variant> variants_of(const ShapeRequest& request, const Search& search);

// Each is a tactic, a back end or kAutoTactic, once. Throws InvalidInput for a name that the device lacks.
std::vector<std::string> tactics_of(const std::vector<std::string>& asked, const Search& search,
                                    const LayerSpec& spec, Device device);

}  // namespace moekit::bench
