#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "bench/shape.h"
#include "cli/program.h"
#include "moekit/device.h"

namespace moekit::cli {

// The options that say which layer to run, where, and for how many tokens.
struct ShapeOptions {
  bench::ShapeRequest shape{};
  std::vector<std::int64_t> tokens = {1, 8, 64, 512};
  std::optional<std::string> device_name{};

  void add_to(const Command& command);
  [[nodiscard]] Device device() const { return device_name ? Device::parse(*device_name) : Device::best(); }
};

}  // namespace moekit::cli
