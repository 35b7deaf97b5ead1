#pragma once

#include <vector>

#include "models/json.h"

// The ways in which configs say which layers have experts. Each gives one flag for every layer.
namespace moekit::models::moe_layers {

std::vector<bool> all(const JsonField& config);
std::vector<bool> qwen(const JsonField& config);
std::vector<bool> deepseek(const JsonField& config);
std::vector<bool> minimax_m3(const JsonField& config);
std::vector<bool> nemotron(const JsonField& config);
std::vector<bool> step(const JsonField& config);
std::vector<bool> llama4(const JsonField& config);
std::vector<bool> gemma4(const JsonField& config);
std::vector<bool> ernie(const JsonField& config);
std::vector<bool> longcat(const JsonField& config);

// A layer's entry in a list that has one for each layer.
JsonField entry_for(const JsonField& list, int layer);

}  // namespace moekit::models::moe_layers
