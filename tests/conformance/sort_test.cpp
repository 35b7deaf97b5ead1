#include "moekit/sort.h"

#include <algorithm>

#include "support/device_test.h"
#include "support/layer_data.h"
#include "support/refusal.h"

namespace moekit::test {
namespace {

struct Sorted {
  std::vector<double> offsets, slots, positions;
};

Sorted plainly_sorted(const std::vector<double>& ids, IdRange experts) {
  Sorted sorted{{}, {}, std::vector<double>(ids.size(), -1)};
  std::vector<std::vector<int>> slots_of(experts.count);
  for (int slot = 0; slot < std::ssize(ids); ++slot) {
    const double local = ids[slot] - experts.first;
    if (local >= 0 && local < experts.count) slots_of[static_cast<int>(local)].push_back(slot);
  }
  sorted.offsets.push_back(0);
  for (const std::vector<int>& slots : slots_of) {
    for (const int slot : slots) {
      sorted.positions[slot] = static_cast<double>(sorted.slots.size());
      sorted.slots.push_back(slot);
    }
    sorted.offsets.push_back(static_cast<double>(sorted.slots.size()));
  }
  sorted.slots.resize(ids.size(), -1);
  return sorted;
}

testing::AssertionResult holds(const Tensor& tensor, const std::vector<double>& expected) {
  if (!tensor.memory.guards_intact()) return testing::AssertionFailure() << "its guard bytes were written";
  const std::vector<double> actual = tensor.values();
  const auto [got, wanted] = std::mismatch(actual.begin(), actual.end(), expected.begin());
  if (got == actual.end()) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "entry " << got - actual.begin() << " is " << *got << ", not "
                                     << *wanted;
}

class Sort : public DeviceTest {
 protected:
  // Every third id is moved by `shift`.
  static void check(LayerCase setup, double shift = 0) {
    setup.layer.hidden = setup.layer.inter = 1;
    SCOPED_TRACE(setup.describe());
    Tensor ids = LayerData::drawn(setup).topk_ids.copy_on(device());
    if (shift != 0) {
      std::vector<double> values = ids.values();
      for (std::size_t slot = 0; slot < values.size(); slot += 3) values[slot] += shift;
      ids.assign(values);
    }
    const IdRange experts{setup.layer.first_expert, setup.layer.experts};
    const Sorted expected = plainly_sorted(ids.values(), experts);
    const std::int64_t count = ids.view.elements();
    const auto list = [&](std::int64_t length) {
      return Tensor(device(), DType::int32, {length}, Spacing::packed, setup.fence);
    };
    Tensor offsets = list(experts.count + 1);
    Tensor slots = list(count);
    Tensor positions = list(count);
    Region workspace(device(), sort_workspace_bytes(device(), experts.count, count), setup.fence);
    for (const std::uint8_t poison : {kNumberPoison, kNanPoison}) {
      for (Region* region : {&workspace, &offsets.memory, &slots.memory, &positions.memory})
        region->poison(poison);
      sort_by_expert(device(), experts, {ids.view, offsets.view, slots.view, positions.view},
                     {.workspace = workspace.data()});
      ASSERT_TRUE(holds(offsets, expected.offsets));
      ASSERT_TRUE(holds(slots, expected.slots));
      ASSERT_TRUE(holds(positions, expected.positions));
      ASSERT_TRUE(workspace.guards_intact());
    }
  }
};

TEST_P(Sort, IsStableAndGivesItsInverse) {
  for (const int experts : {1, 4, 10, 512, 896, kMaxExperts}) {
    for (const int top_k : {1, 3, kMaxTopK}) {
      for (const int tokens : {0, 1, 8, 73, 256, 257, 5000}) {
        check({.layer = {.experts = experts, .top_k = top_k}, .tokens = tokens, .routes = Routes::scattered});
      }
    }
  }
}

TEST_P(Sort, SlotCountsAroundPowersOfTwo) {
  for (int slots = 32; slots <= 1 << 16; slots *= 2) {
    for (const int tokens : {slots - 1, slots, slots + 1}) {
      check({.layer = {.experts = 129, .top_k = 1}, .tokens = tokens});
    }
  }
}

TEST_P(Sort, UnevenRoutings) {
  for (const Routes routes : {Routes::skewed, Routes::one_expert, Routes::staircase, Routes::none}) {
    for (const int tokens : {19, 300, 40000}) {
      check({.layer = {.experts = 300, .top_k = 4}, .tokens = tokens, .routes = routes});
    }
  }
}

TEST_P(Sort, SmallShardsWithWideStridedIds) {
  for (const int tokens : {5, 200, 3000}) {
    check({.layer = {.experts = 12, .top_k = 6, .first_expert = 24},
           .tokens = tokens,
           .routes = Routes::scattered,
           .batch_spacing = Spacing::misaligned,
           .id_type = DType::int64,
           .fence = Fence::allocation});
  }
}

TEST_P(Sort, WideIdsDoNotWrapAt32Bits) {
  for (const int tokens : {5, 700, 3000}) {
    for (const double shift : {0x1p32, -0x1p32, 0x1p31})
      check({.layer = {.experts = 12, .top_k = 6}, .tokens = tokens, .id_type = DType::int64}, shift);
  }
}

TEST_P(Sort, RefusesOutputsOfTheWrongSize) {
  const Tensor ids = Tensor::of(device(), DType::int32, {2, 2}, {0, 1, 1, 0});
  const Tensor list(device(), DType::int32, {4});
  const Region workspace(device(), sort_workspace_bytes(device(), 2, 4));
  EXPECT_TRUE(refuses(
      [&] {
        sort_by_expert(device(), {0, 2}, {ids.view, list.view, list.view, list.view},
                       {.workspace = workspace.data()});
      },
      "offsets must be [3], got [4]"));
}

MOEKIT_TEST_ON_EVERY_DEVICE(Sort);

}  // namespace
}  // namespace moekit::test
