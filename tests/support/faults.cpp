#include "support/faults.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "layer/reference.h"

namespace moekit::test {
namespace {

// A copy on the host of y's rows, with the gaps after them: all rows, or the expected ones if y is huge.
class Snapshot {
 public:
  Snapshot(const Tensor& y, const Expected& expected)
      : layout_(y.view), pitch_(y.view.strides[0] * size_of(y.view.dtype)) {
    constexpr std::size_t kLargestReadWhole = std::size_t{1} << 25;
    const std::size_t start = static_cast<std::byte*>(y.view.data) - y.memory.data();
    if (y.memory.size() <= kLargestReadWhole) {
      bytes_ = y.memory.read(start, y.memory.size() - start);
      for (std::int64_t token = 0; token < layout_.shape[0]; ++token) tokens_.push_back(token);
      return;
    }
    tokens_ = expected.tokens;
    for (const std::int64_t token : tokens_) {
      const std::vector<std::uint8_t> part = y.memory.read(start + token * pitch_, pitch_);
      bytes_.insert(bytes_.end(), part.begin(), part.end());
    }
  }

  [[nodiscard]] TensorView row(std::int64_t token) const {
    const auto index = std::lower_bound(tokens_.begin(), tokens_.end(), token) - tokens_.begin();
    return {&bytes_[index * pitch_], layout_.dtype, {1, layout_.shape[1]}};
  }

  [[nodiscard]] std::string fault_in_gaps(std::uint8_t poison) const {
    for (std::size_t index = 0; index < tokens_.size(); ++index) {
      for (std::size_t byte = row_bytes(); byte < pitch_; ++byte) {
        if (bytes_[index * pitch_ + byte] != poison) {
          return fmt::format("wrote into the gap after y's row {}", tokens_[index]);
        }
      }
    }
    return "";
  }

  [[nodiscard]] std::string difference_from(const Snapshot& other) const {
    for (std::size_t index = 0; index < tokens_.size(); ++index) {
      if (std::memcmp(&bytes_[index * pitch_], &other.bytes_[index * pitch_], row_bytes()) != 0) {
        return fmt::format("token {} has other bits in a second run, under another poison", tokens_[index]);
      }
    }
    return "";
  }

 private:
  [[nodiscard]] std::size_t row_bytes() const { return layout_.shape[1] * size_of(layout_.dtype); }

