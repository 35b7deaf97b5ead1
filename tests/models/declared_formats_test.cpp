#include "models/fixtures.h"
#include "models/quantized/module_pattern.h"
#include "moekit/model.h"

namespace moekit::model_tests {
namespace {

using Declared = std::vector<std::optional<DeclaredFormats>>;

constexpr std::nullopt_t kPlain = std::nullopt;

std::string config_with(const std::string& settings, int layers = 3) {
  return R"({"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "hidden_size": 64,
    "moe_intermediate_size": 32, "hidden_act": "silu", "num_hidden_layers": )" +
         std::to_string(layers) + R"(, "quantization_config": )" + settings + "}";
}

Declared declared_by(const std::string& settings, const Folder& folder = {}) {
  Declared declared;
  for (const auto& layer : load_model(folder.write("config.json", config_with(settings))).layers) {
    declared.push_back(layer.value().quantized);
  }
  return declared;
}

TEST(DeclaredFormats, OfPublishedConfigs) {
  const auto of = [](const char* name) { return load_model(real_config(name)).first_moe_layer().quantized; };
  EXPECT_EQ(of("deepseek-v3"), (DeclaredFormats{Format::fp8, InputFormat::fp8_block}));
  EXPECT_EQ(of("deepseek-v3.2"), (DeclaredFormats{Format::fp8, InputFormat::fp8_block_e8m0}));
  EXPECT_EQ(of("minimax-m2.5"), (DeclaredFormats{Format::fp8, InputFormat::fp8_block}));
  EXPECT_EQ(of("mistral-small-4"), (DeclaredFormats{Format::fp8_tensor, InputFormat::fp8_static}));
  EXPECT_EQ(of("gpt-oss-20b"), DeclaredFormats{Format::mxfp4});
  EXPECT_EQ(of("kimi-k2.5"), (DeclaredFormats{.format = Format::int4, .group_size = 32}));
  EXPECT_EQ(of("mixtral-8x7b"), kPlain);
}

TEST(DeclaredFormats, FollowEachToolsWayToLeaveLayersOut) {
  const DeclaredFormats int4{.format = Format::int4, .group_size = 128};
  const Declared middle_left_out = {int4, kPlain, int4};
  EXPECT_EQ(
      declared_by(
          R"({"quant_method": "gptq", "bits": 4, "modules_to_not_convert": ["gate", "model.layers.1."]})"),
      middle_left_out);
  EXPECT_EQ(declared_by(R"({"quant_algo": "W4A16_AWQ", "exclude_modules": ["*.layers.1.mlp*"]})"),
            middle_left_out);
  EXPECT_EQ(declared_by(R"({"quant_method": "gptq", "bits": 4, "dynamic": {"-:.*\\.1\\.mlp": {}}})"),
            middle_left_out);
  EXPECT_EQ(declared_by(R"({"quant_method": "compressed-tensors", "config_groups": {"a": {
      "targets": ["re:.*layers\\.[02]\\."], "weights": {"num_bits": 4, "group_size": 128}}}})"),
            middle_left_out);
}

TEST(DeclaredFormats, ManyLayersShareACompiledExpression) {
  for (const char* settings : {R"({"quant_method": "gptq", "bits": 4, "dynamic": {"-:lm_head": {}}})",
                               R"({"quant_method": "compressed-tensors", "config_groups": {"a": {
            "targets": ["re:lm_head", "Linear"], "weights": {"num_bits": 4, "group_size": 128}}}})"}) {
    const Folder folder;
    const auto config = folder.write("config.json", config_with(settings, 4096));
    const std::size_t before = models::ModulePattern::compilations();
    EXPECT_EQ(load_model(config).layers.back().value().quantized.value().format, Format::int4);
    EXPECT_EQ(models::ModulePattern::compilations() - before, 1U);
  }
}

TEST(DeclaredFormats, ComeFromModelOptsFileBesideTheConfig) {
  const Folder folder;
  folder.write("hf_quant_config.json",
               R"({"quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": {
      "model.layers.0.mlp.experts": {"quant_algo": "NVFP4"},
      "model.layers.2.mlp.experts.0.down_proj": {"quant_algo": "FP8"}}}})");
  EXPECT_EQ(declared_by("null", folder),
            (Declared{DeclaredFormats{Format::nvfp4, InputFormat::nvfp4}, kPlain,
                      DeclaredFormats{Format::fp8_tensor, InputFormat::fp8_static}}));
}

TEST(DeclaredFormats, AnUnknownSchemeStillGivesTheShape) {
  EXPECT_EQ(declared_by(R"({"quant_method": "hqq"})"), Declared(3));
  EXPECT_EQ(declared_by(R"({"quant_method": "gptq", "bits": 3})"), Declared(3));
}

TEST(DeclaredFormats, RegularExpressionsAreCheckedAndCannotHang) {
  const auto ignoring = [](const std::string& pattern) {
    return declared_by(R"({"quant_method": "mxfp4", "ignore": ["re:)" + pattern + R"("]})");
  };
  EXPECT_EQ(ignoring("((.*)*)*!").front(), DeclaredFormats{Format::mxfp4});
  EXPECT_THAT(refusal_of([&] { return ignoring("("); }), testing::HasSubstr("regular expression '('"));
  EXPECT_THAT(refusal_of([&] { return ignoring(std::string(5000, '(')); }),
              testing::HasSubstr("the limit is 4096"));
}

}  // namespace
}  // namespace moekit::model_tests
