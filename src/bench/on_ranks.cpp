#include "bench/on_ranks.h"

#include <fmt/format.h>
#include <omp.h>

#include <algorithm>
#include <cstdlib>
#include <thread>

#include "bench/rank_trial.h"
#include "bench/setting.h"
#include "bench/unallocated.h"
#include "layer/fail.h"
#include "layer/integer.h"
#include "parallel/agreement.h"

namespace moekit::bench {
namespace {

using parallel::Transport;

// Otherwise each rank would start a thread for every core of its machine.
void share_cores(const Request& request, int ranks_here) {
  if (request.method.threads > 0) return omp_set_num_threads(static_cast<int>(request.method.threads));
  if (std::getenv("OMP_NUM_THREADS") != nullptr) return;
  const int share = static_cast<int>(std::thread::hardware_concurrency()) / ranks_here;
  omp_set_num_threads(std::clamp(share, 1, omp_get_max_threads()));
}

RealRanks settle(Request& request, const parallel::Membership& members) {
  validate(request);
  if (request.comm.has_link()) fail("the link model is for estimates, and mpirun started real ranks");
  if (request.method.routing.request().busiest_shard)
    fail("--busiest-shard is for one process: real ranks all wait for the busiest");
  share_cores(request, members.local_size);
  const bool on_cpu = request.device.value().kind == Device::Kind::cpu;
  const std::string transport = request.comm.transport.value_or(on_cpu ? "mpi" : "nccl");
  if (transport != "mpi" && transport != "nccl") fail("--transport must be mpi or nccl, got '{}'", transport);
  return {.count = members.size, .on_device = on_cpu ? members.local_size : 1, .transport = transport};
}

// Whatever decides the calls that a rank makes, or the inputs that it draws.
parallel::Facts facts_of(const Setting& setting) {
  const Run& outline = setting.outline;
  parallel::Facts facts = {{"the layer", printable(outline.shape["description"])}};
  for (const std::string& key : outline.method.getMemberNames()) {
    // Each machine may keep a trace at another path.
    if (key != "description" && key != "trace") facts.emplace_back(key, printable(outline.method[key]));
  }
  std::string comms;
  for (const Comm& comm : setting.comms) comms += (comms.empty() ? "" : ",") + comm.name();
  std::string variants;
  for (const Variant& variant : setting.variants) {
    variants += fmt::format("[{}, TP {}{}]", variant.label.format, variant.label.tp,
                            variant.refusal.empty() ? "" : ", which cannot run");
  }
  facts.insert(facts.end(),
               {{"the kind of device", setting.hardware.device.kind == Device::Kind::cpu ? "cpu" : "cuda"},
                {"--tokens", fmt::format("{}", fmt::join(setting.request.tokens, ","))},
                {"--tactic", fmt::format("{}", fmt::join(setting.tactics, ","))},
                {"--comm", comms},
                {"the variants", variants}});
  return facts;
}

Communicator connect(const Setting& setting, const Communicator& ranks) {
  if (setting.ranks->transport == "mpi") return ranks;
  try {
    return Communicator::nccl(ranks, setting.hardware.device);
  } catch (const CommunicationError& error) {
    fail<CommunicationError>("{}. NCCL needs a GPU for each rank, and --transport mpi does not",
                             error.what());
  }
}

// The rows of one layout and format, as one rank runs them.
class RankRun {
 public:
  RankRun(const Setting& setting, const Listener& listener, Transport& host, const Communicator& exchanging,
          const Shape& shape)
      : setting_(setting),
        listener_(listener),
        host_(host),
        exchanging_(exchanging),
        whole_(shape.whole()),
        own_(shape) {
    own_.spec = Shard(whole_.spec, {shape.tp, shape.ep, host.members.rank}).spec();
    std::size_t cache_bytes = 0;
    for (const auto& share :
         share_values(host, std::vector{setting.hardware.cache_bytes / setting.ranks->on_device})) {
      cache_bytes += share.front();
    }
    const Method& method = setting.request.method;
    for (const std::int64_t tokens : setting.request.tokens) {
      schedules_.push_back(
          make_schedule(whole_, {tokens, derive_seed(method.seed, kRoutings), method.routing, cache_bytes}));
      copies_ = std::max(copies_, schedules_.back().copies);
    }
  }

