#include "bench/benchmark.h"

#include <algorithm>
#include <map>

#include "bench/json.h"
#include "bench/trial.h"
#include "layer/fail.h"
#include "moekit/plan.h"
#include "plan/devices.h"
#include "plan/table_lookup.h"

namespace moekit::bench {
namespace {

constexpr double kLeastTimeoutS = 60;
// Far slower than any tactic that works.
constexpr double kSlowestCpuFlops = 1e8;
constexpr double kSlowestGpuFlops = 1e11;

// The independent uses of the seed.
enum Stream : std::uint8_t { kWeights, kRoutings, kInputs };

// What all the variants of a request share.
struct Setting {
  const Request& request;
  const Listener& listener;
  Hardware hardware;
  std::vector<std::string> tactics;
};

Hardware hardware_for(const Request& request) {
  const Device device = request.device ? *request.device : Device::best();
  require_available(device);
  Hardware hardware = hardware_of(device);
  if (request.method.threads == 0) return hardware;
  if (device.kind != Device::Kind::cpu) fail("--threads is for the CPU, but the device is {}", device.name());
  hardware.units = static_cast<int>(request.method.threads);
  return hardware;
}

// The host would grant too much memory, and end the process once it was used.
void require_memory(const Setting& setting, const Shape& shape, int copies, std::size_t workspace_bytes) {
  const Hardware& hardware = setting.hardware;
  const double x_and_y = 2 * static_cast<double>(std::ranges::max(setting.request.tokens)) *
                         shape.spec->hidden * size_of(shape.spec.io_type());
  const double needed = RandomWeights::bytes_needed(shape, hardware.device, copies) + x_and_y +
                        static_cast<double>(workspace_bytes);
  const auto present = static_cast<double>(hardware.memory_bytes);
  if (needed <= present) return;
  fail<Unsupported>(
      "the run needs {:.1f} GB, but {} has {:.1f} GB; the weights take {:.1f} GB{}, and --tp or "
      "--ep would time a shard of them",
      needed / 1e9, hardware.device.name(), present / 1e9,
      static_cast<double>(shape.expert_bytes()) * shape.spec->experts / 1e9,
      copies > 1 ? fmt::format(" in each of the {} copies that keep them cold", copies) : "");
}

void refuse_what_does_not_fit(const Setting& setting, std::vector<Variant>& variants) {
  std::string refusal;
  for (Variant& variant : variants) {
    if (!variant.shape) continue;
    setting.request.method.routing.require_fit(*variant.shape);
    try {
      require_memory(setting, *variant.shape, 1, 0);
    } catch (const Unsupported& error) {
      variant.refusal = refusal = error.what();
    }
  }
  if (std::ranges::count(variants, "", &Variant::refusal) == 0) throw Unsupported(refusal);
}

// A variant that is refused has one row for each token count.
std::vector<Row> outline_of(const Setting& setting, const Variant& variant) {
  const bool collapsed = !variant.refusal.empty() && setting.tactics.size() > 1;
  std::vector<Row> rows;
  for (const std::int64_t tokens : setting.request.tokens) {
    for (const std::string& tactic : collapsed ? std::vector{std::string(kAllTactics)} : setting.tactics) {
      rows.push_back(
          {{.tokens = tokens, .tactic = tactic, .status = Status::skipped, .reason = variant.refusal},
           variant.label,
           "",
           variant.shape ? std::string(name_of(gemm_type_for(variant.shape->spec, setting.hardware))) : ""});
    }
  }
  return rows;
}

Ceilings reused_ceilings(const Request& request, const Run& outline) {
  if (!request.ceilings_from) return {};
  const Json::Value& theirs = request.ceilings_from->environment;
  for (const char* key : {"device_name", "architecture", "threads", "multiprocessors"}) {
    if (printable(theirs[key]) == printable(outline.environment[key])) continue;
    fail("--ceilings is from a run whose {} was {}, and here it is {}", key, printable(theirs[key]),
         printable(outline.environment[key]));
  }
  return request.ceilings_from->ceilings;
}

// The rows of one shape. Weights, inputs and plans are made when a row first needs them.
class VariantRun {
 public:
  VariantRun(const Setting& setting, const Shape& shape)
      : setting_(setting), method_(setting.request.method), shape_(shape) {
    for (const std::int64_t tokens : setting.request.tokens) {
      schedules_.push_back(make_schedule(shape, {.tokens = tokens,
                                                 .seed = derive_seed(method_.seed, kRoutings),
                                                 .routing = method_.routing,
                                                 .cache_bytes = setting.hardware.cache_bytes}));
      copies_ = std::max(copies_, schedules_.back().copies);
    }
  }

