#include <algorithm>
#include <filesystem>
#include <limits>

#include "bench/json.h"
#include "bench/on_ranks.h"
#include "bench/worker.h"
#include "cli/bench_results.h"
#include "cli/commands.h"
#include "cli/shape_options.h"
#include "layer/fail.h"
#include "parallel/agreement.h"
#include "parallel/launcher.h"

namespace moekit::cli {
namespace {

constexpr std::int64_t kNotGiven = std::numeric_limits<std::int64_t>::min();

struct Options {
  ShapeOptions layer{};
  std::vector<std::string> tactics = {std::string(bench::kAutoTactic)};
  std::vector<std::string> search{};
  bench::RoutingRequest routing{};
  bench::Method method{};
  bench::CommRequest comm{};
  std::string ceilings = "measure";
  bool no_stages = false;
  bool no_worker = false;
  BenchResults::Paths output{};
};

void require_distinct_files(const Options& options) {
  const auto same = [](const std::optional<std::string>& left, const std::optional<std::string>& right) {
    std::error_code absent;
    return left && right && (left == right || std::filesystem::equivalent(*left, *right, absent));
  };
  if (same(options.output.json, options.output.csv))
    fail("--json and --csv both write to {}", options.output.json.value());
  for (const auto& output : {options.output.json, options.output.csv}) {
    if (same(output, options.routing.trace)) fail("the results would replace the trace, {}", output.value());
  }
}

// With real ranks, a size that is not given takes those that remain, and EP before TP.
void settle_layout(bench::ShapeRequest& shape, std::optional<int> ranks) {
  const auto rest = [&](std::int64_t other) {
    return ranks && other >= 1 ? std::max<std::int64_t>(*ranks / other, 1) : 1;
  };
  if (shape.tp == kNotGiven) shape.tp = rest(shape.ep);
  if (shape.ep == kNotGiven) shape.ep = rest(shape.tp);
  if (!ranks || (shape.tp >= 1 && *ranks % shape.tp == 0 && *ranks / shape.tp == shape.ep)) return;
  fail(
      "--tp {} and --ep {} do not fit the {} ranks that mpirun started; without mpirun, --comm gives an "
      "estimate for any number",
      shape.tp, shape.ep, *ranks);
}

bench::Request request_of(const Options& options, std::optional<int> real_ranks) {
  require_distinct_files(options);
  bench::Request request{.shape = options.layer.shape,
                         .tokens = options.layer.tokens,
                         .tactics = options.tactics,
                         .search = bench::Search::parse(options.search),
                         .method = options.method,
                         .measures_ceilings = options.ceilings != "none",
                         .comm = options.comm};
  settle_layout(request.shape, real_ranks);
  if (options.layer.device_name) request.device = Device::parse(*options.layer.device_name);
  if (request.measures_ceilings && options.ceilings != "measure")
    request.ceilings_from = bench::read_run(options.ceilings);
  if (options.no_worker && options.method.timeout_s)
    fail("--timeout needs a worker to stop, but --no-worker was given");
  bench::RoutingRequest routing = options.routing;
  // A layer takes as long as its slowest rank, so the first shard would flatter EP.
  routing.busiest_shard =
      routing.busiest_shard || (!real_ranks && (request.search.parallel || request.exchanges_tokens()));
  request.method.routing = bench::RoutingPattern(routing);
  request.method.stages = !options.no_stages;
  return request;
}

ExitCode run_alone(const Options& options) {
  const bench::Request request = request_of(options, std::nullopt);
  BenchResults results(options.output);
  if (options.no_worker) {
    bench::run_benchmark(request, results.listener());
  } else {
    bench::run_in_worker(request, results.listener(), [&] { results.show_progress(); });
  }
  return results.finish(!options.search.empty());
}

// There is no worker, since MPI does not survive a fork.
ExitCode run_under_mpirun(const Options& options) {
  const Communicator ranks = bench::join_ranks(options.method);
  const bool speaks = ranks.rank() == 0;
  std::optional<BenchResults> results;
  try {
    bench::Request request;
    together(parallel::Transport::of(ranks), [&] {
      request = request_of(options, ranks.size());
      results.emplace(speaks ? std::optional(options.output) : std::nullopt);
    });
    // A GPU that is named by its number is kept.
    if (options.layer.device_name.value_or("cuda") == "cuda")
      request.device = bench::device_of_rank(request.device, ranks);
    bench::run_on_ranks(request, ranks, results->listener());
  } catch (const Error& error) {
    // Until the rows start, all ranks refuse alike.
    const bool refused = dynamic_cast<const InvalidInput*>(&error) != nullptr ||
                         dynamic_cast<const Unsupported*>(&error) != nullptr;
    if (speaks || !refused || (results && results->started())) throw;
    return ExitCode::bad_input;
  }
  return results->finish(!options.search.empty());
}

// A lone rank does as it would without mpirun, unless it is asked to exchange tokens with itself.
bool has_real_ranks(const Options& options) {
  const auto launcher = parallel::Launcher::find();
  if (!launcher || launcher->ranks > 1) return launcher.has_value();
  const bool exchanges =
      !options.comm.names.empty() || options.comm.transport || std::ranges::count(options.search, "comm") > 0;
  return exchanges && options.layer.shape.tp <= 1 && options.layer.shape.ep <= 1;
}

ExitCode run(const Options& options) {
  return has_real_ranks(options) ? run_under_mpirun(options) : run_alone(options);
}

}  // namespace

void add_bench(Program& program) {
  const auto options = std::make_shared<Options>();
  const Command command = program.add("bench", "Time a layer's routed experts, checked against the reference",
                                      [options] { return run(*options); });
  options->layer.add_to(command);
  options->layer.shape.tp = options->layer.shape.ep = kNotGiven;
  command.option({"--tactic", "Tactics or back ends, separated by commas; or all (default: auto)"},
                 options->tactics);
  command.option({"--search", "Axes to time and rank in full: backend, tactic, format, parallel, comm"},
                 options->search);
  bench::CommRequest& comm = options->comm;
  command.option(
      {"--comm", "Exchanges, as all_gather,all_to_all:fp8:chunks=2:fixed. Real under mpirun, else estimated"},
      comm.names);
  command.option({"--transport", "Under mpirun: mpi or nccl (default: nccl on GPUs)"}, comm.transport);
  command.option({"--link-gb-per-s", "For an estimate: a rank's bandwidth in each direction (default: 450)"},
                 comm.link_gb_per_s);
  command.option({"--link-latency-us", "For an estimate: the fixed cost of each transfer (default: 10)"},
                 comm.link_latency_us);
  bench::RoutingRequest& routing = options->routing;
  command.option({"--routing", "uniform (the default), balanced, zipf, hot or trace"}, routing.kind);
  command.option({"--zipf", "Zipf routing with this exponent (default: 0.8)"}, routing.zipf);
  command.option({"--hot", "Hot routing: this share of tokens takes the same top-k experts (default: 0.5)"},
                 routing.hot);
  command.option({"--trace", "Replay the routing that moekit.trace saved in this file"}, routing.trace);
  command.option({"--trace-layer", "Keep to this one of the trace's layers, from 0"}, routing.trace_layer);
  command.flag({"--busiest-shard", "With --ep, time the shard with the most work in each call"},
               routing.busiest_shard);
  bench::Method& method = options->method;
  command.option({"--seed", "Decides the weights, the inputs and the routings"}, method.seed);
  command.option({"--time-ms", "How long to replay each row"}, method.duration_ms);
  command.option({"--check-rows", "Output rows to check against the reference"}, method.checked_rows);
  command.option({"--threads", "CPU threads; 0 takes all"}, method.threads);
  command.flag({"--eager", "Launch each call from the host, with no CUDA graph"}, method.eager);
  command.flag({"--batch-invariant", "Keep to tactics that give a token the same bits in any batch"},
               method.batch_invariant);
  command.flag({"--no-stages", "Skip the pass that times each stage"}, options->no_stages);
  command.option({"--ceilings", "measure, none, or the JSON of an earlier run on this device"},
                 options->ceilings);
  command.option({"--timeout", "Seconds after which a row has hung (default: 60, more for much work)"},
                 method.timeout_s);
  command.flag({"--no-worker", "Run in this process, for a debugger or a profiler"}, options->no_worker);
  command.option({"--json", "Write the results to this file, or with - to standard output"},
                 options->output.json);
  command.option({"--csv", "Likewise, as CSV"}, options->output.csv);
}

}  // namespace moekit::cli
