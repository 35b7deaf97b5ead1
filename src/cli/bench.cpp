#include <algorithm>
#include <cstdio>
#include <filesystem>

#include "bench/json.h"
#include "bench/results_csv.h"
#include "bench/worker.h"
#include "cli/bench_table.h"
#include "cli/commands.h"
#include "cli/shape_options.h"
#include "layer/atomic_file.h"
#include "layer/fail.h"

namespace moekit::cli {
namespace {

using bench::Row;
using bench::Run;
using bench::Status;

struct Options {
  ShapeOptions layer{};
  std::vector<std::string> tactics = {std::string(bench::kAutoTactic)};
  std::vector<std::string> search{};
  bench::RoutingRequest routing{};
  bench::Method method{};
  std::string ceilings = "measure";
  bool no_stages = false;
  bool no_worker = false;
  std::optional<std::string> json{};
  std::optional<std::string> csv{};
};

// A file is saved after each row, so that a run that is killed keeps those that it finished. A pipe stays
// open, and is written once.
class Output {
 public:
  Output(std::optional<std::string> path, std::string (*text_of)(const Run&))
      : path_(std::move(path)), text_of_(text_of) {
    if (!path_ || path_ == "-") return;
    if (pipe_.emplace(*path_).replaces()) pipe_.reset();
  }

  void save(const Run& run) {
    if (!path_) return;
    if (path_ == "-") {
      if (run.complete) fmt::print("{}", text_of_(run));
    } else if (!pipe_) {
      write(AtomicFile(*path_), run);
    } else if (run.complete) {
      write(std::move(*pipe_), run);
    }
  }

 private:
  void write(AtomicFile&& file, const Run& run) const {
    file.write(text_of_(run));
    file.commit();
  }

  std::optional<std::string> path_;
  std::string (*text_of_)(const Run&);
  std::optional<AtomicFile> pipe_;
};

void require_distinct_files(const Options& options) {
  const auto same = [](const std::optional<std::string>& left, const std::optional<std::string>& right) {
    std::error_code absent;
    return left && right && (left == right || std::filesystem::equivalent(*left, *right, absent));
  };
  if (same(options.json, options.csv)) fail("--json and --csv both write to {}", options.json.value());
  for (const auto& output : {options.json, options.csv}) {
    if (same(output, options.routing.trace)) fail("the results would replace the trace, {}", output.value());
  }
}

bench::Request request_of(const Options& options) {
  bench::Request request{.shape = options.layer.shape,
                         .tokens = options.layer.tokens,
                         .tactics = options.tactics,
                         .search = bench::Search::parse(options.search),
                         .method = options.method,
                         .measures_ceilings = options.ceilings != "none"};
  if (options.layer.device_name) request.device = Device::parse(*options.layer.device_name);
  if (request.measures_ceilings && options.ceilings != "measure")
    request.ceilings_from = bench::read_run(options.ceilings);
  if (options.no_worker && options.method.timeout_s)
    fail("--timeout needs a worker to stop, but --no-worker was given");
  bench::RoutingRequest routing = options.routing;
  // A layer takes as long as its slowest rank, so the first shard would flatter EP.
  routing.busiest_shard = routing.busiest_shard || request.search.parallel;
  request.method.routing = bench::RoutingPattern(routing);
  request.method.stages = !options.no_stages;
  return request;
}

ExitCode run(const Options& options) {
  require_distinct_files(options);
  const bench::Request request = request_of(options);
  Output json(options.json, [](const Run& run) { return bench::json_text(to_json(run)); });
  Output csv(options.csv, bench::csv_text);

  Run run;
  std::size_t planned = 0;
  std::optional<BenchTable> table;
  std::string action;
  const auto show_progress = [&] {
    if (table) table->show_progress(action);
  };
  bench::Listener listener;
  listener.on_outline = [&](const Run& outline) {
    table.emplace(options.json == "-" || options.csv == "-" ? stderr : stdout, outline);
    planned = outline.rows.size();
    run = outline;
    run.rows.clear();
  };
  listener.on_ceilings = [&](const bench::Ceilings& ceilings) {
    table->print_heading(run.ceilings = ceilings);
  };
  listener.on_step = [&](const bench::Step& step) {
    action = step.action;
    show_progress();
  };
  listener.on_row = [&](const Row& row) {
    table->print_row(run.rows.emplace_back(row));
    run.complete = run.rows.size() == planned;
    json.save(run);
    csv.save(run);
  };
  if (options.no_worker) {
    bench::run_benchmark(request, listener);
  } else {
    bench::run_in_worker(request, listener, show_progress);
  }
  if (!options.search.empty() || !run.variant_of(run.rows.front()).empty()) table->print_rankings(run);

  const auto any = [&](Status status) { return std::ranges::count(run.rows, status, &Row::status) > 0; };
  if (any(Status::failed)) return ExitCode::check_failed;
  if (!any(Status::ok)) fail<Unsupported>("no row could run; the first because {}", run.rows.front().reason);
  return ExitCode::done;
}

}  // namespace

void add_bench(Program& program) {
  const auto options = std::make_shared<Options>();
  const Command command = program.add("bench", "Time a layer's routed experts, checked against the reference",
                                      [options] { return run(*options); });
  options->layer.add_to(command);
  command.option({"--tactic", "Tactics or back ends, separated by commas; or all (default: auto)"},
                 options->tactics);
  command.option({"--search", "Axes to time and rank in full: backend, tactic, format, parallel"},
                 options->search);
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
  command.option({"--json", "Write the results to this file, or with - to standard output"}, options->json);
  command.option({"--csv", "Likewise, as CSV"}, options->csv);
}

}  // namespace moekit::cli
