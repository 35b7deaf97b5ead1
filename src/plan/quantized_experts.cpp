#include <cstring>

#include "layer/check.h"
#include "layer/fail.h"
#include "layer/projection.h"
#include "layer/scalar.h"
#include "moekit/quantize.h"
#include "plan/devices.h"

namespace moekit {
namespace {

constexpr std::array kProjections = {&ExpertWeights::gate, &ExpertWeights::up, &ExpertWeights::down};
constexpr std::array kTransforms = {&ExpertWeights::gate_up_input, &ExpertWeights::down_input};

TensorLayout row_major(const TensorLayout& layout, std::int64_t experts) {
  auto shape = layout.shape;
  shape[0] = experts;
  return {layout.dtype, std::span(shape).first(layout.rank)};
}

std::size_t bytes_of(const TensorLayout& layout) { return layout.elements() * size_of(layout.dtype); }

// Memory for one tensor at a time, kept from one use to the next.
class Scratch {
 public:
  explicit Scratch(Device device = Device::cpu()) : device_(device) {}

  MutableTensorView take(const TensorLayout& layout) {
    if (bytes_of(layout) > buffer_.size()) {
      buffer_ = {};
      buffer_ = Buffer(device_, bytes_of(layout));
    }
    return {buffer_.data(), layout};
  }

 private:
  Device device_;
  Buffer buffer_;
};

// One expert's tensor as contiguous host memory.
TensorView gathered(const TensorView& tensor, Scratch& scratch) {
  if (tensor.is_contiguous()) return tensor;
  const MutableTensorView result = scratch.take(row_major(tensor, 1));
  const std::int64_t size = size_of(tensor.dtype);
  const std::int64_t columns = tensor.rank == 3 ? tensor.shape[2] : 1;
  const std::int64_t run = tensor.strides[2] == 1 ? columns : 1;
  const auto* source = static_cast<const std::byte*>(tensor.data);
#pragma omp parallel for if (tensor.elements() >= 1 << 20)
  for (std::int64_t row = 0; row < tensor.shape[1]; ++row) {
    for (std::int64_t column = 0; column < columns; column += run) {
      std::memcpy(static_cast<std::byte*>(result.data) + (row * columns + column) * size,
                  source + (row * tensor.strides[1] + column * tensor.strides[2]) * size, run * size);
    }
  }
  return result;
}

LayerSpec one_expert_of(const LayerSpec& spec) {
  LayerFields fields = *spec;
  fields.experts = 1;
  return LayerSpec(fields);
}

void check_order(std::string_view name, const TensorView& order) {
  for (std::int64_t column = 0; column < order.elements(); ++column) {
    check_range(name, load_integer(order.data, order.dtype, column * order.strides[1]), 0,
                order.shape[1] - 1);
  }
}

// Stacks experts on a device, in rising order. The first one sets the types and shapes.
class Stacker {
 public:
  Stacker(const LayerSpec& spec, Device device, ExpertWeights& stacked, std::vector<Buffer>& buffers)
      : spec_(spec), device_(device), stacked_(stacked), buffers_(buffers), codes_(device), scales_(device) {}

  void add(int expert, const ExpertWeights& weights) {
    expert_ = expert;
    check_weights(one_expert_of(spec_), weights);
    check_order("each entry of gate_up_input.order", weights.gate_up_input.order);
    check_order("each entry of down_input.order", weights.down_input.order);
    const bool packs = packing_for(device_, spec_->format, spec_->inter, spec_->hidden) != Packing::plain;
    for (const auto member : kProjections) {
      const int inputs = member == &ExpertWeights::down ? spec_->inter : spec_->hidden;
      add(weights.*member, inputs, packs && (weights.*member).weight.given(), stacked_.*member);
    }
    for (const auto member : kTransforms) {
      add("an input order", (weights.*member).order, (stacked_.*member).order);
      add("a pre_scale", (weights.*member).pre_scale, (stacked_.*member).pre_scale);
      add("an input scale", (weights.*member).scale, (stacked_.*member).scale);
    }
  }

  // The kernels quantise a token once, not once for each expert, if a stride of 0 shows that they can.
  void share_what_is_equal() {
    for (const auto member : kTransforms) {
      InputTransform& transform = stacked_.*member;
      for (TensorView* tensor : {&transform.order, &transform.pre_scale, &transform.scale}) {
        if (tensor->given() && experts_are_equal(*tensor)) tensor->strides[0] = 0;
      }
    }
  }

 private:
  [[nodiscard]] bool experts_are_equal(const TensorView& tensor) const {
    std::vector<std::byte> bytes(bytes_of(tensor));
    memory_of(device_).copy(device_.index, bytes.data(), tensor.data, bytes.size());
    const std::size_t each = bytes.size() / spec_->experts;
    return std::memcmp(bytes.data(), bytes.data() + each, bytes.size() - each) == 0;
  }

  // This expert's part of `stacked`.
  MutableTensorView part_of(std::string_view name, const TensorLayout& layout, TensorView& stacked) {
    const TensorLayout whole = layout.given() ? row_major(layout, spec_->experts) : TensorLayout();
    if (expert_ == 0 && layout.given())
      stacked = {buffers_.emplace_back(device_, bytes_of(whole)).data(), whole};
    if (whole.shape != stacked.shape || whole.dtype != stacked.dtype) {
      const auto text = [](const TensorLayout& tensor) {
        return tensor.given() ? fmt::format("{} {}", name_of(tensor.dtype), row_major(tensor, 1).shape_text())
                              : "nothing";
      };
      fail("{} must be as in expert 0, {}, got {}", name, text(stacked), text(whole));
    }
    // The memory is that of `buffers_`, which is ours to write.
    return MutableTensorView(const_cast<void*>(stacked.data), stacked).slice(0, expert_, 1);
  }

