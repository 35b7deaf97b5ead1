#include "moekit/plan.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <map>

#include "layer/check.h"
#include "layer/fail.h"
#include "plan/backends.h"
#include "plan/chunks.h"
#include "plan/devices.h"
#include "plan/packing.h"
#include "plan/table_lookup.h"
#include "plan/table_review.h"

namespace moekit {
namespace {

std::vector<TacticInfo> tactics_of(const Backend& backend, const LayerSpec& spec, Device device) {
  std::vector<TacticInfo> tactics;
  for (const std::string& kernel : backend.tactics()) {
    const int tactic = static_cast<int>(tactics.size());
    tactics.push_back({fmt::format("{}.{}", backend.name(), kernel), backend.refusal(tactic, spec, device),
                       !backend.invariant_arithmetic(tactic).empty()});
  }
  return tactics;
}

// What a tactic is called when it has run on quantised weights, by the type of its products.
using KernelNames = std::map<DType, std::string>;

KernelNames kernel_names(const TacticInfo& tactic, Format format) {
  KernelNames names;
  for (const DType type : {DType::fp32, DType::fp16, DType::bf16, DType::fp8_e4m3, DType::int8}) {
    names[type] = fmt::format("{} ({} as {})", tactic.name, name_of(format), name_of(type));
  }
  return names;
}

// A back end that the plan may use.
struct Candidate {
  const Backend* backend;
  std::vector<TacticInfo> tactics;
  std::optional<int> forced_tactic;
  std::unique_ptr<Executor> executor;
  // For each tactic; empty with plain weights.
  std::vector<KernelNames> quantized_names{};

  [[nodiscard]] std::string_view kernel_name(int tactic, const ExpertWeights& weights) const {
    if (quantized_names.empty()) return tactics[tactic].name;
    return quantized_names[tactic].at(executor->product_type(tactic, weights));
  }

  [[nodiscard]] int tactic_for(const ExpertWeights& weights, const Batch& batch) const {
    return forced_tactic ? *forced_tactic : std::max(executor->preferred_tactic(weights, batch), 0);
  }
};

// One tactic of a candidate.
struct Choice {
  const Candidate* candidate = nullptr;
  int tactic = 0;

  bool operator==(const Choice&) const = default;
  [[nodiscard]] const TacticInfo& info() const { return candidate->tactics[tactic]; }
  [[nodiscard]] std::string_view name(const ExpertWeights& weights) const {
    return candidate->kernel_name(tactic, weights);
  }
  [[nodiscard]] Refusal refusal(const ExpertWeights& weights, const Batch& batch) const {
    return candidate->executor->refusal(tactic, weights, batch);
  }
  [[nodiscard]] bool rounds_as(const Choice& other) const {
    return candidate != nullptr && !info().refusal &&
           candidate->backend->invariant_arithmetic(tactic) ==
               other.candidate->backend->invariant_arithmetic(other.tactic);
  }
};

[[noreturn]] void refuse(const Choice& choice, const ExpertWeights& weights, const Batch& batch,
                         std::string_view remark = "") {
  fail<Unsupported>("{} cannot run these tensors: {}{}", choice.info().name,
                    choice.refusal(weights, batch).value_or(""), remark);
}

// What the tuning tables say of one bucket.
struct Tuned {
  // It has no candidate if no row can be used.
  Choice choice{};
  // The row, or why there is none to use.
  std::string note{};
};

// Takes the first of `rows` whose kernel the plan may run.
Tuned first_usable(const std::vector<TableRow>& rows, const std::vector<Candidate>& candidates) {
  Tuned unusable;
  for (const TableRow& row : rows) {
    const std::string& kernel = row.first.kernel;
    std::optional<std::string> obstacle = why_stale(row);
    for (const Candidate& candidate : candidates) {
      const auto tactic = std::ranges::find(candidate.tactics, kernel, &TacticInfo::name);
      if (obstacle || tactic == candidate.tactics.end()) continue;
      obstacle = tactic->refusal;
      if (obstacle) continue;
      return {
          {&candidate, static_cast<int>(tactic - candidate.tactics.begin())},
          fmt::format("{} has {} at {} us for {} tokens", row.place, kernel, row.time_us, row.key.tokens)};
    }
    if (!unusable.note.empty()) continue;
    unusable.note = fmt::format("{} is not used: {}", row.place,
                                obstacle.value_or(fmt::format("this plan cannot use {}", kernel)));
  }
  return unusable;
}

std::vector<Candidate> prepare_candidates(const LayerSpec& spec, Device device, const PlanOptions& options,
                                          std::int64_t chunk_tokens) {
  const std::string_view wanted = options.tactic;
  std::vector<Candidate> candidates;
  std::vector<std::string> known;
  std::vector<std::string> reasons;
  for (const Backend* backend : backends_for(device.kind)) {
    Candidate candidate{
        .backend = backend, .tactics = tactics_of(*backend, spec, device), .forced_tactic{}, .executor{}};
    bool usable = false;
    for (int index = 0; index < std::ssize(candidate.tactics); ++index) {
      TacticInfo& tactic = candidate.tactics[index];
      if (options.batch_invariant && !tactic.batch_invariant && !tactic.refusal)
        tactic.refusal = "it is not batch-invariant";
      known.push_back(tactic.name);
      if (is_quantized(spec->format)) candidate.quantized_names.push_back(kernel_names(tactic, spec->format));
      if (tactic.name == wanted) {
        candidate.forced_tactic = index;
      } else if (!wanted.empty() && wanted != backend->name()) {
        continue;
      }
      if (tactic.refusal) reasons.push_back(fmt::format("{}: {}", tactic.name, *tactic.refusal));
      usable = usable || !tactic.refusal;
    }
    if (!usable) continue;
    candidate.executor = backend->prepare(spec, device, chunk_tokens);
    candidate.executor->set_total_experts(options.total_experts);
    candidates.push_back(std::move(candidate));
  }
  if (!candidates.empty()) return candidates;
  if (reasons.empty()) {
    fail("unknown tactic '{}'; those for {} are {}", wanted, device.name(), fmt::join(known, ", "));
  }
  fail<Unsupported>("cannot run {} on {}: {}", spec.describe(), device.name(), fmt::join(reasons, "; "));
}

}  // namespace

std::string_view name_of(TacticOrigin origin) {
  if (origin == TacticOrigin::tuned) return "tuned";
  return origin == TacticOrigin::forced ? "forced" : "cost_model";
}

std::vector<TacticInfo> list_tactics(const LayerSpec& spec, Device device) {
  require_available(device);
  std::vector<TacticInfo> all;
  for (const Backend* backend : backends_for(device.kind)) {
    for (TacticInfo& tactic : tactics_of(*backend, spec, device)) all.push_back(std::move(tactic));
  }
  return all;
}

struct Plan::State {
  LayerSpec spec;
  Device device;
  Chunks chunks;
  std::vector<Candidate> candidates;
  bool batch_invariant;
  std::array<Tuned, kBucketCount> tuned{};

