#pragma once

#include <string_view>
#include <vector>

#include "layer/arena.h"
#include "parallel/row_ops.h"

namespace moekit::parallel {

// The settings of either exchange, checked.
struct ExchangeSettings {
  bool gathers = false;
  std::optional<std::int64_t> capacity{};
  int chunks = 1;
  bool fp8 = false;
  // The type in which terms travel.
  DType term_type{};

  ExchangeSettings(const Exchange& exchange, DType io_type);
};

// Takes one rank's tokens to the shards that serve them, and their terms back.
class TokenExchange {
 public:
  // Makes the shard's plan for as many rows as may come.
  TokenExchange(const LayerSpec& whole, const Shard& shard, Transport& transport, Device device,
                const ParallelOptions& options);

  [[nodiscard]] std::size_t workspace_bytes() const;
  std::string_view run(const ExpertWeights& weights, const Batch& batch, const Execution& execution);

 private:
  // The workspace. The first four are [chunks, groups or ranks, room], in rows.
  struct Buffers {
    std::byte* sent;
    std::byte* received;
    std::byte* terms;
    std::byte* returned;
    // [ranks, room], if the tokens or the terms travel in another type.
    std::byte* converted;
    void* shard_workspace;
    // Its headers are followed by those that arrive.
    Routes routes;
  };

  class Call;

  [[nodiscard]] Buffers lay_out(Arena& arena) const;
  [[nodiscard]] std::size_t converted_bytes() const;
  [[nodiscard]] int ranks() const { return transport_.members.size; }

  LayerSpec whole_;
  Transport& transport_;
  Device device_;
  ExchangeSettings settings_;
  int number_;
  std::int64_t max_tokens_;
  Routes routes_;
  MessageRow message_;
  Plan plan_;
  // On the host: what this rank sends to each rank, then what it gets from each.
  std::vector<Header> headers_;
  std::vector<Extent> out_;
  std::vector<Extent> in_;
};

}  // namespace moekit::parallel