  void run(std::vector<Row> rows, std::size_t first) {
    const std::size_t each = setting_.tactics.size();
    for (std::size_t index = first; index < rows.size(); ++index) {
      Row& row = rows[index];
      const Schedule& schedule = schedules_[index / each];
      if (index % each == 0) trial_.reset();
      step("making the plan", 1, limit_s(schedule));
      const Plan* plan = plan_for(row);
      if (plan != nullptr) {
        if (!weights_) draw_weights(rows.size() - index);
        if (!trial_) draw_inputs(schedule, each - index % each);
        step("running", 1, limit_s(schedule));
        measure(*plan, row);
      }
      setting_.listener.on_row(row);
      if (plan != nullptr) clean_up(row);
    }
  }

 private:
  void step(const std::string& action, std::size_t rows, double limit_s = 0) const {
    setting_.listener.on_step({action, rows, limit_s});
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
      const PlanOptions options{.max_tokens = std::ranges::max(setting_.request.tokens),
                                .tactic = row.tactic == kAutoTactic ? "" : row.tactic,
                                .tables = tables_of_model(shape_.model),
                                .total_experts = shape_.routed_ids,
                                .batch_invariant = method_.batch_invariant};
      const Plan& plan = plans_.try_emplace(row.tactic, shape_.spec, device(), options).first->second;
      require_memory(setting_, shape_, copies_, plan.workspace_bytes());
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
                                .stages = method_.stages});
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
  validate(request);
  std::vector<Variant> variants = variants_of(request.shape, request.search);
  const Shape& first_shape = *std::ranges::find(variants, "", &Variant::refusal)->shape;
  Setting setting{request, listener, hardware_for(request), {}};
  setting.tactics = tactics_of(request.tactics, request.search, first_shape.spec, setting.hardware.device);
  refuse_what_does_not_fit(setting, variants);

  Run outline = describe_run(first_shape, setting.hardware, request.method);
  if (variants.size() > 1) {
    outline.shape["description"] =
        fmt::format("{} variants, such as {}", variants.size(), first_shape.describe());
  }
  std::vector<DType> gemm_types;
  for (const Variant& variant : variants) {
    for (Row& row : outline_of(setting, variant)) outline.rows.push_back(std::move(row));
    if (variant.refusal.empty()) gemm_types.push_back(gemm_type_for(variant.shape->spec, setting.hardware));
    if (outline.rows.size() > kMaxResultsRows) fail("the run would have more than {} rows", kMaxResultsRows);
  }
  const Ceilings reused = reused_ceilings(request, outline);
  listener.on_outline(outline);
  if (!settled.ceilings) {
    listener.on_step({"measuring the ceilings", 0, kLeastTimeoutS});
    listener.on_ceilings(request.measures_ceilings ? measure_ceilings(setting.hardware, gemm_types, reused)
                                                   : Ceilings{.missing = "not measured"});
  }

  std::size_t to_skip = settled.rows;
  for (const Variant& variant : variants) {
    const std::vector<Row> rows = outline_of(setting, variant);
    const std::size_t first = std::min(to_skip, rows.size());
    to_skip -= first;
    if (!variant.refusal.empty()) {
      for (const Row& row : std::span(rows).subspan(first)) listener.on_row(row);
    } else if (first < rows.size()) {
      listener.on_step({"drawing the routings", rows.size() - first});
      VariantRun(setting, *variant.shape).run(rows, first);
    }
  }
}

}  // namespace moekit::bench
