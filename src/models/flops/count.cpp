#include "models/flops/count.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>

#include "layer/fail.h"
#include "models/config.h"
#include "models/flops/description.h"
#include "models/mapped_file.h"

namespace moekit::models {
namespace {

// FLOPs for each multiply-add. A frozen matrix needs its input's gradient, but not its own.
constexpr int kForward = 2;
constexpr int kFrozen = 4;
constexpr int kTrained = 6;

Count triangle(Count length) { return length * (length + 1) / 2; }

Count pairs_in(Count length, Reach reach) {
  const Count size = reach.size;
  if (reach.kind == Reach::Kind::causal || length <= size) return triangle(length);
  if (reach.kind == Reach::Kind::window) return triangle(size) + (length - size) * size;
  return length / size * triangle(size) + triangle(length % size);
}

std::int64_t tokens_of(const TrainingStep& step) {
  if (step.batch < 1) fail("the batch must be at least 1, got {}", step.batch);
  if (step.lengths.empty()) fail("a row needs at least one sequence length");
  Count row = 0;
  for (const std::int64_t length : step.lengths) {
    if (length < 1 || length > kMaxSequenceLength) {
      fail("a sequence length must be from 1 to {}, got {}", kMaxSequenceLength, length);
    }
    row += length;
  }
  const Count tokens = row * step.batch;
  if (tokens > kMaxStepTokens) fail("the step has {} tokens, and the limit is {}", tokens, kMaxStepTokens);
  return static_cast<std::int64_t>(tokens);
}

void add(Cost& sum, const Cost& part) {
  for (Count Cost::*field : {&Cost::total_params, &Cost::active_params, &Cost::trainable_params,
                             &Cost::forward_flops, &Cost::train_flops, &Cost::sequence_flops}) {
    sum.*field += part.*field;
  }
}

class Counter {
 public:
  Counter(const TrainingStep& step, std::int64_t tokens) : step_(step), tokens_(tokens) {}

  Cost cost_of(const ModelBlock& block) {
    Cost cost;
    cost.total_params = cost.active_params = block.other_params;
    Count met = 0;
    Count adapters = 0;
    for (const Weight& weight : block.weights) {
      const Count size = static_cast<Count>(weight.in) * weight.out;
      const Count stored = size + (weight.bias ? weight.out : 0);
      const Count adapter = static_cast<Count>(rank_of(weight)) * (weight.in + weight.out);
      cost.total_params += stored * weight.copies;
      cost.active_params += stored * std::min(weight.used, weight.copies);
      cost.trainable_params += adapter * weight.copies;
      met += size * weight.used;
      adapters += adapter * weight.used;
    }
    if (!step_.lora) cost.trainable_params = cost.total_params;
    const Count weightless = block.pair_macs * pairs(block.reach) + block.token_macs * tokens_;
    cost.forward_flops = kForward * ((met + adapters) * tokens_ + weightless);
    cost.sequence_flops = kTrained * weightless;
    cost.train_flops =
        ((step_.lora ? kFrozen : kTrained) * met + kTrained * adapters) * tokens_ + cost.sequence_flops;
    return cost;
  }

  // Once every block is counted.
  void check_lora(std::vector<std::string>& notes) const {
    if (!step_.lora) return;
    for (const std::string& target : step_.lora->targets) {
      if (!adaptable_.contains(target)) {
        fail("LoRA target '{}' is not in this model, which has {}", target, fmt::join(adaptable_, ", "));
      }
    }
    if (!rounding_.empty()) notes.push_back(rounding_);
  }

 private:
  Count pairs(Reach reach) {
    const auto [found, is_new] = pairs_.try_emplace({reach.kind, reach.size});
    if (is_new) {
      for (const std::int64_t length : step_.lengths) found->second += pairs_in(length, reach) * step_.batch;
    }
    return found->second;
  }

  std::int64_t rank_of(const Weight& weight) {
    if (!step_.lora || weight.adapter == Weight::Adapter::never) return 0;
    const LoraRun& lora = *step_.lora;
    adaptable_.insert(weight.name);
    const bool adapted = lora.targets.empty() ? weight.adapter == Weight::Adapter::by_default
                                              : std::ranges::count(lora.targets, weight.name) > 0;
    if (!adapted) return 0;
    if (!lora.moe_rank_scaling || weight.name != kRoutedExperts) return lora.rank;
    const std::int64_t rank = lora.rank / weight.used;
    if (rank == 0)
      fail("moe_rank_scaling needs a rank of at least top-k, {}, got {}", weight.used, lora.rank);
    if (lora.rank % weight.used != 0) {
      rounding_ = fmt::format("Rank {} is no multiple of top-k, {}: the experts get rank {}.", lora.rank,
                              weight.used, rank);
    }
    return rank;
  }

