#include "layer/reference.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <map>

#include "layer/check.h"
#include "layer/fail.h"
#include "layer/projection.h"
#include "plan/devices.h"

namespace moekit::reference {
namespace {

// Makes tensors of a device readable on the host, one at a time.
class Staging {
 public:
  // Valid until the next call. It keeps the tensor's strides, so that one copy brings all of it.
  TensorView fetch(Device device, const TensorView& tensor) {
    if (device.kind == Device::Kind::cpu || tensor.elements() == 0) return tensor;
    std::size_t span = 1;
    for (int dim = 0; dim < tensor.rank; ++dim) span += (tensor.shape[dim] - 1) * tensor.strides[dim];
    const std::size_t bytes = span * size_of(tensor.dtype);
    if (bytes > buffer_.size()) buffer_ = Buffer(Device::cpu(), bytes);
    memory_of(device).copy(device.index, buffer_.data(), tensor.data, bytes);
    return {buffer_.data(), tensor};
  }

 private:
  Buffer buffer_;
};

// Likewise for all the tensors of one expert.
class ExpertStaging {
 public:
  ExpertWeights fetch(Device device, const ExpertWeights& weights, int expert) {
    ExpertWeights one = slice_experts(weights, expert, 1);
    auto* staging = tensors_.begin();
    for_each_tensor(one, [&](TensorView& tensor) { tensor = staging++->fetch(device, tensor); });
    return one;
  }

 private:
  std::array<Staging, kTensorsOfExperts> tensors_;
};

// The listed rows of a matrix, one after the other.
std::vector<double> fetch_rows(Device device, const TensorView& matrix,
                               std::span<const std::int64_t> tokens) {
  Staging staging;
  std::vector<double> values;
  for (const std::int64_t token : tokens) {
    check_range("a listed token", token, 0, matrix.shape[0] - 1);
    const std::vector<double> row = values_of(staging.fetch(device, matrix.slice(0, token, 1)));
    values.insert(values.end(), row.begin(), row.end());
  }
  return values;
}

bool holds(IdRange range, double id) { return id >= range.first && id - range.first < range.count; }

void check_slack(std::span<const double> slack, std::span<const std::int64_t> tokens) {
  if (!slack.empty() && slack.size() != tokens.size()) {
    fail("slack must have an entry for each of the {} tokens, got {}", tokens.size(), slack.size());
  }
}

// The slots that chose one expert.
struct Visitors {
  std::vector<double> inputs;
  std::vector<std::size_t> rows;
  std::vector<double> input_weights;
  std::vector<double> output_weights;
};

}  // namespace

std::vector<double> expert_rows(const LayerSpec& spec, Device device, const ExpertWeights& weights,
                                const Batch& batch, std::span<const std::int64_t> tokens,
                                std::span<double> slack) {
  require_available(device);
  check_weights(spec, weights);
  check_batch(spec, batch);
  for (const Projection* projection : {&weights.gate, &weights.up, &weights.down}) {
    if (projection->packing != Packing::plain)
      fail("the reference reads Packing::plain only, got packed weights");
  }
  check_slack(slack, tokens);
  std::ranges::fill(slack, 0);
  const std::size_t hidden = spec->hidden;
  const std::vector<double> x = fetch_rows(device, batch.x, tokens);
  const std::vector<double> ids = fetch_rows(device, batch.topk_ids, tokens);
  const std::vector<double> slot_weights = fetch_rows(device, batch.topk_weights, tokens);
  std::vector<double> y =
      batch.addend.given() ? fetch_rows(device, batch.addend, tokens) : std::vector<double>(x.size());
  const auto add_to_row = [&](std::size_t row, double weight, const double* term) {
    for (std::size_t column = 0; column < hidden; ++column) y[row * hidden + column] += weight * term[column];
  };

  std::map<int, Visitors> by_expert;
  for (std::size_t slot = 0; slot < ids.size(); ++slot) {
    const std::size_t row = slot / spec->top_k;
    const double weight = slot_weights[slot];
    if (holds(spec->identity_ids, ids[slot])) add_to_row(row, weight, &x[row * hidden]);
    if (!holds({spec->first_expert, spec->experts}, ids[slot])) continue;
    Visitors& visitors = by_expert[static_cast<int>(ids[slot]) - spec->first_expert];
    const auto input = std::span(x).subspan(row * hidden, hidden);
    visitors.inputs.insert(visitors.inputs.end(), input.begin(), input.end());
    visitors.rows.push_back(row);
    visitors.input_weights.push_back(spec->weight_on_input ? weight : 1);
    visitors.output_weights.push_back(spec->weight_on_input ? 1 : weight);
  }

  ExpertStaging staging;
  for (const auto& [expert, visitors] : by_expert) {
    const ExpertOutputs outputs =
        apply_expert(spec, staging.fetch(device, weights, expert), visitors.inputs, visitors.input_weights);
    for (std::size_t index = 0; index < visitors.rows.size(); ++index) {
      const double weight = visitors.output_weights[index];
      add_to_row(visitors.rows[index], weight, &outputs.rows[index * hidden]);
      if (!slack.empty()) slack[visitors.rows[index]] += std::abs(weight) * outputs.slack[index];
    }
  }
  for (double& value : y) value = rounded(value, spec.io_type());
  return y;
}

double worst_row_error(Device device, const TensorView& y, std::span<const std::int64_t> tokens,
                       std::span<const double> expected, std::span<const double> slack) {
  require_available(device);
  if (y.rank != 2) fail("y must be [tokens, hidden], got {}", y.shape_text());
  check_shape("y", y, {y.shape[0], y.shape[1]});
  const std::size_t hidden = y.shape[1];
  if (expected.size() != tokens.size() * hidden) {
    fail("{} rows of y hold {} values, but {} are expected", tokens.size(), tokens.size() * hidden,
         expected.size());
  }
  check_slack(slack, tokens);
  const std::vector<double> actual = fetch_rows(device, y, tokens);
  double worst = 0;
  for (std::size_t first = 0; first < actual.size(); first += hidden) {
    double difference = 0;
    double norm = 0;
    for (std::size_t index = first; index < first + hidden; ++index) {
      difference += (actual[index] - expected[index]) * (actual[index] - expected[index]);
      norm += expected[index] * expected[index];
    }
    const double excess = std::sqrt(difference) - (slack.empty() ? 0 : slack[first / hidden]);
    const double error = excess <= 0 ? 0 : excess / std::sqrt(norm);
    if (std::isnan(error)) return std::numeric_limits<double>::infinity();
    worst = std::max(worst, error);
  }
  return worst;
}

}  // namespace moekit::reference
