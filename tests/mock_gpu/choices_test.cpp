// Which kernels real layers get on each card.

#include <gmock/gmock.h>

#include "bench/unallocated.h"
#include "layer/backend.h"
#include "mock_gpu/machine.h"
#include "moekit/error.h"
#include "moekit/model.h"
#include "plan/table_lookup.h"

namespace moekit::test::mock {
namespace {

using testing::AnyOf;
using testing::HasSubstr;
using testing::StartsWith;

TacticChoice choice_of(const Plan& plan, const bench::Shape& shape, std::int64_t tokens) {
  return plan.explain(bench::unallocated_weights(shape, plan.device()),
                      bench::unallocated_batch(shape.spec, tokens));
}

TEST(Choices, EveryShippedRowIsTakenOnTheH100) {
  ASSERT_FALSE(shipped_rows().empty());
  for (const TableRow& row : shipped_rows()) {
    const LayerKey& layer = row.key.layer;
    const bench::Shape shape{.spec = layer.spec(), .routed_ids = layer.total_experts};
    const Plan plan(shape.spec, Device::cuda(kH100),
                    {.max_tokens = row.key.tokens, .total_experts = layer.total_experts});
    const TacticChoice choice = choice_of(plan, shape, row.key.tokens);
    EXPECT_EQ(choice.origin, TacticOrigin::tuned) << row.place << ": " << choice.reason;
  }
}

TEST(Choices, EveryPresetGetsTensorCoresInEveryFormatOnEveryCard) {
  for (const std::string_view preset : preset_names()) {
    for (const Format format : all_formats()) {
      if (format == Format::fp32) continue;
      const bench::Shape shape =
          bench::resolve({.model = std::string(preset), .format = std::string(name_of(format))});
      for (int index = 0; index < kTooOld; ++index) {
        const Card& card = kCards.at(index);
        const Plan plan(shape.spec, Device::cuda(index));
        for (const int tokens : {1, 64, 4096}) {
          SCOPED_TRACE(testing::Message() << preset << ", " << shape.describe() << ", " << card.name);
          const std::string kernel = choice_of(plan, shape, tokens).kernel;
          if (card.capability == 90) {
            EXPECT_THAT(kernel, AnyOf(StartsWith("decode."), StartsWith("sm90.")));
          } else {
            EXPECT_THAT(kernel, StartsWith("sm80."));
          }
        }
      }
    }
  }
}

TEST(Choices, AnA100SplitsLongRowsOnlyWhileItWouldIdle) {
  constexpr int kA100 = 3;
  const bench::Shape shape = bench::resolve({.model = "deepseek_v3", .format = "bf16", .tp = 8});
  const Plan plan(shape.spec, Device::cuda(kA100));
  EXPECT_EQ(choice_of(plan, shape, 1).kernel, "sm80.split");
  EXPECT_EQ(choice_of(plan, shape, 8).kernel, "sm80.narrow");
  const Plan invariant(shape.spec, Device::cuda(kA100), {.batch_invariant = true});
  EXPECT_EQ(choice_of(invariant, shape, 1).kernel, "sm80.narrow");
}

// As the H100's tables have it.
TEST(Choices, WithoutTablesFourBitsLeaveDecodeAtEightTokens) {
  const bench::Shape shape = bench::resolve({.model = "kimi_k3", .format = "mxfp4", .tp = 8});
  const Plan plan(shape.spec, Device::cuda(kH100), {.use_tables = false});
  EXPECT_THAT(choice_of(plan, shape, 2).kernel, StartsWith("decode."));
  EXPECT_THAT(choice_of(plan, shape, 8).kernel, StartsWith("sm90.stream "));
}

TEST(Choices, OneTokenKeepsTheStrandKernelInBatchInvariantMode) {
  for (const char* const format : {"bf16", "fp8", "fp8_channel", "mxfp8", "mxfp4", "nvfp4", "int8", "int4"}) {
    const bench::Shape shape = bench::resolve({.model = "qwen3_30b", .format = format});
    const Plan plan(shape.spec, Device::cuda(kH100), {.batch_invariant = true});
    EXPECT_EQ(tactic_in(choice_of(plan, shape, 1).kernel), "decode.strand") << format;
  }
}

TEST(Choices, ACardBeforeAmpereIsRefusedByName) {
  const LayerSpec spec({.experts = 8, .top_k = 2, .hidden = 256, .inter = 128});
  EXPECT_THAT([&] { return Plan(spec, Device::cuda(kTooOld)); },
              testing::ThrowsMessage<Unsupported>(HasSubstr("Tesla T4 has compute capability 7.5")));
}

}  // namespace
}  // namespace moekit::test::mock
