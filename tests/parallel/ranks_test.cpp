// These run on any number of ranks: mpirun -n 4 moekit_tests --gtest_filter='Ranks.*'
// Every rank draws the whole layer, to check its own tokens against the reference of one process.

#include <fmt/core.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "layer/reference_inputs.h"
#include "moekit/parallel.h"
#include "moekit/quantize.h"
#include "moekit/reference.h"
#include "parallel/cuda/nccl_library.h"
#include "parallel/launcher.h"
#include "support/gpu.h"
#include "support/layer_data.h"
#include "support/refusal.h"

namespace moekit::test {
namespace {

enum class Wiring : std::uint8_t { cpu, staged_gpu, nccl };

void PrintTo(Wiring wiring, std::ostream* out) {
  *out << std::array{"cpu", "staged_gpu", "nccl"}.at(static_cast<int>(wiring));
}

const LayerCase kSmall{
    .layer = {.experts = 9, .top_k = 3, .hidden = 200, .inter = 256}, .tokens = 23, .biases = Biases::both};
const Exchange kPlainExchanges[] = {AllGather{}, AllToAll{}};

std::string describe(const ParallelOptions& options) {
  if (const auto* gather = std::get_if<AllGather>(&options.exchange)) {
    return fmt::format("tp {}, all-gather, capacity {}", options.tp, gather->capacity.value_or(0));
  }
  const auto& [capacity, chunks, fp8] = std::get<AllToAll>(options.exchange);
  return fmt::format("tp {}, all-to-all, capacity {}, {} chunks, fp8 {}", options.tp, capacity.value_or(0),
                     chunks, fp8);
}

// Rank 1 has no tokens, and each later rank has more than the one before it.
std::int64_t first_token(int rank, int ranks, std::int64_t tokens) {
  const auto share = [](int count) { return count == 0 ? 0 : 2 + (count - 1) * (count - 2); };
  return tokens * share(rank) / share(ranks);
}

// One rank's side of a case.
class Job {
 public:
  Job(const LayerCase& setup, const Communicator& ranks, Device device, ParallelOptions options)
      : host_(LayerData::drawn(setup)),
        data_(host_.copy_on(device)),
        options_(with_max_tokens(std::move(options), setup)),
        plan_(host_.spec(), ranks, device, options_),
        weights_(QuantizedExperts::upload(plan_.shard().spec(), device, plan_.shard().cut(host_.weights()))),
        workspace_(device, plan_.workspace_bytes()),
        first_(first_token(ranks.rank(), ranks.size(), setup.tokens)),
        count_(first_token(ranks.rank() + 1, ranks.size(), setup.tokens) - first_) {
    data_.reset_output(kNanPoison);
  }

  void run(void* stream = nullptr) { run_with(weights_.weights(), stream); }

  void run_with(const ExpertWeights& weights, void* stream = nullptr) {
    plan_.run(weights, data_.batch().slice(first_, count_),
              {.workspace = workspace_.data(), .stream = stream});
  }

  // Other tokens and routes, at the same addresses.
  void redraw_batch(Routes routes) {
    LayerCase setup = host_.setup;
    ++setup.seed;
    setup.routes = routes;
    const LayerData other = LayerData::drawn(setup);
    for (const auto tensor : {&LayerData::x, &LayerData::topk_ids, &LayerData::topk_weights}) {
      (host_.*tensor).memory.copy_from((other.*tensor).memory);
      (data_.*tensor).memory.copy_from((other.*tensor).memory);
    }
    data_.reset_output(kNanPoison);
  }