  TensorView copy(const TensorView& source, const MutableTensorView& destination) {
    memory_of(device_).copy(device_.index, destination.data, gathered(source, host_).data, bytes_of(source));
    return destination;
  }

  TensorView add(std::string_view name, const TensorView& tensor, TensorView& stacked) {
    const MutableTensorView part = part_of(name, tensor, stacked);
    return tensor.given() ? copy(tensor, part) : tensor;
  }

  void add(const Projection& source, int inputs, bool packs, Projection& stacked) {
    if (source.packing != Packing::plain) fail("the weights must be in Packing::plain, got packed ones");
    if (expert_ == 0) stacked.grid = source.grid;
    if (source.grid != stacked.grid) fail("the grid of the scales must be as in expert 0");
    const Format format = spec_->format;
    Projection plain{.grid = source.grid};
    plain.bias = add("a bias", source.bias, stacked.bias);
    plain.zero_points = add("a tensor of zero points", source.zero_points, stacked.zero_points);
    plain.global_scales = add("a global scale", source.global_scales, stacked.global_scales);
    plain.scales = packs && format != Format::int4
                       ? copy(source.scales, scales_.take(row_major(source.scales, 1)))
                       : add("a tensor of scales", source.scales, stacked.scales);
    if (!packs) {
      add("a weight", source.weight, stacked.weight);
      return;
    }
    plain.weight = copy(source.weight, codes_.take(row_major(source.weight, 1)));
    const TensorView packed(nullptr, DType::uint8,
                            {1, packed_bytes(device_, format, source.weight.shape[1], inputs)});
    stacked.packing =
        pack(device_, format, plain, inputs, part_of("a weight", packed, stacked.weight)).packing;
  }

  const LayerSpec& spec_;
  Device device_;
  ExpertWeights& stacked_;
  std::vector<Buffer>& buffers_;
  int expert_ = 0;
  Scratch host_;
  Scratch codes_;
  Scratch scales_;
};

// Quantises one matrix at a time on the host, where the wider weights already are.
class HostQuantizer {
 public:
  Projection quantized(Format format, const Projection& plain, const QuantizeOptions& options) {
    if (!plain.weight.given()) return plain;
    QuantizedTensors tensors = quantized_layout(format, plain.weight, options);
    auto scratch = scratch_.begin();
    for (MutableTensorView* tensor :
         {&tensors.weight, &tensors.scales, &tensors.zero_points, &tensors.global_scales}) {
      *tensor = scratch++->take(*tensor);
    }
    quantize(Device::cpu(), format, plain.weight, tensors);
    return tensors.projection(plain.bias);
  }

 private:
  std::array<Scratch, 4> scratch_{Scratch(), Scratch(), Scratch(), Scratch()};
};

QuantizedExperts::Source experts_of(const ExpertWeights& weights) {
  return [&weights](int expert) { return slice_experts(weights, expert, 1); };
}

}  // namespace

QuantizedExperts QuantizedExperts::quantize(const LayerSpec& spec, Device device, const ExpertWeights& plain,
                                            const QuantizeOptions& options) {
  // The rest is checked expert by expert.
  for_each_tensor(plain, [&](const TensorView& tensor) {
    if (tensor.given() && tensor.shape[0] != spec->experts) {
      fail("each tensor must hold {} experts, got {}", spec->experts, tensor.shape_text());
    }
  });
  return quantize(spec, device, experts_of(plain), options);
}

QuantizedExperts QuantizedExperts::quantize(const LayerSpec& spec, Device device, const Source& plain,
                                            const QuantizeOptions& options) {
  std::array<HostQuantizer, kProjections.size()> quantizers;
  return upload(spec, device, [&](int expert) {
    ExpertWeights weights = plain(expert);
    auto* quantizer = quantizers.begin();
    for (const auto member : kProjections) {
      // The spec's sizes are checked here, since two widths may take the same bytes at 4 bits.
      const bool down = member == &ExpertWeights::down;
      if ((weights.*member).weight.given()) {
        check_shape(down ? "the down weight" : "a gate or up weight", (weights.*member).weight,
                    {1, down ? spec->hidden : spec->inter, down ? spec->inter : spec->hidden});
      }
      weights.*member = quantizer++->quantized(spec->format, weights.*member, options);
    }
    return weights;
  });
}

QuantizedExperts QuantizedExperts::upload(const LayerSpec& spec, Device device,
                                          const ExpertWeights& quantized) {
  check_weights(spec, quantized);
  return upload(spec, device, experts_of(quantized));
}

QuantizedExperts QuantizedExperts::upload(const LayerSpec& spec, Device device, const Source& quantized) {
  require_available(device);
  QuantizedExperts result;
  Stacker stacker(spec, device, result.weights_, result.buffers_);
  for (int expert = 0; expert < spec->experts; ++expert) {
    try {
      stacker.add(expert, quantized(expert));
    } catch (const InvalidInput& error) {
      fail("expert {}: {}", expert, error.what());
    }
  }
  stacker.share_what_is_equal();
  return result;
}

std::size_t QuantizedExperts::bytes() const {
  std::size_t total = 0;
  for (const Buffer& buffer : buffers_) total += buffer.size();
  return total;
}

}  // namespace moekit