  const TrainingStep& step_;
  Count tokens_;
  std::map<std::pair<Reach::Kind, std::int64_t>, Count> pairs_;
  std::set<std::string_view> adaptable_;
  std::string rounding_;
};

void add_block(ModelCost& model, std::string_view kind, const Cost& cost) {
  auto row = std::ranges::find(model.blocks, kind, &BlockCost::kind);
  if (row == model.blocks.end()) row = model.blocks.insert(row, BlockCost{{}, std::string(kind)});
  ++row->count;
  add(*row, cost);
  add(model, cost);
}

}  // namespace

ModelCost count_config(const JsonField& root, const TrainingStep& step) {
  ModelCost cost;
  cost.tokens = tokens_of(step);
  if (step.lora && (step.lora->rank < 1 || step.lora->rank > kMaxWidth)) {
    fail("the LoRA rank must be from 1 to {}, got {}", kMaxWidth, step.lora->rank);
  }
  const Description model = describe(root);
  if (step.mtp && model.mtp.empty()) fail("{}: declares no multi-token prediction layers", root.source());
  cost.model_type = model.model_type;
  cost.embedding_params = model.embedding.other_params;

  Counter counter(step, cost.tokens);
  add_block(cost, model.embedding.kind, counter.cost_of(model.embedding));
  for (const Blocks& layer : model.layers) {
    std::vector<std::string>& kinds = cost.layers.emplace_back();
    for (const ModelBlock& block : layer) {
      add_block(cost, block.kind, counter.cost_of(block));
      kinds.emplace_back(block.kind);
    }
  }
  for (const ModelBlock& block : model.output) add_block(cost, block.kind, counter.cost_of(block));
  for (const ModelBlock& block : model.mtp) {
    const Cost part = counter.cost_of(block);
    cost.mtp_params += part.total_params;
    cost.mtp_flops += part.train_flops;
    if (step.mtp) add_block(cost, block.kind, part);
  }

  if (!model.outer_type.empty()) {
    cost.notes.push_back(fmt::format(
        "This is the text model of a vision-language config ({}). The vision tower is not counted.",
        model.outer_type));
  }
  if (!model.mtp.empty() && !step.mtp) {
    cost.notes.emplace_back("The config declares multi-token prediction layers, which the totals leave out.");
  }
  counter.check_lora(cost.notes);
  return cost;
}

}  // namespace moekit::models

namespace moekit {

ModelCost count_flops(const std::string& path, const TrainingStep& step) {
  if (!models::path_exists(path) && std::ranges::count(preset_names(), path) > 0) {
    fail("'{}' is a preset, which describes one MoE layer; counting needs the model's config.json", path);
  }
  const std::string file = models::is_folder(path) ? models::path_in(path, "config.json") : path;
  return models::count_config(models::JsonField::read(file, models::kMaxConfigBytes, models::kConfigLimits),
                              step);
}

Utilization utilization(const ModelCost& cost, const StepTime& time) {
  // The bounds keep every result finite.
  const auto is_amount = [](double value) { return value >= 1e-30 && value <= 1e30; };
  if (!is_amount(time.seconds))
    fail("the step time must be a positive number of seconds, got {}", time.seconds);
  if (time.devices < 1) fail("there must be at least 1 device, got {}", time.devices);
  if (!is_amount(time.peak_tflops))
    fail("the peak must be a positive number of TFLOP/s, got {}", time.peak_tflops);
  const double tflops =
      static_cast<double>(cost.train_flops) / time.seconds / static_cast<double>(time.devices) / 1e12;
  return {static_cast<double>(cost.tokens) / time.seconds, tflops, tflops / time.peak_tflops};
}

double peak_tflops_of(std::string_view gpu) {
  static const std::map<std::string_view, double> peaks = {{"a100", 312}, {"b200", 2250}, {"gb200", 2500},
                                                           {"h100", 989}, {"h200", 989},  {"l40s", 362}};
  std::vector<std::string_view> names;
  for (const auto& [name, peak] : peaks) {
    if (std::ranges::equal(name, gpu, {}, {}, [](unsigned char letter) { return std::tolower(letter); }))
      return peak;
    names.push_back(name);
  }
  fail("unknown GPU '{}': give its peak in TFLOP/s, or one of {}", gpu, fmt::join(names, ", "));
}

}  // namespace moekit