  void run(std::vector<Row> rows) {
    const std::size_t each = setting_.rows_for_each_count();
    for (std::size_t index = 0; index < rows.size(); ++index) {
      if (index % each == 0) trial_.reset();
      try {
        measure(schedules_[index / each], setting_.comms[index % setting_.comms.size()], rows[index]);
      } catch (const Refusal& refusal) {
        rows[index].reason = refusal.what();
      }
      listener_.on_row(rows[index]);
    }
  }

 private:
  // An Unsupported that all ranks have, so that they can go on to the next row.
  struct Refusal : Error {
    using Error::Error;
  };

  // `origin` is set only where the rows that a shard gets are known.
  ParallelPlan make_plan(const Comm& comm, Row& row) const {
    const Device device = setting_.hardware.device;
    const std::int64_t most_tokens = ceil_div(row.tokens, host_.members.size);
    const std::int64_t most_rows = host_.members.size * ceil_div(most_tokens, comm.chunks);
    try {
      ParallelPlan plan(
          whole_.spec, exchanging_, device,
          {whole_.tp, comm.exchange(most_tokens), setting_.plan_options(whole_, row, most_tokens)});
      together(host_, [&] {
        setting_.require_memory(own_, copies_, plan.workspace_bytes());
        // A tactic that refused in the middle of an exchange would leave the other ranks waiting.
        const TacticChoice choice =
            Plan(own_.spec, device, setting_.plan_options(whole_, row, most_rows))
                .explain(unallocated_weights(own_, device), unallocated_batch(own_.spec, most_rows));
        if (comm.gathers || comm.fixed || choice.origin == TacticOrigin::forced)
          row.origin = name_of(choice.origin);
      });
      return plan;
    } catch (const Unsupported& refusal) {
      throw Refusal(refusal.what());
    }
  }

  void measure(const Schedule& schedule, const Comm& comm, Row& row) {
    const Method& method = setting_.request.method;
    const Device device = setting_.hardware.device;
    listener_.on_step({"making the plan"});
    const ParallelPlan plan = make_plan(comm, row);
    if (!weights_) {
      listener_.on_step({"drawing the weights"});
      together(host_, [&] {
        weights_.emplace(own_, device, copies_,
                         derive_seed(derive_seed(method.seed, kWeights), host_.members.rank));
      });
    }
    listener_.on_step({"running"});
    if (!trial_) trial_.emplace(host_, whole_, schedule, *weights_, method, device);
    const bool in_graph = setting_.ranks->transport == "nccl" && comm.fixed && !method.eager;
    static_cast<Result&>(row) = trial_->measure(row.tactic, plan, comm.fp8, in_graph);
    row.exchange_bytes = exchange_bytes(comm, whole_, schedule);
  }

  const Setting& setting_;
  const Listener& listener_;
  Transport& host_;
  const Communicator& exchanging_;
  Shape whole_;
  Shape own_;
  std::vector<Schedule> schedules_;
  int copies_ = 1;
  std::optional<RandomWeights> weights_;
  std::optional<RankTrial> trial_;
};

}  // namespace

Communicator join_ranks(const Method& method) {
  validate({.tokens = {1}, .method = method});
  CommunicatorOptions options;
  options.timeout_s = method.timeout_s.value_or(options.timeout_s);
  return Communicator::mpi(options);
}

Device device_of_rank(std::optional<Device> device, const Communicator& ranks) {
  const int gpus = static_cast<int>(all_devices().size()) - 1;
  const Device wanted = device ? *device : Device::best();
  return wanted.kind == Device::Kind::cpu || gpus == 0 ? wanted : Device::cuda(ranks.local_rank() % gpus);
}

void run_on_ranks(Request request, const Communicator& ranks, const Listener& listener) {
  Transport& host = Transport::of(ranks);
  std::optional<Setting> setting;
  together(host, [&] { setting.emplace(request, settle(request, host.members)); });
  require_agreement(host, facts_of(*setting));
  const Communicator exchanging = connect(*setting, ranks);
  setting->run(listener, {}, [&](const Shape& shape, std::vector<Row> rows, std::size_t /*first*/) {
    RankRun(*setting, listener, host, exchanging, shape).run(std::move(rows));
  });
}

}  // namespace moekit::bench
