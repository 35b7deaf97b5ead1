#include "bench/workload.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "bench/random.h"
#include "layer/input_scale.h"
#include "layer/projection.h"
#include "plan/devices.h"

namespace moekit::bench {
namespace {

constexpr double kBiasStddev = 0.25;
// What a static input scale is calibrated to. Few products of two normal values are larger.
constexpr float kLargestInput = 16;
// Quantised weights are first drawn in this type, about this many bytes at a time.
constexpr DType kDrawnType = DType::bf16;
constexpr std::int64_t kDrawnBytes = 256 << 20;

constexpr std::array kQuantizedTensors = {&QuantizedTensors::weight, &QuantizedTensors::scales,
                                          &QuantizedTensors::zero_points, &QuantizedTensors::global_scales};

double first_stddev(const LayerSpec& spec) { return std::sqrt(1.0 / spec->hidden); }

// The activation about halves the variance, and averaging top_k experts divides it by top_k.
double down_stddev(const LayerSpec& spec) { return std::sqrt(2.0 * spec->top_k / spec->inter); }

std::int64_t drawn_matrix_bytes(const LayerSpec& spec) {
  return std::int64_t{spec->hidden} * spec->inter * size_of(kDrawnType);
}

std::int64_t experts_drawn_at_once(const LayerSpec& spec) {
  return std::clamp<std::int64_t>(kDrawnBytes / drawn_matrix_bytes(spec), 1, spec->experts);
}

// Fills a contiguous tensor with its first `experts`. Copying is many times quicker than quantising.
void repeat_first(Device device, const MutableTensorView& tensor, std::int64_t experts) {
  if (!tensor.given()) return;
  for (std::int64_t done = experts; done < tensor.shape[0]; done *= 2) {
    const MutableTensorView next = tensor.slice(0, done, std::min(done, tensor.shape[0] - done));
    memory_of(device).copy(device.index, next.data, tensor.data, next.elements() * size_of(next.dtype));
  }
}

bool packs(const LayerSpec& spec, Device device) {
  return packing_for(device, spec->format, spec->inter, spec->hidden) != Packing::plain;
}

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
    : device_(device), experts_per_copy_(shape.spec->experts) {
  const std::int64_t experts = std::int64_t{copies} * experts_per_copy_;
  if (is_quantized(shape.spec->format)) {
    draw_quantized(shape, experts, seed);
  } else {
    draw_plain(shape, experts, seed);
  }
}

double RandomWeights::bytes_needed(const Shape& shape, Device device, int copies) {
  const LayerSpec& spec = shape.spec;
  const std::int64_t experts = std::int64_t{copies} * spec->experts;
  const double stored = static_cast<double>(shape.expert_bytes()) * static_cast<double>(experts);
  if (!is_quantized(spec->format)) return stored;
  return stored * (packs(spec, device) ? 2 : 1) +
         static_cast<double>(experts_drawn_at_once(spec) * drawn_matrix_bytes(spec));
}

MutableTensorView RandomWeights::allocate(const TensorLayout& layout) {
  if (!layout.given()) return {};
  return {buffers_.emplace_back(device_, layout.elements() * size_of(layout.dtype)).data(), layout};
}

TensorView RandomWeights::normal(const TensorLayout& layout, std::uint64_t seed, double stddev) {
  const MutableTensorView tensor = allocate(layout);
  fill_normal(device_, tensor, seed, static_cast<float>(stddev));
  return tensor;
}

TensorView RandomWeights::bias(const Shape& shape, std::int64_t experts, std::int64_t outputs,
                               std::uint64_t seed) {
  if (!shape.bias) return {};
  return normal(TensorView(nullptr, shape.spec.io_type(), {experts, outputs}), seed, kBiasStddev);
}

void RandomWeights::draw_plain(const Shape& shape, std::int64_t experts, std::uint64_t seed) {
  const LayerSpec& spec = shape.spec;
  const auto matrices = [&](std::int64_t out, std::int64_t in, int stream, double stddev) {
    const bool transposed = shape.layout.transposed;
    const TensorView weight = normal(TensorView(nullptr, storage_type(spec->format),
                                                {experts, transposed ? in : out, transposed ? out : in}),
                                     derive_seed(seed, stream), stddev);
    return Projection{transposed ? weight.transposed(1, 2) : weight,
                      bias(shape, experts, out, derive_seed(seed, stream + 2))};
  };
  const Projection first = matrices(shape.first_rows(), spec->hidden, 0, first_stddev(spec));
  const Projection down = matrices(spec->hidden, spec->inter, 1, down_stddev(spec));
  const GateUpOrder order = shape.layout.interleaved ? GateUpOrder::interleaved : GateUpOrder::gate_first;
  plain_ = spec->activation.gated() ? ExpertWeights::fused(first, down, order)
                                    : ExpertWeights{.up = first, .down = down};
  packed_ = plain_;
}

void RandomWeights::draw_quantized(const Shape& shape, std::int64_t experts, std::uint64_t seed) {
  const LayerSpec& spec = shape.spec;
  const Format format = spec->format;
  const std::int64_t at_once = experts_drawn_at_once(spec);
  const Buffer scratch(device_, at_once * drawn_matrix_bytes(spec));
  const auto draw = [&](Projection ExpertWeights::*member, std::int64_t out, std::int64_t in, double stddev) {
    QuantizedTensors all =
        quantized_layout(format, TensorView(nullptr, kDrawnType, {1, out, in}), shape.groups);
    for (const auto tensor : kQuantizedTensors) {
      (all.*tensor).shape[0] = experts;
      all.*tensor = allocate(all.*tensor);
    }
    seed = derive_seed(seed, 0);
    plain_.*member = packed_.*member = all.projection(bias(shape, experts, out, derive_seed(seed, 1)));
    MutableTensorView packed;
    if (packs(spec, device_)) {
      packed = allocate(TensorView(nullptr, DType::uint8, {experts, packed_bytes(device_, format, out, in)}));
      (packed_.*member).weight = packed;
    }
    for (std::int64_t first = 0; first < spec->experts; first += at_once) {
      const std::int64_t count = std::min(at_once, spec->experts - first);
      const MutableTensorView drawn(scratch.data(), kDrawnType, {count, out, in});
      fill_normal(device_, drawn, derive_seed(seed, 2 + first), static_cast<float>(stddev));
      QuantizedTensors part = all;
      for (const auto tensor : kQuantizedTensors) part.*tensor = (all.*tensor).slice(0, first, count);
      quantize(device_, format, drawn, part);
      if (!packed.given()) continue;
      const Projection done = pack(device_, format, part.projection(), in, packed.slice(0, first, count));
      (packed_.*member).packing = done.packing;
      if (!done.scales.given()) (packed_.*member).scales = {};
    }
    for (const auto tensor : kQuantizedTensors) repeat_first(device_, all.*tensor, spec->experts);
    repeat_first(device_, packed, spec->experts);
  };
  if (spec->activation.gated()) draw(&ExpertWeights::gate, spec->inter, spec->hidden, first_stddev(spec));
  draw(&ExpertWeights::up, spec->inter, spec->hidden, first_stddev(spec));
  draw(&ExpertWeights::down, spec->hidden, spec->inter, down_stddev(spec));

  if (!has_static_scale(spec->input_format)) return;
  const float scale = kLargestInput / E4M3::kLargest / (is_four_bit(spec->input_format) ? E2M1::kLargest : 1);
  Buffer& shared = buffers_.emplace_back(device_, sizeof scale);
  shared.upload(&scale, sizeof scale);
  for (ExpertWeights* weights : {&plain_, &packed_}) {
    weights->gate_up_input.scale = weights->down_input.scale = {shared.data(), DType::fp32, {experts}, {0}};
  }
}

ExpertWeights RandomWeights::copy(int index) const {
  return slice_experts(packed_, std::int64_t{index} * experts_per_copy_, experts_per_copy_);
}

ExpertWeights RandomWeights::plain_copy(int index) const {
  return slice_experts(plain_, std::int64_t{index} * experts_per_copy_, experts_per_copy_);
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
