#include <sys/stat.h>

#include "models/tiny_checkpoint.h"

namespace moekit::model_tests {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
namespace fs = std::filesystem;

const std::string kIndex = "model.safetensors.index.json";
const std::string kVictim = kBlock + "experts.1.up_proj.weight";

// `kVictim` alone is in b.safetensors, and another layer in a shard that was never downloaded.
Json::Value write_shards(const Folder& folder) {
  Tensors rest = per_expert_tensors();
  Json::Value index;
  for (const auto& [name, tensor] : rest) index["weight_map"][name] = "a.safetensors";
  index["weight_map"][kVictim] = "b.safetensors";
  index["weight_map"]["model.layers.1.mlp.gate.weight"] = "absent.safetensors";
  folder.write("b.safetensors", FileImage({{kVictim, rest.extract(kVictim).mapped()}}).bytes());
  folder.write("a.safetensors", FileImage(rest).bytes());
  folder.write(kIndex, json_text(index));
  folder.write("config.json", kConfig);
  return index;
}

std::string refusal_of_folder(const Folder& folder) {
  return refusal_of([&] { return Checkpoint(folder.path()).load_block(0); });
}

TEST(Checkpoint, BothStoragesGiveTheSameWeightsAtAnyAlignment) {
  for (const Tensors& tensors : {per_expert_tensors(), stacked_tensors()}) {
    for (const std::size_t misalignment : {0, 1, 2, 4}) {
      const Folder folder;
      const LoadedBlock block = load_file(folder, FileImage(tensors).bytes(misalignment));
      EXPECT_TRUE(has_the_weights(block));
      EXPECT_EQ(block.spec.experts.format, Format::fp32);
      EXPECT_EQ(reinterpret_cast<std::uintptr_t>(block.weights.experts.down.weight.data) % sizeof(float), 0);
    }
  }
}

TEST(Checkpoint, StackedTensorsAreUsedInPlace) {
  const Folder folder;
  const BlockWeights weights = load_file(folder, FileImage(stacked_tensors()).bytes()).weights;
  // The file holds down, gate_up and the router end to end.
  const auto address = [](const TensorView& view) { return reinterpret_cast<std::uintptr_t>(view.data); };
  EXPECT_EQ(address(weights.experts.gate.weight) - address(weights.experts.down.weight),
            4 * kExperts * kMatrix);
  EXPECT_EQ(address(weights.router.weight) - address(weights.experts.gate.weight), 8 * kExperts * kMatrix);
}

TEST(Checkpoint, FilesMayBeLinksIntoACache) {
  const Folder blobs;
  const Folder snapshot;
  write_shards(blobs);
  for (const auto& file : fs::directory_iterator(blobs.path())) {
    fs::create_symlink(fs::relative(file, snapshot.path()), snapshot / file.path().filename());
  }
  EXPECT_TRUE(has_the_weights(Checkpoint(snapshot.path()).load_block(0)));
}

TEST(Checkpoint, ShardNamesMustStayInsideTheFolder) {
  const Folder folder;
  Json::Value index = write_shards(folder);
  const std::string back_in = "../" + fs::path(folder.path()).filename().string() + "/b.safetensors";
  for (const std::string& shard : {folder / "b.safetensors", back_in, "sub/../" + back_in, std::string(".."),
                                   std::string(), std::string("b.safetensors\0x", 15)}) {
    index["weight_map"][kVictim] = shard;
    folder.write(kIndex, json_text(index));
    EXPECT_THAT(refusal_of_folder(folder),
                AllOf(HasSubstr(kIndex), HasSubstr(kVictim), HasSubstr("inside the checkpoint's folder")));
  }
}

TEST(Checkpoint, ABadShardIsNamedWithItsTensor) {
  const std::pair<void (*)(const std::string&), const char*> cases[] = {
      {[](const std::string&) {}, "No such file"},
      {[](const std::string& path) { fs::create_symlink("gone", path); }, "No such file"},
      {[](const std::string& path) { fs::create_directory(path); }, "not a regular file"},
      {[](const std::string& path) { mkfifo(path.c_str(), S_IRUSR); }, "not a regular file"},
      {[](const std::string& path) { std::ofstream{path}; }, "is empty"},
      {[](const std::string& path) { std::ofstream(path) << "abc"; }, "is truncated"},
      {[](const std::string& path) { std::ofstream(path) << "<!DOCTYPE html>"; }, "no safetensors file"},
      {[](const std::string& path) { std::ofstream(path) << "version https://git-lfs"; }, "Git LFS pointer"},
      {[](const std::string& path) { std::ofstream(path) << FileImage(Tensors{}).bytes(); }, "has no tensor"},
  };
  for (const auto& [replace, cause] : cases) {
    const Folder folder;
    write_shards(folder);
    fs::remove(folder / "b.safetensors");
    replace(folder / "b.safetensors");
    EXPECT_THAT(refusal_of_folder(folder),
                AllOf(HasSubstr("b.safetensors"), HasSubstr(kVictim), HasSubstr(cause)));
  }
}

TEST(Checkpoint, ABadIndexIsNamed) {
  const Folder folder;
  write_shards(folder);
  for (const char* text :
       {"{", "{}", R"({"weight_map": []})", R"({"weight_map": {"a": 1}})", R"({"weight_map": {}})"}) {
    folder.write(kIndex, text);
    EXPECT_THAT(refusal_of_folder(folder), HasSubstr(kIndex)) << text;
  }
  fs::remove(folder / kIndex);
  EXPECT_THAT(refusal_of_folder(folder), HasSubstr("has neither model.safetensors nor"));
}

TEST(Checkpoint, AnyMissingTensorIsNamed) {
  for (const Tensors& whole : {per_expert_tensors(), stacked_tensors()}) {
    for (const auto& [name, tensor] : whole) {
      Tensors rest = whole;
      rest.erase(name);
      EXPECT_THAT(refusal_of([&] { load_file(Folder(), FileImage(rest).bytes()); }),
                  HasSubstr("model.safetensors: has no tensor '" + name + "'"));
    }
  }
}

TEST(Checkpoint, ABiasThatTheConfigLacksIsNotDropped) {
  Tensors tensors = per_expert_tensors();
  tensors[kBlock + "experts.2.down_proj.bias"] = {{kHidden}};
  EXPECT_THAT(refusal_of([&] { load_file(Folder(), FileImage(tensors).bytes()); }),
              HasSubstr("experts.2.down_proj.bias' should not exist"));
}

TEST(Checkpoint, ABadEntryIsNamed) {
  const std::pair<const char*, const char*> cases[] = {
      {R"({"shape": [4, 2]})", "is [4, 2], but must be [2, 4] according to config.json"},
      {R"({"shape": [1, 1, 1, 2, 4]})", "but must be [2, 4]"},
      {R"({"shape": [2, 5]})", "does not fill exactly its bytes"},
      {R"({"shape": [-2, -4]})", "must be an integer from 0"},
      {R"({"shape": [4294967296, 4294967296]})", "impossibly large"},
      {R"({"shape": null})", "shape' is missing"},
      {R"({"dtype": "F33"})", "unknown type 'F33'"},
      {R"({"dtype": "I32"})", "is I32, but must be F32, F16 or BF16"},
      {R"({"dtype": "F8_E4M3", "shape": [8, 4]})", "is F8_E4M3"},
      {R"({"dtype": "BF16", "shape": [4, 4]})", "is BF16, but"},
      {R"({"data_offsets": [0]})", "must be two offsets"},
      {R"({"data_offsets": [32, 0]})", "does not fill exactly its bytes"},
      {R"({"data_offsets": [4, 36]})", "starts at byte 4"},
      {R"({"data_offsets": [18446744073709551584, 0]})", "must be an integer from 0"},
  };
  for (const auto& [changes, cause] : cases) {
    FileImage file(per_expert_tensors());
    Json::Value fields;
    std::istringstream(changes) >> fields;
    for (const std::string& key : fields.getMemberNames()) file.header[kVictim][key] = fields[key];
    EXPECT_THAT(refusal_of([&] { load_file(Folder(), file.bytes()); }),
                AllOf(HasSubstr("model.safetensors"), HasSubstr(kVictim), HasSubstr(cause)));
  }
}

TEST(Checkpoint, AFileOfAnyOtherLengthIsRefused) {
  const Folder folder;
  const std::string whole = FileImage(stacked_tensors()).bytes();
  for (std::size_t size = 1; size < whole.size(); ++size) {
    ASSERT_THAT(refusal_of([&] { load_file(folder, whole.substr(0, size)); }),
                AllOf(HasSubstr("model.safetensors"), HasSubstr("is truncated")));
  }
  EXPECT_THAT(refusal_of([&] { load_file(folder, whole.substr(0, whole.size() - 5)); }),
              HasSubstr("mlp.gate.weight' is cut off: the file is truncated, and lacks its last 5 bytes"));
  EXPECT_THAT(refusal_of([&] { load_file(folder, whole + "xy"); }),
              HasSubstr("2 bytes after its last tensor"));
}

TEST(Checkpoint, AnUnknownQuantisationIsRefusedByName) {
  const Folder folder;
  Json::Value config = read_json(real_config("gpt-oss-20b"));
  config["quantization_config"]["quant_method"] = "hqq";
  folder.write("config.json", json_text(config));
  EXPECT_THAT(refusal_of<Unsupported>([&] { Checkpoint{folder.path()}; }),
              HasSubstr("quantised with hqq cannot be read"));
}

}  // namespace
}  // namespace moekit::model_tests
