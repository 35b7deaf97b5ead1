#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

// Parameters, FLOPs and MFU of a whole model, from its config.json. docs/flops.md has the formulas.
namespace moekit {

// A large batch of long sequences passes 2^64 FLOPs. No step within the limits below passes 2^128.
using Count = __uint128_t;

inline constexpr std::int64_t kMaxSequenceLength = std::int64_t{1} << 31;
inline constexpr std::int64_t kMaxStepTokens = std::int64_t{1} << 44;

// Every weight is frozen, and some matrices have adapters.
struct LoraRun {
  std::int64_t rank = 0;
  // The routed experts' rank is `rank` over top-k, rounded down.
  bool moe_rank_scaling = false;
  // Module names as in transformers, such as "q_proj" or "experts". Empty for the default set.
  std::vector<std::string> targets{};
};

struct TrainingStep {
  // The documents of one row.
  std::vector<std::int64_t> lengths{};
  std::int64_t batch = 1;
  // The step runs the multi-token prediction layers that the config declares.
  bool mtp = false;
  std::optional<LoraRun> lora{};
};

struct Cost {
  // These two leave adapters out.
  Count total_params = 0;
  Count active_params = 0;
  Count trainable_params = 0;
  Count forward_flops = 0;
  Count train_flops = 0;
  // The part of `train_flops` that uses no weight: attention scores and recurrent states.
  Count sequence_flops = 0;
};

// All the blocks of one kind, such as "sliding_attention" or "experts".
struct BlockCost : Cost {
  std::string kind{};
  int count = 0;
};

struct ModelCost : Cost {
  // Of the text model.
  std::string model_type{};
  std::int64_t tokens = 0;
  Count embedding_params = 0;
  // What the multi-token prediction layers add, whether or not the step runs them.
  Count mtp_params = 0;
  Count mtp_flops = 0;
  // They add up to the totals.
  std::vector<BlockCost> blocks{};
  // The kinds of block in each decoder layer.
  std::vector<std::vector<std::string>> layers{};
  // What the counts leave out or round.
  std::vector<std::string> notes{};
};

// `path` is a config.json, or a folder that holds one.
ModelCost count_flops(const std::string& path, const TrainingStep& step);

struct StepTime {
  double seconds = 0;
  std::int64_t devices = 1;
  // Of one device.
  double peak_tflops = 0;
};

struct Utilization {
  double tokens_per_s = 0;
  double tflops_per_device = 0;
  // A fraction of the peak.
  double mfu = 0;
};

Utilization utilization(const ModelCost& cost, const StepTime& time);
// The dense bf16 peak of a GPU such as "h100".
double peak_tflops_of(std::string_view gpu);

}  // namespace moekit