  // Of this rank's first `tokens`.
  void expect_right(std::int64_t tokens = std::numeric_limits<std::int64_t>::max()) {
    const LayerSpec spec = host_.spec();
    if (const auto* all_to_all = std::get_if<AllToAll>(&options_.exchange); all_to_all && all_to_all->fp8) {
      const LayerSpec rule({1, 1, 1, 1, {}, Format::fp8, 0, {}, false, {}, InputFormat::fp8_block});
      host_.x.assign(reference::quantized(rule, {}, host_.x.values(), spec->hidden));
    }
    std::vector<std::int64_t> own;
    for (const std::int64_t token : reference::sample_tokens(std::min(tokens, count_), 12, 1))
      own.push_back(first_ + token);
    std::vector<double> slack(own.size());
    const auto expected =
        reference::expert_rows(spec, Device::cpu(), host_.weights(), host_.unaliased_batch(), own, slack);
    EXPECT_LE(reference::worst_row_error(data_.device, data_.y.view, own, expected, slack),
              reference::error_limit(spec))
        << host_.setup.describe() << "; " << describe(options_);
    EXPECT_TRUE(workspace_.guards_intact() && data_.y.memory.guards_intact()) << describe(options_);
  }

  [[nodiscard]] std::vector<double> own_output() const {
    const std::vector<double> y = data_.y.values();
    const std::int64_t hidden = host_.setup.layer.hidden;
    return {y.begin() + first_ * hidden, y.begin() + (first_ + count_) * hidden};
  }

  [[nodiscard]] const LayerData& data() const { return data_; }
  [[nodiscard]] const Shard& shard() const { return plan_.shard(); }

 private:
  static ParallelOptions with_max_tokens(ParallelOptions options, const LayerCase& setup) {
    options.plan.max_tokens = std::max<std::int64_t>(setup.tokens, 1);
    return options;
  }

  LayerData host_;
  LayerData data_;
  ParallelOptions options_;
  ParallelPlan plan_;
  QuantizedExperts weights_;
  Region workspace_;
  std::int64_t first_;
  std::int64_t count_;
};

class Ranks : public testing::TestWithParam<Wiring> {
 protected:
  void SetUp() override {
    if (!parallel::Launcher::find()) GTEST_SKIP() << "this needs mpirun";
    static_cast<void>(mpi());
    if (const auto reason = why_unavailable(device())) GTEST_SKIP() << *reason;
    try {
      static_cast<void>(ranks());
    } catch (const Unsupported& absent) {
      GTEST_SKIP() << absent.what();
    }
  }

  static const Communicator& mpi() {
    static const Communicator world = Communicator::mpi({.timeout_s = 60});
    return world;
  }

  static Device device() {
    if (GetParam() == Wiring::cpu) return Device::cpu();
    const Device own = Device::cuda(mpi().local_rank());
    return why_unavailable(own) ? Device::cuda() : own;
  }

  static const Communicator& ranks() {
    if (GetParam() != Wiring::nccl) return mpi();
    if (nccl) return *nccl;
    if (why_unavailable(Device::cuda(mpi().size() - 1))) {
      // NCCL lets ranks share a GPU only if it takes them for different hosts.
      setenv("NCCL_HOSTID", fmt::format("rank{}", mpi().rank()).c_str(), 1);
      setenv("NCCL_SOCKET_IFNAME", "lo", 0);
    }
    return nccl.emplace(Communicator::nccl(mpi(), device()));
  }

  static void TearDownTestSuite() { nccl.reset(); }

  static std::vector<int> every_tp() {
    std::vector<int> divisors;
    for (int tp = 1; tp <= mpi().size(); ++tp) {
      if (mpi().size() % tp == 0) divisors.push_back(tp);
    }
    return divisors;
  }

  // Both TP and EP, given four ranks.
  static int mixed_tp() { return mpi().size() % 2 == 0 ? 2 : 1; }

  static void check(const LayerCase& setup, const ParallelOptions& options) {
    Job job(setup, ranks(), device(), options);
    job.run();
    job.expect_right();
  }

