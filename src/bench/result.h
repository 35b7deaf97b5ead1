#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "bench/stages.h"
#include "bench/timing.h"

namespace moekit::bench {

enum class Status : std::uint8_t {
  ok,
  // The tactic cannot run this layer here.
  skipped,
  // It gave a wrong output, or the device reported an error.
  failed,
};

constexpr std::string_view name_of(Status status) {
  if (status == Status::ok) return "ok";
  return status == Status::skipped ? "skipped" : "failed";
}

// One tactic at one token count.
struct Result {
  std::int64_t tokens = 0;
  // What was asked for, and what ran.
  std::string tactic{};
  std::string kernel{};
  Status status = Status::ok;
  std::string reason{};
  // The worst checked row's relative error.
  std::optional<double> error{};
  // Of one call. Only a result that is ok has it.
  std::optional<Timing> timing{};
  // If they were asked for, either the stages or why there are none.
  std::vector<Stage> stages{};
  std::string no_stages{};

  // The average call's work, and the weights that it rotated through: see Schedule.
  double experts_touched = 0;
  double flops = 0;
  double bytes = 0;
  int weight_copies = 1;
  bool cold = true;

  [[nodiscard]] double tflops() const { return flops / timing.value().median_us / 1e6; }
  [[nodiscard]] double gb_per_s() const { return bytes / timing.value().median_us / 1e3; }
};

}  // namespace moekit::bench
