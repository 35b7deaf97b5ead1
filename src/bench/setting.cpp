#include "bench/setting.h"

#include <algorithm>

#include "bench/json.h"
#include "bench/workload.h"
#include "layer/check.h"
#include "layer/fail.h"
#include "plan/devices.h"
#include "plan/table_lookup.h"

namespace moekit::bench {
namespace {

constexpr std::int64_t kMaxEstimatedRanks = 1024;

Hardware hardware_for(const Request& request) {
  const Device device = request.device ? *request.device : Device::best();
  require_available(device);
  Hardware hardware = hardware_of(device);
  if (request.method.threads == 0) return hardware;
  if (device.kind != Device::Kind::cpu) fail("--threads is for the CPU, but the device is {}", device.name());
  hardware.units = static_cast<int>(request.method.threads);
  return hardware;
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

std::optional<Link> link_for_estimate(const Request& request) {
  if (request.comm.transport) fail("--transport is for real ranks, so it needs mpirun");
  if (!request.exchanges_tokens()) return std::nullopt;
  check_range("--tp", request.shape.tp, 1, kMaxEstimatedRanks);
  check_range("--ep", request.shape.ep, 1, kMaxEstimatedRanks);
  const std::int64_t ranks = request.shape.tp * request.shape.ep;
  if (ranks == 1)
    fail("an exchange needs ranks: start them with mpirun, or give --tp or --ep for an estimate");
  check_range("the number of ranks to estimate for", ranks, 2, kMaxEstimatedRanks);
  return Link::of(request.comm);
}

}  // namespace

Setting::Setting(const Request& asked, std::optional<RealRanks> real_ranks)
    : request(asked), ranks(std::move(real_ranks)) {
  validate(request);
  if (!ranks) link = link_for_estimate(request);
  if (ranks || link) comms = comms_of(request.comm, request.search.comm, link.has_value());
  ShapeRequest shape = request.shape;
  shape.may_be_uneven = !comms.empty();
  variants = variants_of(shape, request.search);
  const Shape& first_shape = *std::ranges::find(variants, "", &Variant::refusal)->shape;
  hardware = hardware_for(request);
  tactics = tactics_of(request.tactics, request.search, first_shape.spec, hardware.device);
  refuse_what_does_not_fit();
  describe(first_shape);
  for (const Variant& variant : variants) {
    for (Row& row : outline_of(variant)) outline.rows.push_back(std::move(row));
    if (outline.rows.size() > kMaxResultsRows) fail("the run would have more than {} rows", kMaxResultsRows);
  }
  reused_ceilings_ = reused_ceilings(request, outline);
}

std::size_t Setting::rows_for_each_count() const {
  return tactics.size() * std::max<std::size_t>(comms.size(), 1);
}

// The host would grant too much memory, and end the process once it was used.
void Setting::require_memory(const Shape& shape, int copies, std::size_t workspace_bytes) const {
  const double x_and_y = 2 * static_cast<double>(std::ranges::max(request.tokens)) * shape.spec->hidden *
                         size_of(shape.spec.io_type());
  const double needed =
      (ranks ? ranks->on_device : 1) * (RandomWeights::bytes_needed(shape, hardware.device, copies) +
                                        x_and_y + static_cast<double>(workspace_bytes));
  const auto present = static_cast<double>(hardware.memory_bytes);
  if (needed <= present) return;
  fail<Unsupported>("the run needs {:.1f} GB, but {} has {:.1f} GB; the weights take {:.1f} GB{}{}",
                    needed / 1e9, hardware.device.name(), present / 1e9,
                    static_cast<double>(shape.expert_bytes()) * shape.spec->experts / 1e9,
                    copies > 1 ? fmt::format(" in each of the {} copies that keep them cold", copies) : "",
                    ranks ? fmt::format(", for each of the {} ranks that share it", ranks->on_device)
                          : ", and --tp or --ep would time a shard of them");
}

PlanOptions Setting::plan_options(const Shape& shape, const Row& row, std::int64_t max_tokens) const {
  return {.max_tokens = max_tokens,
          .tactic = row.tactic == kAutoTactic ? "" : row.tactic,
          .tables = tables_of_model(shape.model),
          .total_experts = shape.routed_ids,
          .batch_invariant = request.method.batch_invariant};
}

void Setting::refuse_what_does_not_fit() {
  std::string refusal;
  for (Variant& variant : variants) {
    if (!variant.shape) continue;
    request.method.routing.require_fit(*variant.shape);
    try {
      require_memory(*variant.shape, 1, 0);
    } catch (const Unsupported& error) {
      variant.refusal = refusal = error.what();
    }
  }
  if (std::ranges::count(variants, "", &Variant::refusal) == 0) throw Unsupported(refusal);
}

void Setting::describe(const Shape& first_shape) {
  outline = describe_run(first_shape, hardware, request.method);
  std::string layer = first_shape.describe();
  Json::Value& method = outline.method;
  if (!comms.empty()) {
    Shape whole = first_shape.whole();
    whole.tp = whole.ep = 1;
    layer = fmt::format("{}, on TP {} and EP {}", whole.describe(), first_shape.tp, first_shape.ep);
    method["ranks"] = first_shape.tp * first_shape.ep;
  }
  outline.shape["description"] =
      variants.size() > 1 ? fmt::format("{} variants, such as {}", variants.size(), layer) : layer;
  if (ranks) {
    method["transport"] = ranks->transport;
    method["description"] =
        fmt::format("{}, measured on {} real rank{} over {}", request.method.routing.describe(), ranks->count,
                    ranks->count > 1 ? "s" : "", ranks->transport == "nccl" ? "NCCL" : "MPI");
    if (ranks->transport != "nccl") method["launch"] = "eager";
    if (method["launch"] == "graph")
      method["description"] = method["description"].asString() + ", in a CUDA graph if the capacity is fixed";
  } else if (link) {
    method["link_gb_per_s"] = link->gb_per_s;
    method["link_latency_us"] = link->latency_us;
    method["description"] = fmt::format(
        "{}; times are ESTIMATES for {} ranks: one measured shard, plus a modelled link of {} GB/s and {} us "
        "a transfer",
        method["description"].asString(), method["ranks"].asInt(), link->gb_per_s, link->latency_us);
  }
}

// A variant that is refused has one row for each token count and exchange.
std::vector<Row> Setting::outline_of(const Variant& variant) const {
  const bool collapsed = !variant.refusal.empty() && tactics.size() > 1;
  std::vector<Row> rows;
  for (const std::int64_t tokens : request.tokens) {
    for (const std::string& tactic : collapsed ? std::vector{std::string(kAllTactics)} : tactics) {
      Row row{{.tokens = tokens, .tactic = tactic, .status = Status::skipped, .reason = variant.refusal},
              variant.label,
              "",
              variant.shape ? std::string(name_of(gemm_type_for(variant.shape->spec, hardware))) : ""};
      row.estimate = link.has_value();
      if (comms.empty()) rows.push_back(row);
      for (const Comm& comm : comms) {
        row.layer.comm = comm.name();
        rows.push_back(row);
      }
    }
  }
  return rows;
}

void Setting::run(const Listener& listener, const Settled& settled, const RunVariant& run_variant) const {
  listener.on_outline(outline);
  if (!settled.ceilings) {
    std::vector<DType> gemm_types;
    for (const Variant& variant : variants) {
      if (variant.refusal.empty()) gemm_types.push_back(gemm_type_for(variant.shape->spec, hardware));
    }
    listener.on_step({"measuring the ceilings", 0, kLeastTimeoutS});
    listener.on_ceilings(request.measures_ceilings ? measure_ceilings(hardware, gemm_types, reused_ceilings_)
                                                   : Ceilings{.missing = "not measured"});
  }

  std::size_t to_skip = settled.rows;
  for (const Variant& variant : variants) {
    const std::vector<Row> rows = outline_of(variant);
    const std::size_t first = std::min(to_skip, rows.size());
    to_skip -= first;
    if (!variant.refusal.empty()) {
      for (const Row& row : std::span(rows).subspan(first)) listener.on_row(row);
    } else if (first < rows.size()) {
      listener.on_step({"drawing the routings", rows.size() - first});
      run_variant(*variant.shape, rows, first);
    }
  }
}

}  // namespace moekit::bench