  static inline std::optional<Communicator> nccl;
};

TEST_P(Ranks, MatchOneProcessInEveryLayout) {
  const Exchange exchanges[] = {AllGather{}, AllGather{.capacity = 23, .reduce_type = DType::fp32},
                                AllToAll{}, AllToAll{.chunks = 3, .fp8 = true},
                                AllToAll{.capacity = 23, .chunks = 2}};
  for (const int tp : every_tp()) {
    for (const Exchange& exchange : exchanges) check(kSmall, {tp, exchange});
  }
}

TEST_P(Ranks, ShareExpertsThatDoNotDivideEvenly) {
  const LayerCase setup{.layer = {.experts = 257, .top_k = 9, .hidden = 32, .inter = 96}, .tokens = 2500};
  for (const Exchange& exchange : kPlainExchanges) check(setup, {1, exchange});
  check(setup, {mixed_tp(), AllToAll{.chunks = 64}});
}

TEST_P(Ranks, ServeEveryWeightFormat) {
  for (const Format format : all_formats()) {
    LayerCase setup = kSmall;
    setup.layer = {.experts = 8, .top_k = 2, .hidden = 128, .inter = 384, .format = format};
    setup.tokens = 9;
    setup.quantized.zero_points = format == Format::int4;
    check(setup, {mixed_tp(), kPlainExchanges[static_cast<int>(format) % 2]});
  }
  check(kSmall.in({Format::fp8, InputFormat::fp8_block}), {mixed_tp(), AllToAll{}});
  check(kSmall.in({Format::fp16, InputFormat::plain}, DType::fp16), {mixed_tp(), AllGather{}});
}

TEST_P(Ranks, TakeWhateverBatchAPlanTakes) {
  LayerCase setup = kSmall;
  setup.layer.first_expert = 5;
  setup.layer.identity_ids = {14, 2};
  setup.routes = Routes::scattered;
  setup.id_type = DType::int64;
  setup.topk_weight_type = DType::bf16;
  for (const Output output : {Output::over_x, Output::over_addend}) {
    setup.output = output;
    for (const Exchange& exchange : {Exchange(AllGather{}), Exchange(AllToAll{.chunks = 2})})
      check(setup, {mixed_tp(), exchange});
    setup.layer.hidden = 131;
    setup.layer.weight_on_input = true;
    setup.batch_spacing = Spacing::misaligned;
  }
  setup.layer.identity_ids = {};
  setup.layer.format = Format::fp32;
  check(setup, {mixed_tp(), AllToAll{.fp8 = true}});
}

TEST_P(Ranks, NeedNoTokens) {
  for (const Exchange& exchange :
       {Exchange(AllGather{}), Exchange(AllToAll{.chunks = 2}), Exchange(AllToAll{.capacity = 23})}) {
    for (const auto& [tokens, routes] : {std::pair{0, Routes::uniform},
                                         {1, Routes::uniform},
                                         {23, Routes::one_expert},
                                         {23, Routes::none}}) {
      LayerCase setup = kSmall;
      setup.layer.inter = 64;
      setup.tokens = tokens;
      setup.routes = routes;
      check(setup, {1, exchange});
    }
  }
}

TEST_P(Ranks, CountTheDownBiasOnceThoughEachIsGivenIt) {
  Job job(kSmall, ranks(), device(), {.tp = mpi().size()});
  ExpertWeights weights = job.shard().cut(job.data().weights());
  weights.down.bias = job.data().weights().down.bias;
  job.run_with(weights);
  job.expect_right();
}

TEST_P(Ranks, GiveNansToTokensThatFindNoRoom) {
  LayerCase setup = kSmall;
  setup.routes = Routes::one_expert;
  Job job(setup, ranks(), device(), {.exchange = AllToAll{.capacity = 2}});
  job.run();
  job.expect_right(2);
  const std::vector<double> y = job.own_output();
  EXPECT_EQ(std::ranges::count_if(y, [](double value) { return std::isnan(value); }),
            std::max<std::ptrdiff_t>(std::ssize(y) - 2 * setup.layer.hidden, 0));
}

TEST_P(Ranks, RunAgainWithOtherTokens) {
  for (const Exchange& exchange : {Exchange(AllGather{.capacity = 23}), Exchange(AllToAll{.capacity = 23}),
                                   Exchange(AllToAll{.capacity = 24, .chunks = 3, .fp8 = true})}) {
    Job job(kSmall, ranks(), device(), {mixed_tp(), exchange});
    job.run();
    std::function<void()> again = [&] { job.run(); };
    if (GetParam() == Wiring::nccl) again = capture_graph([&](void* stream) { job.run(stream); });
    for (const Routes routes : {Routes::skewed, Routes::one_expert}) {
      job.redraw_batch(routes);
      again();
      job.expect_right();
    }
  }
}

TEST_P(Ranks, RefuseAGraphThatWouldWaitForTheHost) {
  if (GetParam() == Wiring::cpu) GTEST_SKIP() << "only a GPU has graphs";
  Job job(kSmall, ranks(), device(), {});
  EXPECT_THROW(capture_graph([&](void* stream) { job.run(stream); }), Unsupported);
  job.run();
  job.expect_right();
}

TEST_P(Ranks, CanBeTheProgramsOwn) {
  const auto check_on = [](const Communicator& own) {
    EXPECT_EQ(own.rank(), mpi().rank());
    Job job(kSmall, own, device(), {});
    job.run();
    job.expect_right();
  };
  if (GetParam() != Wiring::nccl) {
    // What MPI_Comm_c2f gives for MPI_COMM_WORLD.
    check_on(Communicator::mpi_from(parallel::Launcher::find()->is_open_mpi ? 0 : 0x44000000));
    return;
  }
  if (mpi().size() > 1) GTEST_SKIP() << "this makes a communicator of one rank";
  const auto& library = parallel::NcclLibrary::load();
  parallel::NcclLibrary::UniqueId id;
  void* comm = nullptr;
  library.get_unique_id(&id);
  library.comm_init_rank(&comm, 1, id, 0);
  check_on(Communicator::nccl_from(comm));
  library.comm_destroy(comm);
}

TEST_P(Ranks, AllHearWhatTheyDisagreeOn) {
  const int last = mpi().size() - 1;
  if (last == 0) GTEST_SKIP() << "one rank agrees with itself";
  const bool odd_one = mpi().rank() == last;
  const auto make = [&](int inter, const ParallelOptions& options) {
    return [=] {
      ParallelPlan(LayerSpec({.experts = 8, .top_k = 2, .hidden = 64, .inter = inter}), ranks(), device(),
                   options);
    };
  };
  EXPECT_TRUE(refuses(make(odd_one ? 96 : 64, {}),
                      fmt::format("disagree on inter: rank 0 has 64, and rank {} has 96", last)));
  EXPECT_TRUE(refuses(make(64, {.exchange = kPlainExchanges[odd_one ? 0 : 1]}),
                      "disagree on the exchange: rank 0 has AllToAll"));
  EXPECT_TRUE(refuses(make(64, {.exchange = AllToAll{.chunks = odd_one ? 0 : 2}}), "disagree on chunks"));
  EXPECT_TRUE(refuses(make(64, {.plan = {.tactic = odd_one ? "absent" : ""}}),
                      fmt::format("on rank {}: unknown tactic", last)));
  EXPECT_TRUE(refuses(make(64, {.tp = 7 * mpi().size()}), "tp must divide"));

  Job first(kSmall, ranks(), device(), {});
  Job second(kSmall, ranks(), device(), {.exchange = AllGather{}});
  EXPECT_TRUE(refuses([&] { (odd_one ? second : first).run(); }, "disagree on the plan to run"));
  first.run();
  first.expect_right();
}

INSTANTIATE_TEST_SUITE_P(, Ranks, testing::Values(Wiring::cpu, Wiring::staged_gpu, Wiring::nccl),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace moekit::test
