#include <rapidcheck.h>

#include "models/config.h"
#include "models/tiny_checkpoint.h"

namespace moekit::model_tests {
namespace {

template <typename Property>
void check_seeded(int cases, Property property) {
  const auto result = rc::detail::checkTestable(property, rc::detail::TestMetadata{},
                                                rc::detail::TestParams{.seed = 1, .maxSuccess = cases});
  std::ostringstream report;
  rc::detail::printResultMessage(result, report);
  EXPECT_TRUE(result.template is<rc::detail::SuccessResult>()) << report.str();
}

std::size_t pick_below(std::size_t end) {
  return *rc::gen::resize(100, rc::gen::inRange<std::size_t>(0, end));
}

template <typename Items>
auto pick(const Items& items) {
  return items[pick_below(std::size(items))];
}

Json::Value pick_value() {
  static const Json::Value values = [] {
    Json::Value parsed;
    std::istringstream(R"([null, true, -1, 0, 1, 2, 3, 8, 32, 64, 96, 4097, 2147483647, 9223372036854775807,
      0.5, 1e300, "", "F16", "I32", "F4", "sparse", [], [0], [0, 32], [32, 64], [2, 4], [8], [[]], {}])") >>
        parsed;
    return parsed;
  }();
  return values[static_cast<int>(pick_below(values.size()))];
}

void assert_right_or_refused(const Folder& folder, const std::string& bytes) {
  try {
    RC_ASSERT(has_the_weights(load_file(folder, bytes)));
  } catch (const InvalidInput& error) {
    RC_ASSERT(std::string(error.what()).starts_with(folder / "model.safetensors"));
  }
}

FileImage pick_file() { return FileImage(pick_below(2) == 0 ? stacked_tensors() : per_expert_tensors()); }

TEST(Mutation, ChangedHeaderBytesNeverGiveOtherWeights) {
  const Folder folder;
  check_seeded(2000, [&] {
    const FileImage file = pick_file();
    std::string bytes = file.bytes();
    const std::size_t header_end = bytes.size() - file.data.size();
    for (std::size_t changes = 1 + pick_below(3); changes > 0; --changes) {
      const char plausible = pick(std::string_view("0123456789 ,:-e.\"[]{}"));
      bytes[pick_below(header_end)] = pick_below(4) == 0 ? static_cast<char>(pick_below(256)) : plausible;
    }
    assert_right_or_refused(folder, bytes);
  });
}

TEST(Mutation, ChangedHeaderFieldsNeverGiveOtherWeights) {
  const Folder folder;
  check_seeded(2000, [&] {
    FileImage file = pick_file();
    // Descends to a tensor's entry, one of its fields, or one of their numbers.
    Json::Value* value = &file.header;
    do {
      value = &*std::next(value->begin(), static_cast<int>(pick_below(value->size())));
    } while (!value->empty() && (value->isObject() || value->isArray()) && pick_below(4) != 0);
    *value = pick_value();
    assert_right_or_refused(folder, file.bytes());
  });
}

TEST(Mutation, AChangedConfigIsValidOrRefused) {
  std::vector<Json::Value> configs;
  for (const char* name :
       {"deepseek-v3", "gpt-oss-20b", "minimax-m2.5", "qwen3-next-80b-a3b", "step-3.5-flash"}) {
    configs.push_back(read_json(real_config(name)));
  }
  check_seeded(2000, [&] {
    Json::Value config = pick(configs);
    config[pick(config.getMemberNames())] = pick_value();
    try {
      const Model model =
          models::read_config(models::JsonField::parse(json_text(config), "config.json")).model;
      const LayerSpec spec(model.first_moe_layer().block.experts);
      RC_ASSERT(spec->top_k <= spec->experts);
    } catch (const InvalidInput& error) {
      RC_ASSERT(std::string(error.what()).starts_with("config.json: "));
    }
  });
}

}  // namespace
}  // namespace moekit::model_tests
