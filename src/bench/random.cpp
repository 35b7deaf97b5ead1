#include "bench/random.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>
#include <optional>

#include "cuda/random.h"
#include "layer/check.h"
#include "layer/fail.h"
#include "layer/integer.h"
#include "layer/noise.h"
#include "layer/scalar.h"

namespace moekit::bench {
namespace {

// The standard normal's quantiles at the middles of kPaletteSize equal steps. Looking one up is many
// times quicker than Box–Muller, and gives the same bits on every device.
std::vector<float> normal_quantiles() {
  constexpr int kHalf = noise::kPaletteSize / 2;
  std::vector<float> quantiles(noise::kPaletteSize);
  double value = 0;
  for (int step = 0; step < kHalf; ++step) {
    // Newton's method on erf(value/√2), from the quantile before.
    for (int iteration = 0; iteration < 6; ++iteration) {
      const double slope = std::numbers::sqrt2 * std::numbers::inv_sqrtpi * std::exp(-value * value / 2);
      value += ((step + 0.5) / kHalf - std::erf(value / std::numbers::sqrt2)) / slope;
    }
    quantiles[kHalf + step] = static_cast<float>(value);
    quantiles[kHalf - 1 - step] = static_cast<float>(-value);
  }
  return quantiles;
}

std::vector<std::byte> normal_palette(DType type, float stddev) {
  static const std::vector<float> quantiles = normal_quantiles();
  std::vector<std::byte> palette(quantiles.size() * size_of(type));
  for (int index = 0; index < noise::kPaletteSize; ++index) {
    store_float(palette.data(), type, index, quantiles[index] * stddev);
  }
  return palette;
}

// Walks the tensor in the order of its memory, in runs as long as can be.
noise::PaletteFill plan_fill(const MutableTensorView& tensor, std::uint64_t key) {
  std::vector<int> dims(tensor.rank);
  std::iota(dims.begin(), dims.end(), 0);
  std::ranges::stable_sort(dims, {}, [&](int dim) { return tensor.strides[dim]; });
  noise::PaletteFill fill{.data = tensor.data, .key = key, .shape = {1, 1, 1, 1}, .strides = {}};
  int last = kMaxRank;
  for (const int dim : dims) {
    if (tensor.shape[dim] == 1 || tensor.strides[dim] == 0) continue;
    if (last == kMaxRank || tensor.strides[dim] != fill.shape[last] * fill.strides[last]) {
      fill.strides[--last] = tensor.strides[dim];
    }
    fill.shape[last] *= tensor.shape[dim];
  }
  return fill;
}

template <typename Element>
void fill_on_cpu(const noise::PaletteFill& fill, const std::vector<std::byte>& palette) {
  constexpr std::int64_t kWordsPerTask = 1 << 16;
  const std::int64_t words = fill.words_per_run();
  const std::int64_t tasks_per_run = ceil_div(words, kWordsPerTask);
  const std::int64_t tasks = fill.runs() * tasks_per_run;
#pragma omp parallel for firstprivate(fill) if (fill.runs() * words > kWordsPerTask)
  for (std::int64_t task = 0; task < tasks; ++task) {
    const std::int64_t first = task % tasks_per_run * kWordsPerTask;
    fill.write(reinterpret_cast<const Element*>(palette.data()), task / tasks_per_run, first,
               std::min(first + kWordsPerTask, words), 1);
  }
}

// One token's stream of random numbers.
class Draws {
 public:
  explicit Draws(std::uint64_t key) : key_(key) {}

  // From 0 up to, but not including, 1.
  double fraction() { return static_cast<double>(noise::bits(key_, count_++) >> 11) * 0x1p-53; }
  int below(int limit) { return static_cast<int>(fraction() * limit); }

 private:
  std::uint64_t key_;
  std::uint64_t count_ = 0;
};

// Floyd's sampling, with each choice put in a random slot so that the order is uniform too.
void draw_distinct(Draws& draws, int experts, std::span<std::int32_t> ids) {
  const int count = static_cast<int>(ids.size());
  for (int taken = 0; taken < count; ++taken) {
    const int highest = experts - count + taken;
    const int id = draws.below(highest + 1);
    const bool repeated = std::find(ids.begin(), ids.begin() + taken, id) != ids.begin() + taken;
    ids[taken] = repeated ? highest : id;
    std::swap(ids[taken], ids[draws.below(taken + 1)]);
  }
}

// A seeded order of the experts that visits every shard before it returns to one.
std::vector<std::int32_t> shuffled_experts(int experts, int shard_size, std::uint64_t seed) {
  std::vector<std::int32_t> order(experts);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](int id) { return std::pair(id / shard_size, noise::bits(seed, id)); });
  std::vector<int> turn(experts);
  for (int place = 0; place < experts; ++place) turn[order[place]] = place % shard_size;
  std::ranges::sort(order, {},
                    [&](int id) { return std::pair(turn[id], noise::bits(~seed, id / shard_size)); });
  return order;
}

