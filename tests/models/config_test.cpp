#include <algorithm>

#include "models/config.h"
#include "models/fixtures.h"
#include "moekit/model.h"

namespace moekit::model_tests {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

// A real config with some fields replaced. Null removes a field.
Model edited(const std::string& name, const std::string& changes) {
  Json::Value config = read_json(real_config(name));
  Json::Value replacements;
  std::istringstream(changes) >> replacements;
  Json::Value& text = config.isMember("text_config") ? config["text_config"] : config;
  for (const std::string& key : replacements.getMemberNames()) text[key] = replacements[key];
  return models::read_config(models::JsonField::parse(json_text(config), "config.json")).model;
}

std::string refusal_of_text(const std::string& contents) {
  const Folder folder;
  return refusal_of([&] { load_model(folder.write("config.json", contents)); });
}

TEST(Config, RealConfigsGiveThePublishedLayers) {
  const struct {
    const char *file, *family;
    int layers, moe_layers, first, experts, top_k, hidden, inter, shared;
    float scale;
    const char* quantization;
  } cases[] = {
      {"deepseek-v3", "deepseek_v3", 61, 58, 3, 256, 8, 7168, 2048, 2048, 2.5, "fp8"},
      {"deepseek-v3.2", "deepseek_v3", 61, 58, 3, 256, 8, 7168, 2048, 2048, 2.5, "fp8"},
      {"glm-4.7-flash", "deepseek_v3", 47, 46, 1, 64, 4, 2048, 1536, 1536, 1.8F, ""},
      {"glm-4.7", "deepseek_v3", 92, 89, 3, 160, 8, 5120, 1536, 1536, 2.5, ""},
      {"glm-5", "deepseek_v3", 78, 75, 3, 256, 8, 6144, 2048, 2048, 2.5, ""},
      {"gpt-oss-20b", "gpt_oss", 24, 24, 0, 32, 4, 2880, 2880, 0, 1, "mxfp4"},
      {"kimi-k2.5", "deepseek_v3", 61, 60, 1, 384, 8, 7168, 2048, 2048, 2.827F,
       "compressed-tensors (pack-quantized)"},
      {"llama-4-scout", "llama4", 48, 48, 0, 16, 1, 5120, 8192, 8192, 1, ""},
      {"minimax-m2.5", "minimax_m2", 62, 62, 0, 256, 8, 3072, 1536, 0, 1, "fp8"},
      {"mistral-small-4", "mistral4", 36, 36, 0, 128, 4, 4096, 2048, 2048, 1, "fp8"},
      {"mixtral-8x7b", "mixtral", 32, 32, 0, 8, 2, 4096, 14336, 0, 1, ""},
      {"nemotron-3-super-120b-a12b", "nemotron_h", 88, 40, 1, 512, 22, 4096, 2688, 5376, 5, ""},
      {"qwen3-235b-a22b", "qwen3_moe", 94, 94, 0, 128, 8, 4096, 1536, 0, 1, ""},
      {"qwen3-30b-a3b", "qwen3_moe", 48, 48, 0, 128, 8, 2048, 768, 0, 1, ""},
      {"qwen3-next-80b-a3b", "qwen3_next", 48, 48, 0, 512, 10, 2048, 512, 512, 1, ""},
      {"qwen3-vl-235b-a22b", "qwen3_vl_moe", 94, 94, 0, 128, 8, 4096, 1536, 0, 1, ""},
      {"qwen3.5-35b-a3b", "qwen3_5_moe", 40, 40, 0, 256, 8, 2048, 512, 512, 1, ""},
      {"step-3.5-flash", "step3p5", 45, 42, 3, 288, 8, 4096, 1280, 1280, 3, ""},
  };
  for (const auto& expected : cases) {
    SCOPED_TRACE(expected.file);
    const Model model = load_model(real_config(expected.file));
    EXPECT_EQ(model.family, expected.family);
    EXPECT_EQ(model.quantization, expected.quantization);
    EXPECT_EQ(model.layers.size(), expected.layers);
    EXPECT_EQ(model.moe_layers().size(), expected.moe_layers);
    EXPECT_EQ(model.moe_layers().front(), expected.first);
    const BlockSpec& block = model.first_moe_layer().block;
    EXPECT_EQ(block.experts.experts, expected.experts);
    EXPECT_EQ(block.experts.top_k, expected.top_k);
    EXPECT_EQ(block.hidden, expected.hidden);
    EXPECT_EQ(block.experts.inter, expected.inter);
    EXPECT_EQ(block.shared ? block.shared->inter : 0, expected.shared);
    EXPECT_EQ(block.routing.scale, expected.scale);
  }
}

TEST(Config, RealConfigsAgreeWithTheirPresets) {
  const std::pair<const char*, const char*> cases[] = {{"deepseek-v3", "deepseek_v3"},
                                                       {"deepseek-v3.2", "deepseek_v3"},
                                                       {"glm-5", "glm5_2"},
                                                       {"gpt-oss-20b", "gpt_oss_20b"},
                                                       {"kimi-k2.5", "kimi_k2"},
                                                       {"llama-4-scout", "llama4_scout"},
                                                       {"minimax-m2.5", "minimax_m2_5"},
                                                       {"mixtral-8x7b", "mixtral_8x7b"},
                                                       {"qwen3-235b-a22b", "qwen3_235b"},
                                                       {"qwen3-30b-a3b", "qwen3_30b"},
                                                       {"qwen3.5-35b-a3b", "qwen3_5_35b"},
                                                       {"nemotron-3-super-120b-a12b", "nemotron3_super"}};
  for (const auto& [file, preset] : cases) {
    MoeLayer layer = load_model(real_config(file)).first_moe_layer();
    layer.quantized.reset();
    EXPECT_TRUE(layer == load_model(preset).first_moe_layer()) << file;
  }
}

TEST(Config, StepClampsEachLayerByItsOwnLimits) {
  const Model model = load_model(real_config("step-3.5-flash"));
  const auto activations = [&](int layer) {
    const BlockSpec& block = model.layer(layer).block;
    return std::vector{block.experts.activation.name(), block.shared->activation.name()};
  };
  EXPECT_THAT(activations(42), ElementsAre("swiglu", "swiglu"));
  EXPECT_THAT(activations(43), ElementsAre("step_swiglu:limit=7", "swiglu"));
  EXPECT_THAT(activations(44), ElementsAre("step_swiglu:limit=7", "step_swiglu:limit=16"));
}

TEST(Config, EachWayToSayWhichLayersHaveExperts) {
  const std::pair<const char*, const char*> layers_one_and_three[] = {
      {"qwen3-30b-a3b", R"("decoder_sparse_step": 2)"},
      {"qwen3-30b-a3b", R"("mlp_only_layers": [0, 2, 4])"},
      {"deepseek-v3", R"("moe_layer_freq": [0, 1, 0, 1, 0])"},
      {"glm-5", R"("mlp_layer_types": ["dense", "sparse", "dense", "sparse", "dense", "sparse"])"},
      {"llama-4-scout", R"("interleave_moe_layer_step": 2)"},
      {"llama-4-scout", R"("moe_layers": [1, 3])"},
      {"step-3.5-flash", R"("moe_layers_enum": "1, 3")"},
      {"step-3.5-flash", R"("moe_layers_enum": [1, 3])"},
      {"minimax-m2.5",
       R"("model_type": "minimax_m3_vl", "routed_scaling_factor": 2, "moe_layer_freq": [0, 1, 0, 1, 0])"},
  };
  for (const auto& [file, fields] : layers_one_and_three) {
    const Model model = edited(file, std::string(R"({"num_hidden_layers": 5, )") + fields + "}");
    EXPECT_THAT(model.moe_layers(), ElementsAre(1, 3)) << fields;
  }
  EXPECT_THAT(edited("deepseek-v3", R"({"num_hidden_layers": 8, "moe_layer_freq": 2})").moe_layers(),
              ElementsAre(4, 6));
}

TEST(Config, DeepSeekV4RoutesItsFirstLayersByTokenId) {
  const Model model = edited("deepseek-v3", R"({"model_type": "deepseek_v4", "num_hash_layers": 3,
                                                "scoring_func": "sqrtsoftplus", "swiglu_limit": 10})");
  EXPECT_TRUE(model.layer(2).routes_by_token_id);
  EXPECT_FALSE(model.layer(2).selection_bias);
  EXPECT_FALSE(model.layer(3).routes_by_token_id);
  EXPECT_EQ(model.layer(3).block.shared->activation.name(), "clamped_swiglu:limit=10");
}

