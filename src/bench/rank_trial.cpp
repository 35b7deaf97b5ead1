#include "bench/rank_trial.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "bench/setting.h"
#include "bench/trial.h"
#include "layer/reference.h"
#include "layer/reference_inputs.h"
#include "layer/scalar.h"
#include "parallel/agreement.h"
#include "parallel/even_runs.h"
#include "plan/devices.h"

namespace moekit::bench {
namespace {

// The usual sample, and the first token of each rank.
std::vector<std::int64_t> tokens_to_check(const parallel::EvenRuns& runs, const Method& method) {
  const std::vector<std::int64_t> sample = reference::sample_tokens(
      runs.count, static_cast<int>(method.checked_rows), derive_seed(method.seed, kInputs));
  std::set<std::int64_t> tokens(sample.begin(), sample.end());
  for (int rank = 0; rank < runs.parts && runs.length(rank) > 0; ++rank) tokens.insert(runs.start(rank));
  return {tokens.begin(), tokens.end()};
}

std::vector<double> read_row(Device device, const TensorView& matrix, std::int64_t row) {
  const TensorView source = matrix.slice(0, row, 1);
  const Buffer host(Device::cpu(), source.elements() * size_of(source.dtype));
  memory_of(device).copy(device.index, host.data(), source.data, host.size());
  return reference::values_of({host.data(), source});
}

// As the row arrives when it travels as FP8, by the reference's own rounding.
DeviceTensor after_fp8(Device device, DType type, const std::vector<double>& row) {
  const LayerSpec rule({.experts = 1,
                        .top_k = 1,
                        .hidden = 1,
                        .inter = 1,
                        .format = Format::fp8,
                        .input_format = InputFormat::fp8_block});
  const std::vector<double> values = reference::quantized(rule, {}, row, std::ssize(row));
  DeviceTensor tensor(device, type, {1, std::ssize(row)});
  std::vector<std::byte> bytes(tensor.buffer.size());
  for (std::int64_t column = 0; column < std::ssize(row); ++column) {
    store_float(bytes.data(), type, column, static_cast<float>(values[column]));
  }
  tensor.buffer.upload(bytes.data(), bytes.size());
  return tensor;
}

std::vector<double> sum_over_ranks(parallel::Transport& host, const std::vector<double>& own) {
  std::vector<double> sums(own.size());
  for (const std::vector<double>& terms : share_values(host, own))
    std::ranges::transform(sums, terms, sums.begin(), std::plus());
  return sums;
}

std::vector<double> largest_over_ranks(parallel::Transport& host, std::vector<double> own) {
  for (const std::vector<double>& theirs : share_values(host, own))
    std::ranges::transform(own, theirs, own.begin(), std::ranges::max);
  return own;
}

// Ranks with different loads may choose different kernels.
std::string kernels_of_all(parallel::Transport& host, std::string_view own) {
  const std::vector<std::string> each = share(host, std::string(own));
  std::set<std::string> kernels(each.begin(), each.end());
  kernels.erase("");
  return fmt::format("{}", fmt::join(kernels, " + "));
}

}  // namespace

RankTrial::RankTrial(parallel::Transport& host, const Shape& whole, const Schedule& schedule,
                     const RandomWeights& weights, const Method& method, Device device)
    : host_(host),
      whole_(whole),
      schedule_(schedule),
      weights_(weights),
      method_(method),
      device_(device),
      batches_(whole.spec, device, schedule, derive_seed(method.seed, kInputs)) {
  const parallel::EvenRuns runs{schedule.tokens, host.members.size};
  first_token_ = runs.start(host.members.rank);
  tokens_ = runs.length(host.members.rank);
  checked_tokens_ = tokens_to_check(runs, method);
}

Batch RankTrial::own_batch(int routing) const { return batches_.batch(routing).slice(first_token_, tokens_); }

RankTrial::Expected RankTrial::shard_reference(const Shard& shard, bool fp8) const {
  const Call& last = schedule_.calls.back();
  ExpertWeights weights = weights_.plain_copy(last.copy);
  if (shard.first_inter() > 0) weights.down.bias = {};
  Expected expected;
  for (const std::int64_t token : checked_tokens_) {
    Batch batch = batches_.batch(last.routing).slice(token, 1);
    const std::vector<double> x = read_row(device_, batch.x, 0);
    const DeviceTensor arrived = fp8 ? after_fp8(device_, batch.x.dtype, x) : DeviceTensor();
    if (fp8) batch.x = arrived.view;
    std::vector<double> row =
        reference::expert_rows(shard.spec(), device_, weights, batch, std::vector<std::int64_t>{0},
                               {&expected.slack.emplace_back(), 1});
    // Identity slots belong to no shard, and their x does not travel.
    const RandomRouting& routing = schedule_.routings[last.routing];
    const int top_k = whole_.spec->top_k;
    for (std::int64_t slot = token * top_k; host_.members.rank == 0 && slot < (token + 1) * top_k; ++slot) {
      if (routing.ids[slot] < whole_.spec->experts) continue;
      for (std::size_t column = 0; column < x.size(); ++column)
        row[column] += routing.weights[slot] * x[column];
    }
    expected.rows.insert(expected.rows.end(), row.begin(), row.end());
  }
  return expected;
}

// No rank holds the whole layer, so the host adds up their shards' rows in fp64.
RankTrial::Expected RankTrial::whole_reference(const Shard& shard, bool fp8) const {
  const Expected own = shard_reference(shard, fp8);
  return {sum_over_ranks(host_, own.rows), sum_over_ranks(host_, own.slack)};
}

double RankTrial::worst_error(const Expected& expected) const {
  const auto first = std::ranges::lower_bound(checked_tokens_, first_token_) - checked_tokens_.begin();
  const auto count =
      std::ranges::lower_bound(checked_tokens_, first_token_ + tokens_) - checked_tokens_.begin() - first;
  const std::int64_t hidden = whole_.spec->hidden;
  const double own = reference::worst_row_error(
      device_, batches_.batch(0).y, std::span(checked_tokens_).subspan(first, count),
      std::span(expected.rows).subspan(first * hidden, count * hidden),
      std::span(expected.slack).subspan(first, count));
  return largest_over_ranks(host_, {own}).front();
}

Replay RankTrial::in_step(Replay replay) const {
  return [this, replay = std::move(replay)](int count) {
    // So that they start together.
    share(host_, "");
    return largest_over_ranks(host_, replay(count));
  };
}

Result RankTrial::measure(const std::string& tactic, const ParallelPlan& plan, bool fp8, bool in_graph) {
  const int ranks = host_.members.size;
  Result result{.tokens = schedule_.tokens,
                .tactic = tactic,
                .no_stages = method_.stages ? "not timed on real ranks" : "",
                .experts_touched = schedule_.experts_touched / whole_.ep,
                .flops = schedule_.flops / ranks,
                .bytes = schedule_.bytes / ranks,
                .weight_copies = schedule_.copies,
                .cold = schedule_.cold};
  if (!expected_.contains(fp8)) expected_[fp8] = whole_reference(plan.shard(), fp8);
  Buffer workspace(device_, plan.workspace_bytes());
  workspace.fill(kPoison);
  std::vector<std::pair<ExpertWeights, Batch>> calls;
  calls.reserve(schedule_.calls.size());
  for (const Call& call : schedule_.calls)
    calls.emplace_back(weights_.copy(call.copy), own_batch(call.routing));
  std::string_view kernel;
  const Work work = [&](void* stream) {
    for (const auto& [weights, batch] : calls) {
      const std::string_view ran =
          plan.run(weights, batch, {.workspace = workspace.data(), .stream = stream});
      if (!ran.empty()) kernel = ran;
    }
  };

  // The first replay is eager in any case, since it also makes the connections.
  batches_.poison_output();
  Replay replay = in_step(record(device_, work, true));
  const double first_us = replay(1).front();
  result.kernel = kernels_of_all(host_, kernel);
  if (!judge_error(whole_.spec, worst_error(expected_[fp8]), result)) return result;

  batches_.poison_output();
  if (in_graph) replay = in_step(record(device_, work));
  Timing timing = time_replays(replay, first_us, method_.duration_ms);
  if (!judge_error(whole_.spec, worst_error(expected_[fp8]), result)) return result;
  timing.median_us /= static_cast<double>(calls.size());
  result.timing = timing;
  return result;
}

}  // namespace moekit::bench