// Draws without replacement. The masses are integers, so that stepping over those taken is exact.
class Zipf {
 public:
  Zipf(int experts, double exponent, std::uint64_t seed)
      : order_(shuffled_experts(experts, experts, seed)), starts_(experts + 1) {
    for (int rank = 0; rank < experts; ++rank) {
      starts_[rank + 1] =
          starts_[rank] + static_cast<std::int64_t>(std::ceil(0x1p39 * std::pow(rank + 1, -exponent)));
    }
  }

  void draw(Draws& draws, std::span<std::int32_t> ids) const {
    std::vector<std::ptrdiff_t> taken;
    std::int64_t left = starts_.back();
    for (std::int32_t& id : ids) {
      auto point =
          std::min(static_cast<std::int64_t>(draws.fraction() * static_cast<double>(left)), left - 1);
      for (const std::ptrdiff_t rank : taken) point += point >= starts_[rank] ? mass(rank) : 0;
      const std::ptrdiff_t rank = std::ranges::upper_bound(starts_, point) - starts_.begin() - 1;
      taken.insert(std::ranges::upper_bound(taken, rank), rank);
      left -= mass(rank);
      id = order_[rank];
    }
  }

 private:
  [[nodiscard]] std::int64_t mass(std::ptrdiff_t rank) const { return starts_[rank + 1] - starts_[rank]; }

  std::vector<std::int32_t> order_;
  std::vector<std::int64_t> starts_;
};

void draw_weights(Draws& draws, std::span<float> weights) {
  for (float& weight : weights) weight = static_cast<float>(0.25 + draws.fraction());
  const float sum = std::accumulate(weights.begin(), weights.end(), 0.0F);
  for (float& weight : weights) weight /= sum;
}

}  // namespace

std::uint64_t derive_seed(std::uint64_t seed, std::uint64_t stream) {
  return noise::bits(noise::bits(seed, 0), stream);
}

void fill_normal([[maybe_unused]] Device device, const MutableTensorView& tensor, std::uint64_t seed,
                 float stddev) {
  if (tensor.elements() == 0) return;
  check_float("a tensor of normal values", tensor);
  const noise::PaletteFill fill = plan_fill(tensor, derive_seed(seed, 0));
  const std::vector<std::byte> palette = normal_palette(tensor.dtype, stddev);
#if MOEKIT_WITH_CUDA
  if (device.kind == Device::Kind::cuda) {
    Buffer on_device(device, palette.size());
    on_device.upload(palette.data(), palette.size());
    cuda::fill_from_palette(device.index, fill, on_device.data(), size_of(tensor.dtype));
    return;
  }
#endif
  if (size_of(tensor.dtype) == 2) {
    fill_on_cpu<std::uint16_t>(fill, palette);
  } else {
    fill_on_cpu<float>(fill, palette);
  }
}

RandomRouting random_routing(const RoutingDraw& draw) {
  if (draw.top_k > draw.experts) {
    fail("cannot draw {} distinct experts out of {}", draw.top_k, draw.experts);
  }
  constexpr std::int64_t kTokensWorthThreads = 1 << 15;
  const std::size_t top_k = draw.top_k;
  RandomRouting routing{std::vector<std::int32_t>(draw.tokens * top_k),
                        std::vector<float>(draw.tokens * top_k)};
  const std::uint64_t order_seed = derive_seed(~draw.seed, 0);
  std::optional<Zipf> zipf;
  if (draw.zipf_exponent > 0) zipf.emplace(draw.experts, draw.zipf_exponent, order_seed);
  std::vector<std::int32_t> turns;
  if (draw.balanced_over > 0) turns = shuffled_experts(draw.experts, draw.balanced_over, order_seed);
#pragma omp parallel for if (draw.tokens > kTokensWorthThreads)
  for (std::int64_t token = 0; token < draw.tokens; ++token) {
    Draws draws(derive_seed(draw.seed, token));
    const std::span ids(&routing.ids[token * top_k], top_k);
    if (zipf) {
      zipf->draw(draws, ids);
    } else if (!turns.empty()) {
      for (std::size_t slot = 0; slot < top_k; ++slot)
        ids[slot] = turns[(token * top_k + slot) % turns.size()];
    } else {
      const bool hot = draws.fraction() < draw.hot_share;
      draw_distinct(draws, hot ? draw.top_k : draw.experts, ids);
    }
    draw_weights(draws, {&routing.weights[token * top_k], top_k});
  }
  return routing;
}

RandomRouting with_random_weights(std::vector<std::int32_t> ids, int top_k, std::uint64_t seed) {
  std::vector<float> weights(ids.size());
  Draws draws(seed);
  for (std::size_t first = 0; first < ids.size(); first += top_k) {
    draw_weights(draws, std::span(weights).subspan(first, top_k));
  }
  return {std::move(ids), std::move(weights)};
}

}  // namespace moekit::bench