TEST(Config, TheFormatFollowsTheDtype) {
  const auto format = [](const char* changes) {
    return edited("mixtral-8x7b", changes).layer(0).block.experts.format;
  };
  EXPECT_EQ(format(R"({"torch_dtype": "float16"})"), Format::fp16);
  EXPECT_EQ(format(R"({"dtype": "float32"})"), Format::fp32);
  EXPECT_EQ(format(R"({"torch_dtype": null})"), Format::bf16);
}

TEST(Config, ALayerWithoutExpertsIsRefusedWithThoseThatHaveThem) {
  const Model model = edited("step-3.5-flash", R"({"moe_layers_enum": "1,3,4,5,9"})");
  EXPECT_THAT(refusal_of([&] { return model.layer(2); }),
              HasSubstr("layer 2 has no experts; the MoE layers are 1, 3-5, 9"));
  EXPECT_THAT(refusal_of([&] { return model.layer(45); }), HasSubstr("layer 45 does not exist"));
  EXPECT_THAT(refusal_of([&] { return model.layer(-1); }), HasSubstr("layer -1 does not exist"));
}

TEST(Config, ABadFieldIsNamed) {
  const std::array<const char*, 3> cases[] = {
      {"llama-3.1-8b", "{}", "model_type 'llama' is not a known"},
      {"qwen3.5-27b", "{}", "model_type 'qwen3_5_text' is not a known"},
      {"mixtral-8x7b", R"({"hidden_size": null})", "'hidden_size' is missing"},
      {"kimi-k2.5", R"({"routed_scaling_factor": null})", "'text_config.routed_scaling_factor' is missing"},
      {"kimi-k2.5", R"({"num_experts_per_tok": null})", "num_experts_per_tok' or"},
      {"qwen3-30b-a3b", R"({"moe_intermediate_size": null})", "'moe_intermediate_size' is missing"},
      {"mixtral-8x7b", R"({"hidden_size": "4096"})",
       R"('hidden_size' must be an integer from 1 to 1048576, got "4096")"},
      {"mixtral-8x7b", R"({"intermediate_size": 1.5})", "'intermediate_size' must be an integer"},
      {"mixtral-8x7b", R"({"num_local_experts": 5000})", "from 1 to 4096, got 5000"},
      {"mixtral-8x7b", R"({"num_hidden_layers": 2000000000})", "'num_hidden_layers' must be"},
      {"mixtral-8x7b", R"({"num_experts": 4})", "must be the same as 'num_experts', which is 4, got 8"},
      {"mixtral-8x7b", R"({"num_experts_per_tok": 9})", "top_k"},
      {"mixtral-8x7b", R"({"hidden_act": "mish"})", R"(got "mish")"},
      {"mixtral-8x7b", R"({"quantization_config": 3})", "'quantization_config' must be an object"},
      {"deepseek-v3", R"({"n_group": 7})", "7 equal groups"},
      {"deepseek-v3", R"({"scoring_func": "softmax"})", "'scoring_func' must be \"sigmoid\""},
      {"deepseek-v3", R"({"norm_topk_prob": "yes"})", "'norm_topk_prob' must be true or false"},
      {"deepseek-v3", R"({"routed_scaling_factor": 1e300})", "must be a finite number"},
      {"deepseek-v3", R"({"n_shared_experts": 2000000})", "'n_shared_experts' must be"},
      {"deepseek-v3", R"({"first_k_dense_replace": 61})", "none of this model's layers has experts"},
      {"glm-5", R"({"mlp_layer_types": ["dense"]})", "an entry for every layer"},
      {"step-3.5-flash", R"({"moe_layers_enum": "3;4"})", "'moe_layers_enum' must be"},
      {"step-3.5-flash", R"({"swiglu_limits": [0]})", "'swiglu_limits' must be"},
  };
  for (const auto& bad : cases) {
    EXPECT_THAT(refusal_of([&] { edited(bad[0], bad[1]); }),
                AllOf(HasSubstr("config.json: "), HasSubstr(bad[2])));
  }
}