  TensorLayout layout_;
  std::size_t pitch_;
  std::vector<std::int64_t> tokens_;
  std::vector<std::uint8_t> bytes_;
};

// Which columns are off tells which tile or step of a kernel is at fault.
std::string describe_columns(const std::vector<double>& actual, std::span<const double> right, double limit) {
  double squares = 0;
  for (const double value : right) squares += value * value;
  const double tolerance = limit * std::sqrt(squares / static_cast<double>(right.size()));
  std::vector<std::size_t> wrong;
  for (std::size_t column = 0; column < right.size(); ++column) {
    if (!(std::abs(actual[column] - right[column]) <= tolerance)) wrong.push_back(column);
  }
  if (wrong.empty()) return "";
  return fmt::format(", in {} columns from {} to {}; the first is {:.6g}, not {:.6g}", wrong.size(),
                     wrong.front(), wrong.back(), actual[wrong.front()], right[wrong.front()]);
}

std::string fault_in_rows(const Snapshot& snapshot, const Expected& expected, double limit) {
  constexpr std::int64_t kOnlyRow[] = {0};
  std::string first_fault;
  int wrong_rows = 0;
  std::size_t rows_using_slack = 0;
  std::int64_t last_wrong = 0;
  double worst = 0;
  for (std::size_t index = 0; index < expected.tokens.size(); ++index) {
    const TensorView row = snapshot.row(expected.tokens[index]);
    const auto right = std::span(expected.rows).subspan(index * row.shape[1], row.shape[1]);
    const double slack[] = {expected.slack.empty() ? 0 : expected.slack[index]};
    const double error = reference::worst_row_error(Device::cpu(), row, kOnlyRow, right, slack);
    if (slack[0] > 0 && reference::worst_row_error(Device::cpu(), row, kOnlyRow, right) > limit)
      ++rows_using_slack;
    worst = std::max(worst, error);
    if (error <= limit) continue;
    last_wrong = expected.tokens[index];
    if (wrong_rows++ > 0) continue;
    first_fault = fmt::format("token {} has error {:.3g}{}", last_wrong, error,
                              describe_columns(reference::values_of(row), right, limit));
  }
  // Flipped codes are accidents. If most rows need their slack, the kernel quantises by another rule.
  constexpr std::size_t kRowsThatShowAHabit = 16;
  if (wrong_rows == 0 && expected.tokens.size() >= kRowsThatShowAHabit &&
      2 * rows_using_slack > expected.tokens.size()) {
    return fmt::format("{} of {} rows are within {} only by their slack", rows_using_slack,
                       expected.tokens.size(), limit);
  }
  if (wrong_rows == 0) return "";
  return fmt::format("{} of {} rows exceed {} (worst {:.3g}, last token {}); {}", wrong_rows,
                     expected.tokens.size(), limit, worst, last_wrong, first_fault);
}

std::string fault_around_rows(const Tensor& y, const Snapshot& snapshot) {
  if (!y.memory.guards_intact()) return "wrote into the guard bytes of y";
  return snapshot.fault_in_gaps(y.memory.last_poison());
}

}  // namespace

Expected expected_of(const LayerData& data, int count) {
  Expected expected{reference::sample_tokens(data.setup.tokens, count, data.setup.seed), {}};
  expected.slack.resize(expected.tokens.size());
  expected.rows = reference::expert_rows(data.spec(), data.device, data.unpacked_weights(),
                                         data.unaliased_batch(), expected.tokens, expected.slack);
  return expected;
}

std::string fault_in_output(const Tensor& y, const Expected& expected, double limit) {
  const Snapshot snapshot(y, expected);
  const std::string fault = fault_in_rows(snapshot, expected, limit);
  return fault.empty() ? fault_around_rows(y, snapshot) : fault;
}

std::string fault_in_output(const LayerData& data, const Expected& expected) {
  return fault_in_output(data.y, expected, reference::error_limit(data.spec()));
}

std::string fault_in_runs(const Plan& plan, LayerData& data, const Expected& expected) {
  Region workspace(data.device, plan.workspace_bytes(), data.setup.fence);
  std::vector<Snapshot> snapshots;
  for (const std::uint8_t poison : {kNanPoison, kNumberPoison}) {
    if (workspace.last_poison() != poison) workspace.poison(poison);
    data.reset_output(poison);
    plan.run(data.weights(), data.batch(), {.workspace = workspace.data()});
    if (!workspace.guards_intact()) return "wrote into the guard bytes of the workspace";
    const Snapshot& snapshot = snapshots.emplace_back(data.y, expected);
    std::string fault = snapshots.size() == 1
                            ? fault_in_rows(snapshot, expected, reference::error_limit(data.spec()))
                            : snapshot.difference_from(snapshots.front());
    if (fault.empty()) fault = fault_around_rows(data.y, snapshot);
    if (!fault.empty()) return fault;
  }
  return "";
}

std::string fault_in_inputs(const LayerData& data, const LayerData& original) {
  for (const Tensor* packed : {&data.packed_gate, &data.packed_up, &data.packed_down}) {
    if (!packed->memory.guards_intact()) return "wrote next to the packed weights";
  }
  const std::vector<const Tensor*> inputs = data.inputs();
  const std::vector<const Tensor*> originals = original.inputs();
  for (std::size_t index = 0; index < inputs.size(); ++index) {
    const Tensor& tensor = *inputs[index];
    if (!tensor.memory.guards_intact() ||
        (&data != &original && tensor.memory.read() != originals[index]->memory.read())) {
      return fmt::format("wrote into or next to the input of shape {}", tensor.view.shape_text());
    }
  }
  return "";
}

}  // namespace moekit::test
