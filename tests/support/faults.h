#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "support/layer_data.h"

// Each check here says in one line what is wrong, or returns an empty string.
namespace moekit::test {

// The right output rows of some tokens.
struct Expected {
  std::vector<std::int64_t> tokens;
  std::vector<double> rows;
  // For each token, as reference::expert_rows gives it. Empty stands for zeros.
  std::vector<double> slack{};
};

// The reference's rows for up to `count` tokens: by default all of them.
Expected expected_of(const LayerData& data, int count = 1 << 30);

// Compares the rows with the limit, and looks at y's guards and the gaps between its rows.
std::string fault_in_output(const Tensor& y, const Expected& expected, double limit);
std::string fault_in_output(const LayerData& data, const Expected& expected);

// Runs the plan under each poison. Both runs must give the same bits, the right rows, and whole guards.
std::string fault_in_runs(const Plan& plan, LayerData& data, const Expected& expected);

// `original` may be `data` itself, and then only the guards are looked at.
std::string fault_in_inputs(const LayerData& data, const LayerData& original);

}  // namespace moekit::test
