#pragma once

#include <functional>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "support/device_test.h"
#include "support/faults.h"

namespace moekit::test {

// Runs cases on the automatic choice and on every tactic of a device, and prints which tactics ran and why
// others did not. Two environment variables help to find a fault:
//   MOEKIT_TEST_TACTIC=sm80   runs only the tactics whose names start so;
//   MOEKIT_TEST_TRACE=1       prints each run before it starts, to place a hang or a crash.
class ConformanceTest : public DeviceTest {
 protected:
  // Says what is wrong with a plan, or returns an empty string.
  using Judge = std::function<std::string(const Plan&)>;

  // Checks every row against the reference.
  void check(const LayerCase& setup);
  // Likewise with quantised weights, taking turns through all_schemes() and the 16-bit io types.
  void check_in_next_scheme(const LayerCase& setup);
  // Likewise for inputs on the host, which a test may have edited.
  void check(const LayerData& inputs, const Expected& expected);
  // One line for each tactic that gets the inputs wrong.
  std::string faults_of(const LayerData& inputs, const Expected& expected);

  // Fails the test for each tactic that accepts `data` and that `judge` finds fault with. The plans take up
  // to `max_tokens`, or else the case's own tokens.
  void judge_tactics(const LayerData& data, const Judge& judge, std::int64_t max_tokens = 0);
  void leave_out(std::string tactic_prefix) { left_out_ = std::move(tactic_prefix); }

  void TearDown() override;

 private:
  std::vector<std::string> tactics_to_run(const LayerSpec& spec);
  std::string collect_faults(const LayerData& data, const Judge& judge, std::int64_t max_tokens);
  void report(const LayerCase& setup, const std::string& faults);

  std::string left_out_;
  int failed_cases_ = 0;
  std::size_t turn_ = 0;
  std::map<std::string, int> runs_;
  std::map<std::string, std::set<std::string>> skipped_by_reason_;
};

}  // namespace moekit::test