TEST(Config, ABadFileIsNamedWithTheCause) {
  EXPECT_THAT(refusal_of_text(""), HasSubstr("config.json: is empty"));
  EXPECT_THAT(refusal_of_text("{\n\"model_type\": "),
              HasSubstr("config.json: is not valid JSON in UTF-8: Line 2"));
  EXPECT_THAT(refusal_of_text(R"({"a": 1, "a": 2})"), HasSubstr("Duplicate key: 'a'"));
  EXPECT_THAT(refusal_of_text("[]"), HasSubstr("must hold a JSON object"));
  EXPECT_THAT(refusal_of_text("{}"), HasSubstr("has neither 'model_type'"));
  EXPECT_THAT(refusal_of_text(std::string(100000, '[')), HasSubstr("nested more than 64 deep"));
  EXPECT_THAT(refusal_of([] { load_model("no_such_model"); }),
              HasSubstr("'no_such_model' is neither a preset"));

  const Folder folder;
  EXPECT_THAT(refusal_of([&] { load_model(folder.path()); }), HasSubstr("config.json: cannot be read"));
  std::filesystem::resize_file(folder.write("config.json", "{}"), models::kMaxConfigBytes + 1);
  EXPECT_THAT(refusal_of([&] { load_model(folder.path()); }), HasSubstr("the limit for this kind of file"));
}

