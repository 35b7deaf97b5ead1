#include "support/conformance.h"

#include <fmt/core.h>

#include <cstdio>
#include <cstdlib>
#include <numeric>

#include "layer/backend.h"
#include "layer/fail.h"

namespace moekit::test {
namespace {

// Later failures of a test would only bury the first ones.
constexpr int kMostFailedCases = 20;

std::string from_environment(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

}  // namespace

void ConformanceTest::check(const LayerCase& setup) {
  if (failed_cases_ >= kMostFailedCases) return;
  const LayerData inputs = LayerData::drawn(setup);
  check(inputs, expected_of(inputs));
}

void ConformanceTest::check_in_next_scheme(const LayerCase& setup) {
  // Neighbours in the list have the same weights, so a stride reaches all formats sooner.
  constexpr std::size_t kStride = 8;
  static const std::vector<Scheme> schemes = all_schemes();
  ASSERT_EQ(std::gcd(kStride, schemes.size()), 1U);
  ++turn_;
  check(setup.in(schemes[turn_ * kStride % schemes.size()], turn_ % 3 == 0 ? DType::fp16 : DType::bf16));
}

void ConformanceTest::check(const LayerData& inputs, const Expected& expected) {
  report(inputs.setup, faults_of(inputs, expected));
}

std::string ConformanceTest::faults_of(const LayerData& inputs, const Expected& expected) {
  LayerData data = inputs.copy_on(device());
  std::string faults = collect_faults(
      data, [&](const Plan& plan) { return fault_in_runs(plan, data, expected); }, 0);
  if (const std::string fault = fault_in_inputs(data, inputs); !fault.empty()) {
    faults += fmt::format("  some tactic {}\n", fault);
  }
  return faults;
}

void ConformanceTest::judge_tactics(const LayerData& data, const Judge& judge, std::int64_t max_tokens) {
  report(data.setup, collect_faults(data, judge, max_tokens));
}

// The empty name, which is the automatic choice, comes last so that a fault is first met under its own name.
std::vector<std::string> ConformanceTest::tactics_to_run(const LayerSpec& spec) {
  const std::string only = from_environment("MOEKIT_TEST_TACTIC");
  std::vector<std::string> names;
  for (const TacticInfo& tactic : list_tactics(spec, device())) {
    if (!tactic.name.starts_with(only)) continue;
    if (tactic.refusal) {
      skipped_by_reason_[*tactic.refusal].insert(tactic.name);
    } else if (!left_out_.empty() && tactic.name.starts_with(left_out_)) {
      skipped_by_reason_["too slow for this case"].insert(tactic.name);
    } else {
      names.push_back(tactic.name);
    }
  }
  if (only.empty()) names.emplace_back();
  return names;
}

std::string ConformanceTest::collect_faults(const LayerData& data, const Judge& judge,
                                            std::int64_t max_tokens) {
  const bool trace = !from_environment("MOEKIT_TEST_TRACE").empty();
  std::string faults;
  for (const std::string& tactic : tactics_to_run(data.spec())) {
    std::string label = tactic.empty() ? "automatic" : tactic;
    try {
      const Plan plan(data.spec(), device(),
                      {.max_tokens = std::max(max_tokens, data.setup.tokens),
                       .chunk_tokens = data.setup.chunk_tokens,
                       .tactic = tactic});
      const std::string_view chosen = plan.tactic_for(data.weights(), data.batch());
      ++runs_[label];
      label = tactic.empty() ? fmt::format("automatic, {}", chosen) : std::string(chosen);
      if (trace) fmt::print(stderr, "{}: {}\n", label, data.setup.describe());
      const std::string fault =
          tactic.empty() || tactic_in(chosen) == tactic ? judge(plan) : "is not the tactic asked for";
      if (!fault.empty()) faults += fmt::format("  {}: {}\n", label, fault);
    } catch (const Unsupported& refusal) {
      const std::string_view reason = refusal.what();
      if (tactic.empty()) faults += fmt::format("  {}: {}\n", label, reason);
      skipped_by_reason_[std::string(reason.substr(reason.starts_with(tactic) ? tactic.size() + 1 : 0))]
          .insert(label);
    } catch (const Error& error) {
      // A GPU cannot be used after a fault, so this ends the test.
      fail<Error>("{}\n{}  {}: {}", data.setup.describe(), faults, label, error.what());
    }
  }
  return faults;
}

void ConformanceTest::report(const LayerCase& setup, const std::string& faults) {
  if (faults.empty()) return;
  ++failed_cases_;
  ADD_FAILURE() << setup.describe() << "\n" << faults;
}

void ConformanceTest::TearDown() {
  std::string ran;
  for (const auto& [tactic, count] : runs_) ran += fmt::format(" {}×{}", tactic, count);
  if (!ran.empty()) fmt::print("  ran{}\n", ran);
  for (const auto& [reason, tactics] : skipped_by_reason_) {
    std::string names;
    for (const std::string& tactic : tactics) names += " " + tactic;
    fmt::print("  skipped{}: {}\n", names, reason);
  }
  if (failed_cases_ >= kMostFailedCases) fmt::print("  stopped after {} failed cases\n", failed_cases_);
  std::fflush(stdout);
}

}  // namespace moekit::test
