#include <fmt/core.h>

#include "bench/environment.h"
#include "cli/commands.h"
#include "moekit/plan.h"

namespace moekit::cli {
namespace {

// A tactic takes a format if it does so with any kind of input. It may still refuse other sizes, which
// `bench --tactic all` tells.
std::vector<TacticInfo> tactics_for(Format format, Device device) {
  std::vector<TacticInfo> tactics;
  for (const InputFormat input : input_formats_for(format)) {
    const LayerSpec layer(
        {.experts = 64, .top_k = 8, .hidden = 2048, .inter = 1024, .format = format, .input_format = input});
    const std::vector<TacticInfo> with_input = list_tactics(layer, device);
    if (tactics.empty()) tactics = with_input;
    for (std::size_t index = 0; index < tactics.size(); ++index) {
      if (!with_input[index].refusal) tactics[index].refusal.reset();
    }
  }
  return tactics;
}

void print_tactics(Device device) {
  struct Support {
    std::string tactic;
    std::string formats;
    std::string refusal;
  };
  std::vector<Support> rows;
  for (const Format format : all_formats()) {
    const std::vector<TacticInfo> tactics = tactics_for(format, device);
    rows.resize(tactics.size());
    for (std::size_t index = 0; index < tactics.size(); ++index) {
      rows[index].tactic = tactics[index].name;
      if (const auto& refusal = tactics[index].refusal) {
        rows[index].refusal = *refusal;
      } else {
        rows[index].formats += fmt::format(" {}", name_of(format));
      }
    }
  }
  for (const Support& row : rows) {
    fmt::print("  {:<20}{}\n", row.tactic, row.formats.empty() ? " cannot run: " + row.refusal : row.formats);
  }
}

ExitCode run() {
  const bench::Build build = bench::this_build();
  fmt::print("moekit {}, built with {} and {}\n", build.version, build.compiler,
             build.cuda.empty() ? "without CUDA" : "CUDA " + build.cuda);
  const std::vector<Device> devices = bench::all_devices();
  for (const Device device : devices) {
    fmt::print("\n{}\n", bench::hardware_of(device).describe());
    if (const auto reason = why_unavailable(device)) {
      fmt::print("  cannot be used: {}\n", *reason);
    } else {
      print_tactics(device);
    }
  }
  if (devices.size() == 1) fmt::print("\ncuda: {}\n", why_unavailable(Device::cuda()).value_or(""));
  return ExitCode::done;
}

}  // namespace

void add_info(Program& program) { program.add("info", "Show the build, the devices and their tactics", run); }

}  // namespace moekit::cli
