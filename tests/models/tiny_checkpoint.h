#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <numeric>
#include <vector>

#include "layer/scalar.h"
#include "models/fixtures.h"
#include "moekit/checkpoint.h"

// A Qwen3-MoE of one layer, written here byte by byte so that tests can damage any part of it.
namespace moekit::model_tests {

inline constexpr int kExperts = 3;
inline constexpr int kHidden = 4;
inline constexpr int kInter = 2;
inline constexpr int kMatrix = kHidden * kInter;

inline const std::string kBlock = "model.layers.0.mlp.";
inline const std::string kConfig = R"({"model_type": "qwen3_moe", "num_hidden_layers": 1, "num_experts": 3,
  "num_experts_per_tok": 2, "hidden_size": 4, "moe_intermediate_size": 2, "hidden_act": "silu"})";

// It holds fp32 values that count up from `first`.
struct Counting {
  std::vector<int> shape;
  int first = 0;
};
using Tensors = std::map<std::string, Counting>;

inline Tensors per_expert_tensors() {
  Tensors tensors = {{kBlock + "gate.weight", {{kExperts, kHidden}, 2000}}};
  for (int expert = 0; expert < kExperts; ++expert) {
    const std::string name = kBlock + "experts." + std::to_string(expert);
    tensors[name + ".gate_proj.weight"] = {{kInter, kHidden}, 2 * expert * kMatrix};
    tensors[name + ".up_proj.weight"] = {{kInter, kHidden}, (2 * expert + 1) * kMatrix};
    tensors[name + ".down_proj.weight"] = {{kHidden, kInter}, 1000 + expert * kMatrix};
  }
  return tensors;
}

// The same weights.
inline Tensors stacked_tensors() {
  return {{kBlock + "gate.weight", {{kExperts, kHidden}, 2000}},
          {kBlock + "experts.gate_up_proj", {{kExperts, 2 * kInter, kHidden}, 0}},
          {kBlock + "experts.down_proj", {{kExperts, kHidden, kInter}, 1000}}};
}

struct FileImage {
  Json::Value header{Json::objectValue};
  std::string data;

  explicit FileImage(const Tensors& tensors) {
    for (const auto& [name, tensor] : tensors) {
      Json::Value& entry = header[name];
      entry["dtype"] = "F32";
      for (const int size : tensor.shape) entry["shape"].append(size);
      std::vector<float> values(
          std::accumulate(tensor.shape.begin(), tensor.shape.end(), 1, std::multiplies()));
      std::iota(values.begin(), values.end(), static_cast<float>(tensor.first));
      entry["data_offsets"].append(Json::UInt64{data.size()});
      data.append(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float));
      entry["data_offsets"].append(Json::UInt64{data.size()});
    }
  }

  // The data start `misalignment` bytes past a multiple of 8.
  [[nodiscard]] std::string bytes(std::size_t misalignment = 0) const {
    std::string text = json_text(header);
    while (text.size() % 8 != misalignment) text += ' ';
    const std::uint64_t size = text.size();
    return std::string(reinterpret_cast<const char*>(&size), sizeof(size)) + text + data;
  }
};

inline LoadedBlock load_file(const Folder& folder, const std::string& bytes) {
  folder.write("config.json", kConfig);
  folder.write("model.safetensors", bytes);
  return Checkpoint(folder.path()).load_block(0);
}

// Whether the views give exactly the weights above.
inline bool has_the_weights(const LoadedBlock& block) {
  const auto counts_from = [](const TensorView& view, int expert, int first) {
    for (int index = 0; index < kMatrix; ++index) {
      const std::int64_t offset = expert * view.strides[0] + index / view.shape[2] * view.strides[1] +
                                  index % view.shape[2] * view.strides[2];
      if (load_float(view.data, view.dtype, offset) != static_cast<float>(first + index)) return false;
    }
    return true;
  };
  const ExpertWeights& experts = block.weights.experts;
  const TensorView& router = block.weights.router.weight;
  bool right = load_float(router.data, router.dtype, kExperts * kHidden - 1) == 2011;
  for (int expert = 0; expert < kExperts; ++expert) {
    right = right && counts_from(experts.gate.weight, expert, 2 * expert * kMatrix) &&
            counts_from(experts.up.weight, expert, (2 * expert + 1) * kMatrix) &&
            counts_from(experts.down.weight, expert, 1000 + expert * kMatrix);
  }
  return right;
}

}  // namespace moekit::model_tests
