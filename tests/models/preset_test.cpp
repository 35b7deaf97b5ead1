#include "models/fixtures.h"
#include "moekit/model.h"

namespace moekit::model_tests {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;

TEST(Preset, EveryFileIsShippedUnderItsName) {
  std::size_t files = 0;
  for (const auto& file : std::filesystem::directory_iterator("presets")) {
    const Model shipped = load_model(file.path().stem().string());
    EXPECT_TRUE(shipped.layers == load_model(file.path().string()).layers) << file;
    EXPECT_NE(shipped.description, "") << file;
    ++files;
  }
  EXPECT_EQ(preset_names().size(), files);
}

TEST(Preset, BenchmarkShapes) {
  const std::pair<const char*, const char*> shapes[] = {
      {"mixtral", "8 experts, top-2, hidden 4096, inter 14336"},
      {"qwen3_30b", "128 experts, top-8, hidden 2048, inter 768"},
      {"deepseek_v3_tp8", "256 experts, top-8, hidden 7168, inter 256"},
      {"glm5_tp4", "257 experts, top-9, hidden 6144, inter 512"},
      {"qwen3_8_tp4", "512 experts, top-10, hidden 8192, inter 512"},
      {"kimi_k3_tp8", "896 experts, top-16, hidden 3584, inter 384"}};
  for (const auto& [name, sizes] : shapes) {
    EXPECT_EQ(LayerSpec(load_model(name).layer(0).block.experts).describe(),
              std::string(sizes) + ", swiglu, bf16");
  }
}

TEST(Preset, AFusedSharedExpertIsNotRouted) {
  const BlockSpec block = load_model("glm5_tp4").layer(0).block;
  EXPECT_EQ(block.router_outputs(), 256);
  EXPECT_EQ(block.routing.top_k, 8);
}

TEST(Preset, LatentExpertsWorkAtTheLatentWidth) {
  const BlockSpec block = load_model("kimi_k3").layer(0).block;
  EXPECT_EQ(block.hidden, 7168);
  EXPECT_EQ(block.experts.hidden, 3584);
  EXPECT_EQ(block.latent_norm_epsilon, 1e-5F);
  EXPECT_EQ(block.shared->activation.name(), "situ:gate_cap=4,up_cap=25");
}

TEST(Preset, AUsersFileNeedsOnlyTheSizes) {
  const Folder folder;
  const Model model =
      load_model(folder.write("mine.json", R"({"experts": 6, "top_k": 2, "hidden": 33, "inter": 7})"));
  const BlockSpec expected{.hidden = 33,
                           .experts = {.experts = 6, .top_k = 2, .hidden = 33, .inter = 7},
                           .routing = Routing::method("renormalize", 2)};
  EXPECT_TRUE(model.layer(0).block == expected);
}

TEST(Preset, AMistakeIsNamed) {
  const std::pair<const char*, const char*> cases[] = {
      {R"("topk": 2)", "unknown field 'topk'"},
      {R"("top_k": 7)", "top_k"},
      {R"("top_k": 2, "routing": {"group": 2})", "unknown field 'routing.group'"},
      {R"("top_k": 2, "routing": {"method": "best"})", "'best'"},
      {R"("top_k": 2, "routing": "softmax")", "'routing' must be an object"},
      {R"("top_k": 2, "activation": "tanh")", "unknown activation 'tanh'"},
      {R"("top_k": 2, "shared": {"gated": true})", "'shared.inter' is missing"}};
  const Folder folder;
  for (const auto& [fields, message] : cases) {
    const std::string path =
        folder.write("mine.json", std::string(R"({"experts": 6, "hidden": 8, "inter": 8, )") + fields + "}");
    EXPECT_THAT(refusal_of([&] { load_model(path); }), AllOf(HasSubstr("mine.json: "), HasSubstr(message)));
  }
}

}  // namespace
}  // namespace moekit::model_tests
