#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "moekit/parallel.h"

namespace moekit::bench {

// One point of the comm axis: an exchange, whatever the token count.
struct Comm {
  bool gathers = false;
  bool fp8 = false;
  int chunks = 1;
  // Its capacity is the most tokens that a rank has.
  bool fixed = false;

  // Reads "all_gather" or "all_to_all", then any of ":fp8", ":chunks=N" and ":fixed".
  static Comm parse(const std::string& text);
  [[nodiscard]] std::string name() const;
  [[nodiscard]] Exchange exchange(std::int64_t most_tokens) const;
  bool operator==(const Comm&) const = default;
};

// How ranks exchange tokens, as a user asks for it.
struct CommRequest {
  std::vector<std::string> names{};
  // For real ranks: "mpi" or "nccl".
  std::optional<std::string> transport{};
  // For estimates.
  std::optional<double> link_gb_per_s{};
  std::optional<double> link_latency_us{};

  [[nodiscard]] bool has_link() const { return link_gb_per_s || link_latency_us; }
};

// Those that are named, or else the whole axis if it is searched, or else a plain all-to-all.
std::vector<Comm> comms_of(const CommRequest& request, bool searched, bool estimated);

}  // namespace moekit::bench
