#include <fmt/core.h>

#include <utility>

#include "cuda/api.h"
#include "cuda/backends.h"
#include "cuda/counters.h"
#include "cuda/executor.h"
#include "cuda/launch.h"
#include "cuda/runtime.h"
#include "cuda/sm90/arguments.h"
#include "cuda/sm90/tensor_map.h"

namespace moekit::cuda {
namespace sm90 {
namespace {

template <std::size_t... kTactics>
constexpr auto launchers(std::index_sequence<kTactics...> /*tactics*/) {
  return std::array{&launch<kTactics>...};
}
constexpr std::array kLaunchers = launchers(std::make_index_sequence<kShapes.size()>());

bool is_transposed(const Gemm& gemm) { return gemm.layout != WeightLayout::rows; }

bool has_transposed(const ExpertWeights& weights) {
  return layout_of(weights.gate.weight, weights.up.weight) != WeightLayout::rows ||
         layout_of({}, weights.down.weight) != WeightLayout::rows;
}

class Sm90Executor final : public GpuExecutor {
 public:
  Sm90Executor(const LayerSpec& spec, Device device, std::int64_t chunk_tokens)
      : GpuExecutor(spec, device),
        multiprocessors_(device_info(device.index).multiprocessors),
        counters_(device.index, kProgressOffset + most_token_tiles(spec->experts, chunk_tokens * spec->top_k,
                                                                   kTileRowStep)) {}

  [[nodiscard]] Refusal refusal(int tactic, const ExpertWeights& weights, const Batch& batch) const override {
    if (const Refusal reason = tensor_core_refusal(weights, batch)) return reason;
    if (kShapes.at(tactic).half_rows() < 64 && has_transposed(weights)) {
      return "its tiles are narrower than a line of transposed weights";
    }
    return std::nullopt;
  }

  [[nodiscard]] int preferred_tactic(const ExpertWeights& weights, const Batch& batch) const override {
    const double rows = rows_per_expert(batch);
    if (rows <= 8 && !has_transposed(weights)) return kStreamNarrow;
    if (rows <= 20) return kStream;
    return rows <= 170 ? kPingPong : kWide;
  }

 private:
  // Keeps the ticket counter on a cache line of its own.
  static constexpr int kProgressOffset = 32;

  [[nodiscard]] int tile_rows(int tactic) const override { return kShapes.at(tactic).tokens; }
  [[nodiscard]] bool sorts_for_itself(int tactic, int slots) const override {
    return slots <= kShapes.at(tactic).own_sort_slots;
  }

  void multiply(int tactic, const LayerGemms& gemms, void* stream) const override {
    const Shape& shape = kShapes.at(tactic);
    KernelArguments arguments{.gemms = {gemms.first, gemms.second},
                              .slots = gemms.slots,
                              .tiles = gemms.tiles,
                              .band = shape.band,
                              .next_ticket = counters_.data()};
    for (int index = 0; index < 2; ++index) {
      const Gemm& gemm = arguments.gemms.at(index);
      auto& maps = arguments.maps.at(index);
      maps[0] = weight_map(gemm, 0, shape.half_rows());
      maps[1] = gemm.loads_two_matrices() ? weight_map(gemm, 1, shape.half_rows()) : maps[0];
    }
    const auto run_gemms = [&](int first_tiles, int second_tiles, bool transposed) {
      arguments.weight_tiles = {first_tiles, second_tiles};
      const std::int64_t pieces = std::int64_t{gemms.tiles.capacity} * (first_tiles + second_tiles);
      kLaunchers.at(tactic)({spec().io_type(), transposed}, arguments,
                            static_cast<int>(std::min<std::int64_t>(pieces, multiprocessors_)), stream);
    };
    const int first_tiles = gemms.first.weight_tiles(shape.weight_rows());
    const int second_tiles = gemms.second.weight_tiles(shape.weight_rows());
    if (is_transposed(gemms.first) == is_transposed(gemms.second)) {
      arguments.progress = counters_.data() + kProgressOffset;
      run_gemms(first_tiles, second_tiles, is_transposed(gemms.first));
    } else {
      run_gemms(first_tiles, 0, is_transposed(gemms.first));
      run_gemms(0, second_tiles, is_transposed(gemms.second));
    }
  }

  int multiprocessors_;
  Counters counters_;
};

class Sm90Backend final : public Backend {
 public:
  [[nodiscard]] std::string_view name() const override { return "sm90"; }
  [[nodiscard]] std::vector<std::string> tactics() const override { return names_of(kShapes); }
  [[nodiscard]] std::optional<std::string> refusal(int /*tactic*/, const LayerSpec& spec,
                                                   Device device) const override {
    const DeviceInfo& info = device_info(device.index);
    if (info.capability != 90) return fmt::format("it needs a Hopper GPU, not {}", info.name);
    const DeviceGuard guard(device.index);
    if (!runs_sm90_code()) return "the driver is set to load PTX only, and these kernels have none";
    return tensor_core_refusal(spec);
  }
  [[nodiscard]] std::unique_ptr<Executor> prepare(const LayerSpec& spec, Device device,
                                                  std::int64_t chunk_tokens) const override {
    return std::make_unique<Sm90Executor>(spec, device, chunk_tokens);
  }
};

}  // namespace
}  // namespace sm90

const Backend& sm90_backend() {
  static const sm90::Sm90Backend instance;
  return instance;
}

}  // namespace moekit::cuda
