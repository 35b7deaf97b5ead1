#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "models/json.h"
#include "moekit/model.h"

// The blocks that models are made of, each reduced to what counting needs.
namespace moekit::models {

// With kMaxWidth and kMaxLayers, these keep a block's sizes within 64 bits and a step's FLOPs within 128.
inline constexpr int kMaxHeads = 4096;
inline constexpr int kMaxHeadSize = 4096;
inline constexpr int kMaxVocabulary = 1 << 24;

// A matrix, or a stack of them.
struct Weight {
  enum class Adapter : std::uint8_t { by_default, if_named, never };

  // Of its module in transformers.
  std::string_view name;
  std::int64_t in = 0;
  std::int64_t out = 0;
  bool bias = false;
  Adapter adapter = Adapter::by_default;
  // How many the block holds, and how many of them a token meets. One that another block holds has none.
  int copies = 1;
  int used = 1;
};

inline constexpr std::string_view kRoutedExperts = "experts";

// The keys that a query sees, itself included.
struct Reach {
  enum class Kind : std::uint8_t { causal, window, chunk };

  Kind kind = Kind::causal;
  std::int64_t size = 0;
};

struct ModelBlock {
  std::string_view kind;
  std::vector<Weight> weights{};
  // Norms, sinks, decay rates and tables.
  std::int64_t other_params = 0;
  // The multiply-adds that use no weight, for each query-key pair and for each token.
  std::int64_t pair_macs = 0;
  Reach reach{};
  std::int64_t token_macs = 0;
};

using Blocks = std::vector<ModelBlock>;

struct GroupedAttention {
  enum class QkNorm : std::uint8_t { none, per_head, whole };
  enum class Gate : std::uint8_t { none, per_channel, per_head };

  std::int64_t hidden = 0;
  std::int64_t heads = 0;
  std::int64_t kv_heads = 0;
  std::int64_t head_size = 0;
  bool qkv_bias = false;
  bool output_bias = false;
  QkNorm qk_norm = QkNorm::none;
  Gate gate = Gate::none;
  bool sinks = false;
  Reach reach{};
};

std::int64_t hidden_size(const JsonField& config);
// A field whose null means "none", and whose absence would mean some default of the model's code.
JsonField nullable(const JsonField& config, std::string_view key);

ModelBlock grouped_attention(const GroupedAttention& attention);
ModelBlock latent_attention(const JsonField& config);
ModelBlock sparse_latent_attention(const JsonField& config);
ModelBlock indexer(const JsonField& config);
// Qwen3-Next fuses the input projections in pairs, which gives it fewer adapters.
ModelBlock gated_deltanet(const JsonField& config, bool fused_inputs);
ModelBlock mamba2(const JsonField& config);
ModelBlock dense_mlp(std::int64_t hidden, std::int64_t inter, bool gated, bool bias);
Blocks mixture_of_experts(const MoeLayer& layer);

}  // namespace moekit::models