TEST(Config, TheLimitsCountValuesAndNotText) {
  const auto parse = [](const char* text) {
    return refusal_of([&] { models::JsonField::parse(text, "t", {.values = 5, .list_items = 3}); });
  };
  EXPECT_EQ(parse(R"({"a": [1, 2, 3], "b\\": "[[[[,,,,\",,,,"})"), "nothing was refused");
  EXPECT_THAT(parse(R"({"a\\": [1, 2, 3, 4]})"), HasSubstr("a list of more than 3 items"));
  EXPECT_THAT(parse(R"({"a": [1, 2, 3], "b": {"c": 4}})"), HasSubstr("more than 5 values"));
}

TEST(Config, AByteOrderMarkAndWindowsLineEndsChangeNothing) {
  const Folder folder;
  folder.write("config.json", "\xEF\xBB\xBF\r\n" + json_text(read_json(real_config("glm-5"))) + "\r\n");
  EXPECT_TRUE(load_model(folder.path()).layers == load_model(real_config("glm-5")).layers);
}

TEST(Config, NoModelTypeBelongsToTwoFamilies) {
  std::vector<std::string_view> types;
  for (const ModelFamily& family : model_families()) {
    types.insert(types.end(), family.model_types.begin(), family.model_types.end());
  }
  std::ranges::sort(types);
  EXPECT_TRUE(std::ranges::adjacent_find(types) == types.end());
}

}  // namespace
}  // namespace moekit::model_tests
