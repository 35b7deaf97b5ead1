#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "bench/benchmark.h"
#include "bench/link_model.h"
#include "moekit/plan.h"

namespace moekit::bench {

// The independent uses of the seed.
enum SeedStream : std::uint8_t { kWeights, kRoutings, kInputs };

// Processes that really exchange tokens.
struct RealRanks {
  int count = 1;
  // Those that share this one's device, and so its memory and its cache.
  int on_device = 1;
  std::string transport{};
};

// A request, checked and set against the hardware: what all its rows share.
struct Setting {
  // Throws if the request is invalid.
  explicit Setting(const Request& asked, std::optional<RealRanks> real_ranks = std::nullopt);

  // The rows that a variant has for each token count.
  [[nodiscard]] std::size_t rows_for_each_count() const;
  // Throws Unsupported if the device's memory is too small.
  void require_memory(const Shape& shape, int copies, std::size_t workspace_bytes) const;
  [[nodiscard]] PlanOptions plan_options(const Shape& shape, const Row& row, std::int64_t max_tokens) const;

  // Tells `listener` of the outline, the ceilings and the rows of refused variants. `run_variant` runs the
  // rows of each other one, from its `first`.
  using RunVariant = std::function<void(const Shape& shape, std::vector<Row> rows, std::size_t first)>;
  void run(const Listener& listener, const Settled& settled, const RunVariant& run_variant) const;

  const Request& request;
  std::optional<RealRanks> ranks;
  // Given for an estimate.
  std::optional<Link> link;
  // Empty if one shard is timed alone.
  std::vector<Comm> comms;
  std::vector<Variant> variants;
  Hardware hardware;
  std::vector<std::string> tactics;
  Run outline;

 private:
  void refuse_what_does_not_fit();
  void describe(const Shape& first_shape);
  [[nodiscard]] std::vector<Row> outline_of(const Variant& variant) const;

  Ceilings reused_ceilings_;
};

inline constexpr double kLeastTimeoutS = 60;

}  // namespace moekit::bench