  // Rows are timed in chunks of the default length, so only shorter chunks change the bucket.
  [[nodiscard]] int bucket_of(const Batch& batch) const {
    const bool short_chunks = chunks.longest() < kDefaultChunkTokens;
    return bucket_index(short_chunks ? chunks.length_for(batch.tokens()) : batch.tokens());
  }

  [[nodiscard]] Batch first_chunk(const Batch& batch) const {
    return batch.slice(0, chunks.length_for(batch.tokens()));
  }

  [[nodiscard]] Choice choose(const ExpertWeights& weights, const Batch& batch) const {
    check_weights(spec, weights);
    if (is_four_bit(spec->format)) check_packing(spec, device, weights);
    check_batch(spec, batch);
    const Batch chunk = first_chunk(batch);
    const Choice& row = tuned[bucket_of(batch)].choice;
    if (batch_invariant) return choose_invariant(row, weights, chunk);
    if (row.candidate != nullptr && !row.refusal(weights, chunk)) return row;
    Choice choice;
    for (const Candidate& candidate : candidates) {
      const int preferred = candidate.executor->preferred_tactic(weights, chunk);
      if (preferred < 0 && &candidate != &candidates.back()) continue;
      choice = {&candidate, candidate.forced_tactic.value_or(std::max(preferred, 0))};
      if (!choice.refusal(weights, chunk)) return choice;
    }
    refuse(choice, weights, chunk);
  }

  // The tactic whose bits all calls on these weights must give. It is chosen for one made-up batch, and
  // without the tables, so that neither the real batch nor tuning can change it.
  [[nodiscard]] Choice standard_for(const ExpertWeights& weights, std::int64_t tokens) const {
    const Batch batch{.x = {nullptr, spec.io_type(), {tokens, spec->hidden}}};
    const auto serves = [&](const Choice& choice) {
      return !choice.info().refusal && !choice.refusal(weights, batch);
    };
    Choice preferred;
    for (const Candidate& candidate : candidates) {
      preferred = {&candidate, candidate.tactic_for(weights, batch)};
      if (serves(preferred)) return preferred;
      for (int tactic = 0; !candidate.forced_tactic && tactic < std::ssize(candidate.tactics); ++tactic) {
        if (serves({&candidate, tactic})) return {&candidate, tactic};
      }
    }
    // A forced back end may take only a few tokens.
    if (tokens > 1) return standard_for(weights, 1);
    refuse(preferred, weights, batch);
  }

