#include "bench/workload.h"

#include <cmath>

#include "bench/random.h"

namespace moekit::bench {
namespace {

constexpr double kBiasStddev = 0.25;

DeviceTensor normal_tensor(Device device, DType type, std::initializer_list<std::int64_t> shape,
                           std::uint64_t seed, double stddev) {
  DeviceTensor tensor(device, type, shape);
  fill_normal(device, tensor.view, seed, static_cast<float>(stddev));
  return tensor;
}

DeviceTensor uploaded(Device device, DType type, std::initializer_list<std::int64_t> shape,
                      const void* host) {
  DeviceTensor tensor(device, type, shape);
  tensor.buffer.upload(host, tensor.buffer.size());
  return tensor;
}

}  // namespace

DeviceTensor::DeviceTensor(Device device, DType type, std::initializer_list<std::int64_t> shape)
    : view(nullptr, type, shape) {
  buffer = Buffer(device, view.elements() * size_of(type));
  view.data = buffer.data();
}

RandomWeights::RandomWeights(const Shape& shape, Device device, int copies, std::uint64_t seed)
    : shape_(shape) {
  const LayerSpec& spec = shape.spec;
  const std::int64_t experts = std::int64_t{copies} * spec->experts;
  const auto matrices = [&](std::int64_t out, std::int64_t in, int stream, double variance) {
    const bool transposed = shape.layout.transposed;
    DeviceTensor tensor = normal_tensor(
        device, storage_type(spec->format), {experts, transposed ? in : out, transposed ? out : in},
        derive_seed(seed, stream), std::sqrt(variance / static_cast<double>(in)));
    if (transposed) tensor.view = tensor.view.transposed(1, 2);
    return tensor;
  };
  first_ = matrices(shape.first_rows(), spec->hidden, 0, 1);
  // The activation about halves the variance, and averaging top_k experts divides it by top_k.
  down_ = matrices(spec->hidden, spec->inter, 1, 2.0 * spec->top_k);
  if (!shape.bias) return;
  first_bias_ =
      normal_tensor(device, spec.io_type(), {experts, shape.first_rows()}, derive_seed(seed, 2), kBiasStddev);
  down_bias_ =
      normal_tensor(device, spec.io_type(), {experts, spec->hidden}, derive_seed(seed, 3), kBiasStddev);
}

ExpertWeights RandomWeights::copy(int index) const {
  const std::int64_t experts = shape_.spec->experts;
  const auto part = [&](const DeviceTensor& tensor) {
    return tensor.view.slice(0, index * experts, experts);
  };
  const Projection first{part(first_), part(first_bias_)};
  const Projection down{part(down_), part(down_bias_)};
  if (!shape_.spec->activation.gated()) return {.up = first, .down = down};
  return ExpertWeights::fused(first, down,
                              shape_.layout.interleaved ? GateUpOrder::interleaved : GateUpOrder::gate_first);
}

RandomBatches::RandomBatches(const LayerSpec& spec, Device device, const Schedule& schedule,
                             std::uint64_t seed)
    : x_(normal_tensor(device, spec.io_type(), {schedule.tokens, spec->hidden}, seed, 1)),
      y_(device, spec.io_type(), {schedule.tokens, spec->hidden}) {
  for (const RandomRouting& routing : schedule.routings) {
    ids_.push_back(uploaded(device, DType::int32, {schedule.tokens, spec->top_k}, routing.ids.data()));
    weights_.push_back(uploaded(device, DType::fp32, {schedule.tokens, spec->top_k}, routing.weights.data()));
  }
}

Batch RandomBatches::batch(int routing) const {
  return {.x = x_.view, .topk_ids = ids_[routing].view, .topk_weights = weights_[routing].view, .y = y_.view};
}

void RandomBatches::poison_output() { y_.buffer.fill(kPoison); }

}  // namespace moekit::bench
