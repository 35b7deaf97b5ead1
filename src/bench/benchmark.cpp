#include "bench/benchmark.h"

#include <algorithm>
#include <map>

#include "bench/setting.h"
#include "bench/trial.h"
#include "layer/fail.h"

namespace moekit::bench {
namespace {

// Far slower than any tactic that works.
constexpr double kSlowestCpuFlops = 1e8;
constexpr double kSlowestGpuFlops = 1e11;

// The rows of one shape. Weights, inputs and plans are made when a row first needs them.
class VariantRun {
 public:
  VariantRun(const Setting& setting, const Listener& listener, const Shape& shape)
      : setting_(setting), listener_(listener), method_(setting.request.method), shape_(shape) {
    for (const std::int64_t tokens : setting.request.tokens) {
      schedules_.push_back(make_schedule(shape, {.tokens = tokens,
                                                 .seed = derive_seed(method_.seed, kRoutings),
                                                 .routing = method_.routing,
                                                 .cache_bytes = setting.hardware.cache_bytes}));
      copies_ = std::max(copies_, schedules_.back().copies);
    }
  }

  void run(std::vector<Row> rows, std::size_t first) {
    const std::size_t each = setting_.rows_for_each_count();
    const std::size_t comms = each / setting_.tactics.size();
    Row shard;
    for (std::size_t index = first; index < rows.size(); ++index) {
      Row& row = rows[index];
      const Schedule& schedule = schedules_[index / each];
      if (index % each == 0) trial_.reset();
      // The estimates for all exchanges stand on one timing of the shard.
      if (index > first && index % comms > 0) {
        shard.layer = row.layer;
        report(shard, schedule, index % comms);
        continue;
      }
      step("making the plan", 1, limit_s(schedule));
      const Plan* plan = plan_for(row);
      if (plan != nullptr) {
        if (!weights_) draw_weights(rows.size() - index);
        if (!trial_) draw_inputs(schedule, each - index % each);
        step("running", 1, limit_s(schedule));
        measure(*plan, row);
      }
      report(shard = row, schedule, index % comms);
      if (plan != nullptr) clean_up(row);
    }
  }

 private:
  void step(const std::string& action, std::size_t rows, double limit_s = 0) const {
    listener_.on_step({action, rows, limit_s});
  }

  void report(Row row, const Schedule& schedule, std::size_t comm) const {
    if (setting_.link) {
      row.exchange_bytes = exchange_bytes(setting_.comms[comm], shape_, schedule);
      setting_.link->add_exchange(setting_.comms[comm], row);
    }
    listener_.on_row(row);
  }

  [[nodiscard]] Device device() const { return setting_.hardware.device; }

  [[nodiscard]] double limit_s(const Schedule& schedule) const {
    const double slowest = device().kind == Device::Kind::cpu ? kSlowestCpuFlops : kSlowestGpuFlops;
    return method_.timeout_s.value_or(kLeastTimeoutS + 10 * method_.duration_ms / 1e3 +
                                      schedule.flops * static_cast<double>(schedule.calls.size()) / slowest);
  }

  // Null if the tactic cannot run, and then the row says why.
  const Plan* plan_for(Row& row) {
    try {
      const PlanOptions options =
          setting_.plan_options(shape_, row, std::ranges::max(setting_.request.tokens));
      const Plan& plan = plans_.try_emplace(row.tactic, shape_.spec, device(), options).first->second;
      setting_.require_memory(shape_, copies_, plan.workspace_bytes());
      return &plan;
    } catch (const Unsupported& refusal) {
      // A tactic's own reason is shorter than the plan's, which repeats the layer.
      const std::vector<TacticInfo> tactics = list_tactics(shape_.spec, device());
      const auto info = std::ranges::find(tactics, row.tactic, &TacticInfo::name);
      row.reason = info != tactics.end() && info->refusal ? *info->refusal : refusal.what();
      return nullptr;
    }
  }

  void draw_weights(std::size_t rows) {
    step("drawing the weights", rows);
    weights_.emplace(shape_, device(), copies_, derive_seed(method_.seed, kWeights));
  }

  void draw_inputs(const Schedule& schedule, std::size_t rows) {
    step("computing the reference", rows);
    trial_.emplace(shape_.spec, schedule, *weights_,
                   TrialOptions{.device = device(),
                                .seed = derive_seed(method_.seed, kInputs),
                                .checked_rows = static_cast<int>(method_.checked_rows),
                                .duration_ms = method_.duration_ms,
                                .eager = method_.eager,
                                .stages = method_.stages && !setting_.link});
    trial_->prepare();
  }

  void measure(const Plan& plan, Row& row) {
    if (plan.workspace_bytes() > workspace_.size()) {
      workspace_ = {};
      workspace_ = Buffer(device(), plan.workspace_bytes());
      workspace_.fill(kPoison);
    }
    static_cast<Result&>(row) = trial_->measure(row.tactic, [&](const ExpertWeights& experts,
                                                                const Batch& batch, void* stream) {
      return plan.run(
          experts, batch,
          {.workspace = workspace_.data(), .stream = stream, .threads = static_cast<int>(method_.threads)});
    });
    if (!row.kernel.empty()) row.origin = name_of(plan.explain(weights_->copy(0), trial_->batch()).origin);
  }

  // So that no tactic passes, or fails, on what the one before it left.
  void clean_up(const Row& row) {
    step("cleaning up", 0, kLeastTimeoutS);
    workspace_.fill(kPoison);
    if (row.status != Status::failed) return;
    plans_.erase(row.tactic);
    if (!trial_->inputs_are_intact()) fail<Error>("{} wrote over its inputs", kernel_label(row));
  }

  const Setting& setting_;
  const Listener& listener_;
  const Method& method_;
  const Shape& shape_;
  std::vector<Schedule> schedules_;
  int copies_ = 1;
  std::map<std::string, Plan> plans_;
  std::optional<RandomWeights> weights_;
  std::optional<Trial> trial_;
  Buffer workspace_;
};

}  // namespace

void run_benchmark(const Request& request, const Listener& listener, const Settled& settled) {
  const Setting setting(request);
  setting.run(listener, settled, [&](const Shape& shape, std::vector<Row> rows, std::size_t first) {
    VariantRun(setting, listener, shape).run(std::move(rows), first);
  });
}

}  // namespace moekit::bench