  [[nodiscard]] Choice choose_invariant(const Choice& row, const ExpertWeights& weights,
                                        const Batch& chunk) const {
    constexpr std::int64_t kMiddlingTokens = 256;
    const Choice standard = standard_for(weights, kMiddlingTokens);
    const auto serves = [&](const Choice& choice) {
      return choice.rounds_as(standard) && !choice.refusal(weights, chunk);
    };
    if (serves(row)) return row;
    // An earlier back end may be the faster with this batch, and have a tactic that rounds alike.
    for (const Candidate* earlier = candidates.data(); earlier != standard.candidate; ++earlier) {
      if (earlier->executor->preferred_tactic(weights, chunk) < 0) continue;
      for (int tactic = 0; tactic < std::ssize(earlier->tactics); ++tactic) {
        if (serves({earlier, tactic})) return {earlier, tactic};
      }
    }
    const Candidate* const own = standard.candidate;
    for (int tactic = own->tactic_for(weights, chunk);
         !own->forced_tactic && tactic < std::ssize(own->tactics); ++tactic) {
      if (serves({own, tactic})) return {own, tactic};
    }
    if (serves(standard)) return standard;
    refuse(standard, weights, chunk, "; another kernel would give other bits, which batch_invariant forbids");
  }
};

Plan::Plan(const LayerSpec& spec, Device device, const PlanOptions& options) {
  require_available(device);
  const Chunks chunks(options);
  state_ = std::make_unique<State>(State{spec, device, chunks,
                                         prepare_candidates(spec, device, options, chunks.longest()),
                                         options.batch_invariant});
  if (state_->candidates.front().forced_tactic) return;
  if (!options.use_tables) {
    state_->tuned.fill({.note = "tuning tables are turned off"});
    return;
  }
  std::ranges::transform(look_up(spec, device, options), state_->tuned.begin(),
                         [&](const auto& rows) { return first_usable(rows, state_->candidates); });
}

Plan::Plan(Plan&&) noexcept = default;
Plan& Plan::operator=(Plan&&) noexcept = default;
Plan::~Plan() = default;

const LayerSpec& Plan::spec() const { return state_->spec; }

Device Plan::device() const { return state_->device; }

std::size_t Plan::workspace_bytes() const { return workspace_bytes(state_->chunks.max_tokens()); }

std::size_t Plan::workspace_bytes(std::int64_t tokens) const {
  check_range("tokens", tokens, 0, state_->chunks.max_tokens());
  std::size_t bytes = 0;
  for (const Candidate& candidate : state_->candidates) {
    bytes = std::max(bytes, candidate.executor->workspace_bytes(std::min(tokens, state_->chunks.longest())));
  }
  return bytes;
}

std::string_view Plan::tactic_for(const ExpertWeights& weights, const Batch& batch) const {
  return state_->choose(weights, batch).name(weights);
}

TacticChoice Plan::explain(const ExpertWeights& weights, const Batch& batch) const {
  const Choice choice = state_->choose(weights, batch);
  const int bucket = state_->bucket_of(batch);
  const Tuned& row = state_->tuned[bucket];
  TacticChoice result{std::string(choice.name(weights)), TacticOrigin::cost_model, row.note};
  if (state_->candidates.front().forced_tactic) {
    result.origin = TacticOrigin::forced;
    result.reason = "it was asked for by name";
  } else if (choice == row.choice) {
    result.origin = TacticOrigin::tuned;
  } else if (row.choice.candidate != nullptr) {
    const Refusal refusal = row.choice.refusal(weights, state_->first_chunk(batch));
    result.reason += refusal ? fmt::format(", but it refuses these tensors: {}", *refusal)
                             : ", but it does not round as the batch-invariant tactics for these weights do";
  } else if (row.note.empty()) {
    result.reason = fmt::format("no table has a row for this layer at {} tokens on {}", bucket_tokens(bucket),
                                device_model(state_->device));
  }
  return result;
}

std::string_view Plan::run(const ExpertWeights& weights, const Batch& batch,
                           const Execution& execution) const {
  const Choice choice = state_->choose(weights, batch);
  const std::int64_t tokens = batch.tokens();
  if (tokens > 0 && execution.workspace == nullptr) {
    fail("the run needs a workspace of {} bytes, got a null pointer", workspace_bytes(tokens));
  }
  const std::int64_t length = state_->chunks.length_for(tokens);
  for (std::int64_t first = 0; first < tokens; first += length) {
    choice.candidate->executor->run(choice.tactic, weights,
                                    batch.slice(first, std::min(length, tokens - first)), execution);
  }
  return choice.name(weights);
}

}  // namespace moekit
