#include <map>

#include "layer/reference.h"
#include "support/block_data.h"
#include "support/device_test.h"
#include "support/gpu.h"
#include "support/plain_block.h"
#include "support/refusal.h"

namespace moekit::test {
namespace {

BlockCase routed_only(const char* method, int top_k = 2, const char* activation = "swiglu") {
  return {.spec = {.hidden = 72,
                   .experts = {.experts = 12,
                               .top_k = top_k,
                               .hidden = 72,
                               .inter = 40,
                               .activation = Activation::parse(activation)},
                   .routing = Routing::method(method, top_k)}};
}

BlockCase with_shared(const char* method, int top_k = 2, const char* activation = "swiglu") {
  BlockCase setup = routed_only(method, top_k, activation);
  setup.spec.shared = SharedExpert{.inter = 120, .activation = setup.spec.experts.activation};
  return setup;
}

BlockCase with_fused(const char* method, int count) {
  BlockCase setup = routed_only(method);
  setup.spec.routing.scale = 2.5F;
  setup.spec.routing.fused_shared = count;
  setup.spec.experts.experts += count;
  setup.spec.experts.top_k += count;
  return setup;
}

BlockCase latent(BlockCase setup) {
  setup.spec.latent = true;
  setup.spec.experts.hidden = 32;
  return setup;
}

// Each way that models put a block together, at a small size.
std::map<std::string, BlockCase> families() {
  std::map<std::string, BlockCase> all = {
      {"Mixtral", routed_only("renormalize")},
      {"Phi-3.5-MoE", routed_only("sparsemixer")},
      {"Qwen2-MoE", with_shared("softmax", 4)},
      {"DeepSeek-V3", with_shared("deepseek_v3", 4)},
      {"DeepSeek-V4", with_shared("deepseek_v4", 3, "clamped_swiglu:limit=1")},
      {"Step", with_shared("minimax", 3, "step_swiglu:limit=1")},
      {"gpt-oss", routed_only("gpt_oss", 4, "clamped_swiglu:alpha=1.702,beta=1,limit=7")},
      {"Llama 4", with_shared("llama4", 1)},
      {"LongCat", routed_only("longcat", 4)},
      {"Gemma 4", routed_only("gemma4", 3, "geglu_tanh")},
      {"Kimi K3", latent(with_shared("deepseek_v3", 4, "situ:gate_cap=4,up_cap=25"))},
      {"Nemotron-3", latent(with_shared("deepseek_v3", 5, "relu2"))},
      {"latent alone", latent(routed_only("renormalize"))},
      {"fused", with_fused("deepseek_v3", 2)},
      {"fused and gated", with_fused("renormalize", 1)}};
  all["Qwen2-MoE"].spec.shared->gated = true;
  all["DeepSeek-V3"].selection_bias = true;
  all["DeepSeek-V3"].spec.routing.groups = 4;
  all["DeepSeek-V3"].spec.routing.kept_groups = 2;
  all["DeepSeek-V3"].spec.routing.scale = 2.5F;
  all["DeepSeek-V4"].expert_table = true;
  all["Step"].spec.shared->activation.limit = 0.5F;
  all["gpt-oss"].biases = true;
  all["Llama 4"].spec.experts.weight_on_input = true;
  all["LongCat"].spec.experts.identity_ids = {12, 6};
  all["LongCat"].selection_bias = true;
  all["Gemma 4"].spec.router_norm_epsilon = 0.5F;
  all["Gemma 4"].router_input = all["Gemma 4"].expert_scale = true;
  all["Kimi K3"].spec.latent_norm_epsilon = 0.05F;
  all["Nemotron-3"].biases = true;
  all["fused and gated"].gate_on_fused = true;
  return all;
}

std::string fault_in(const BlockData& data, const BlockCase& setup) {
  const BlockData host(setup, Device::cpu());
  const Expected expected = plain_block(setup.spec, host.weights, host.batch);
  if (std::ssize(expected.tokens) < setup.tokens * 3 / 4) return "too many tokens are near a tie";
  return fault_in_output(data.y, expected, reference::error_limit(LayerSpec(setup.spec.experts)));
}

class Block : public DeviceTest {
 protected:
  static void check(const std::string& name, const BlockCase& setup,
                    std::int64_t chunk_tokens = kDefaultChunkTokens) {
    SCOPED_TRACE(testing::Message() << name << ", " << LayerSpec(setup.spec.experts).describe() << ", "
                                    << setup.tokens << " tokens in chunks of " << chunk_tokens);
    BlockData data(setup, device());
    const BlockPlan plan(setup.spec, device(), {.max_tokens = setup.tokens, .chunk_tokens = chunk_tokens});
    Region workspace(device(), plan.workspace_bytes());
    const BlockKernels kernels = plan.run(data.weights, data.batch, {.workspace = workspace.data()});
    EXPECT_FALSE(kernels.experts.empty());
    EXPECT_EQ(kernels.shared.empty(), !setup.spec.shared);
    ASSERT_EQ(fault_in(data, setup), "") << kernels.experts << " " << kernels.shared;

    const std::vector<double> first = data.y.values();
    workspace.poison(kNumberPoison);
    data.y.memory.poison(kNumberPoison);
    plan.run(data.weights, data.batch, {.workspace = workspace.data()});
    EXPECT_TRUE(data.y.values() == first) << "other bits under another poison";
    EXPECT_TRUE(workspace.guards_intact());
  }
};

TEST_P(Block, EveryFamilyMatchesThePlainBlock) {
  for (auto [name, setup] : families()) {
    for (const Format format : all_formats()) {
      setup.spec.experts.format = format;
      check(name, setup);
    }
  }
}

TEST_P(Block, TheSharedExpertMayHaveAnotherFormat) {
  for (const char* name : {"Qwen2-MoE", "DeepSeek-V3", "Kimi K3"}) {
    for (const auto& [routed, shared] : {std::pair{Format::mxfp4, Format::fp8},
                                         {Format::int4, Format::fp16},
                                         {Format::fp16, Format::int8}}) {
      BlockCase setup = families().at(name);
      setup.spec.experts.format = routed;
      setup.spec.experts.io_type = DType::fp16;
      setup.spec.shared->format = shared;
      check(name, setup);
    }
  }
}

TEST_P(Block, TheSharedExpertHasItsOwnInputFormatAndTheBlocksIoType) {
  BlockCase setup = families().at("DeepSeek-V3");
  setup.spec.experts.format = Format::fp8;
  const BlockData data(setup, device());
  setup.spec.shared->input_format = InputFormat::fp8_static;
  EXPECT_TRUE(refuses([&] { BlockPlan(setup.spec, device()).run(data.weights, data.batch, {}); },
                      "the shared expert: input format fp8_static needs gate_up_input.scale"));
  setup.spec.shared->format = Format::fp16;
  EXPECT_TRUE(refuses([&] { setup.spec.validate(); },
                      "the shared expert: io_type must be fp16 with fp16 weights, got bf16"));
}

TEST_P(Block, NoTokensOneTokenAndChunks) {
  for (auto [name, setup] : families()) {
    for (const int tokens : {0, 1, 150}) {
      setup.tokens = tokens;
      check(name, setup, 40);
    }
  }
}

// The router and the latent projections take other kernels than for a few tokens.
TEST_P(Block, ManyTokensAndExperts) {
  for (const char* name : {"Gemma 4", "Nemotron-3"}) {
    BlockCase setup = families().at(name);
    setup.tokens = 600;
    setup.spec.experts.experts = 128;
    check(name, setup);
  }
}

TEST_P(Block, ABatchInvariantBlockGivesATokenTheSameBitsInAnyChunk) {
  for (const char* name : {"Qwen2-MoE", "Gemma 4", "Kimi K3", "fused and gated"}) {
    BlockCase setup = families().at(name);
    setup.tokens = 4096;
    BlockData data(setup, device());
    const auto output = [&](std::int64_t chunk_tokens) {
      const BlockPlan plan(setup.spec, device(), {.chunk_tokens = chunk_tokens, .batch_invariant = true});
      const Region workspace(device(), plan.workspace_bytes());
      data.y.memory.poison(kNumberPoison);
      plan.run(data.weights, data.batch, {.workspace = workspace.data(), .threads = 1});
      return data.y.values();
    };
    const std::vector<double> whole = output(setup.tokens);
    for (const int chunk_tokens : {1, 9, 100, 1024}) {
      EXPECT_TRUE(output(chunk_tokens) == whole) << name << " in chunks of " << chunk_tokens;
    }
  }
}

TEST_P(Block, SmallOddWidths) {
  for (const char* name : {"Gemma 4", "Kimi K3", "Qwen2-MoE"}) {
    BlockCase setup = families().at(name);
    setup.tokens = 5;
    setup.spec.hidden = 1025;
    setup.spec.experts.hidden = setup.spec.latent ? 515 : 1025;
    setup.spec.experts.inter = 33;
    check(name, setup);
  }
}

TEST_P(Block, TheRoutedScaleLeavesTheSharedExpertAlone) {
  BlockCase setup = with_shared("deepseek_v3");
  setup.spec.experts.format = Format::fp32;
  const BlockData data(setup, device());
  const auto output_at = [&](float scale) {
    setup.spec.routing.scale = scale;
    const BlockPlan plan(setup.spec, device(), {.max_tokens = setup.tokens});
    const Region workspace(device(), plan.workspace_bytes());
    plan.run(data.weights, data.batch, {.workspace = workspace.data()});
    return data.y.values();
  };
  const std::vector<double> shared = output_at(0);
  EXPECT_NE(shared, std::vector<double>(shared.size()));
  Expected expected{reference::sample_tokens(setup.tokens, 1000, 0), output_at(1)};
  for (std::size_t index = 0; index < shared.size(); ++index) {
    expected.rows[index] = 2.5 * (expected.rows[index] - shared[index]) + shared[index];
  }
  output_at(2.5F);
  EXPECT_EQ(fault_in_output(data.y, expected, reference::error_limit(LayerSpec(setup.spec.experts))), "");
}

TEST_P(Block, ChunksBoundTheWorkspace) {
  const BlockSpec spec = families().at("Kimi K3").spec;
  EXPECT_EQ(BlockPlan(spec, device(), {.max_tokens = 1 << 21}).workspace_bytes(),
            BlockPlan(spec, device(), {.max_tokens = kDefaultChunkTokens}).workspace_bytes());
}

TEST_P(Block, RefusesBadTensorsBeforeItWrites) {
  const BlockCase setup = families().at("Qwen2-MoE");
  const BlockData data(setup, device());
  const BlockPlan plan(setup.spec, device(), {.max_tokens = setup.tokens});
  const Region workspace(device(), plan.workspace_bytes());
  using Edit = void (*)(BlockWeights&, BlockBatch&);
  const std::pair<Edit, const char*> edits[] = {
      {[](auto& weights, auto&) { weights.router.weight = weights.router.weight.transposed(0, 1); },
       "the router: the weight must be [12, 72], got [72, 12]"},
      {[](auto& weights, auto&) { weights.shared.down = {}; },
       "the shared expert: the down weight must be [1, 72, 120], got nothing"},
      {[](auto& weights, auto&) { weights.experts.up = weights.shared.up; },
       "the up weight must be [12, 40, 72]"},
      {[](auto& weights, auto&) { weights.shared_gate = {}; }, "shared_gate must be [1, 72], got nothing"},
      {[](auto& weights, auto&) { weights.latent_in = weights.router; }, "the block has no latent experts"},
      {[](auto& weights, auto&) { weights.selection_bias = weights.shared_gate; },
       "selection_bias must be [12]"},
      {[](auto&, auto& batch) { batch.router_input = batch.x.slice(0, 0, 3); },
       "router_input must be [19, 72]"},
      {[](auto&, auto& batch) { batch.x = batch.y; }, "y overlaps x"},
      {[](auto&, auto& batch) { batch.x = batch.y.slice(1, 8, 72); }, "y overlaps x"}};
  for (const auto& [edit, cause] : edits) {
    BlockWeights weights = data.weights;
    BlockBatch batch = data.batch;
    edit(weights, batch);
    EXPECT_TRUE(refuses([&] { plan.run(weights, batch, {.workspace = workspace.data()}); }, cause));
  }
  EXPECT_TRUE(refuses([&] { plan.run(data.weights, data.batch, {}); }, "needs a workspace"));
  EXPECT_TRUE(
      refuses([&] { BlockPlan(setup.spec, device(), {.max_tokens = 4}).run(data.weights, data.batch, {}); },
              "x has 19 tokens, but the plan was made for at most 4"));
  EXPECT_EQ(data.y.memory.read(), std::vector<std::uint8_t>(data.y.memory.size(), kNanPoison));
}

TEST_P(Block, XAndYMayBeColumnsOfOneMatrix) {
  const BlockCase setup = families().at("DeepSeek-V3");
  BlockData data(setup, device());
  const Tensor both = Tensor::normal(device(), DType::bf16, {setup.tokens, 2 * 72}, 1);
  const BlockPlan plan(setup.spec, device(), {.max_tokens = setup.tokens});
  const Region workspace(device(), plan.workspace_bytes());
  const TensorView x = both.view.slice(1, 0, 72);
  const MutableTensorView y = both.view.slice(1, 72, 72);
  plan.run(data.weights, {.x = x, .y = data.y.view}, {.workspace = workspace.data()});
  plan.run(data.weights, {.x = x, .y = y}, {.workspace = workspace.data()});
  EXPECT_EQ(reference::worst_row_error(device(), y, reference::sample_tokens(setup.tokens, 1000, 0),
                                       data.y.values()),
            0);
}

MOEKIT_TEST_ON_EVERY_DEVICE(Block);

class BlockGraphs : public DeviceTest {};

TEST_P(BlockGraphs, ReplayWithOtherInputs) {
  for (auto [name, setup] : families()) {
    BlockData data(setup, device());
    const BlockPlan plan(setup.spec, device(), {.max_tokens = setup.tokens, .chunk_tokens = 10});
    const Region workspace(device(), plan.workspace_bytes());
    const auto replay = capture_graph([&](void* stream) {
      plan.run(data.weights, data.batch, {.workspace = workspace.data(), .stream = stream});
    });
    for (const int seed : {2, 3}) {
      setup.seed = seed;
      data.copy_inputs_from(BlockData(setup, Device::cpu()));
      replay();
      EXPECT_EQ(fault_in(data, setup), "") << name;
    }
  }
}

MOEKIT_TEST_ON(BlockGraphs, Device::cuda());

TEST(BlockSpec, RefusalsNameTheCause) {
  using Edit = void (*)(BlockSpec&);
  const std::tuple<const char*, Edit, const char*> edits[] = {
      {"Mixtral", [](auto& spec) { spec.hidden = 64; }, "it is not latent"},
      {"Mixtral", [](auto& spec) { spec.experts.top_k = 3; }, "top_k must be the routing's 2"},
      {"Mixtral", [](auto& spec) { spec.experts.first_expert = 12; }, "first_expert must be 0"},
      {"Mixtral", [](auto& spec) { spec.latent_norm_epsilon = 0; }, "the block is not latent"},
      {"Gemma 4", [](auto& spec) { spec.router_norm_epsilon = -1; }, "router_norm_epsilon must be finite"},
      {"LongCat", [](auto& spec) { spec.experts.identity_ids.first = 13; }, "identity_ids must start at 12"},
      {"Qwen2-MoE", [](auto& spec) { spec.shared->inter = 0; }, "the shared expert: inter must be from 1"},
      {"fused", [](auto& spec) { spec.latent = true; }, "cannot be fused into latent ones"},
      {"fused", [](auto& spec) { spec.shared = SharedExpert{.inter = 8}; }, "either separate or fused"},
      {"fused",
       [](auto& spec) {
         spec.experts.identity_ids = {14, 2};
       },
       "cannot both take the ids"}};
  for (const auto& [family, edit, cause] : edits) {
    BlockSpec spec = families().at(family).spec;
    edit(spec);
    EXPECT_TRUE(refuses([&] { spec.validate(); }, cause));
  }
}

}  // namespace
}  // namespace moekit::test
