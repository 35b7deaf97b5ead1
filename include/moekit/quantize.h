#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

#include "moekit/device.h"
#include "moekit/spec.h"
#include "moekit/weights.h"

// Makes quantised weights. QuantizedExperts does it all and owns the result. The functions before it are for
// callers that allocate for themselves: they take any range of experts, need no workspace, and wait for
// their work to end.
namespace moekit {

// For int8 and int4; the other formats take the defaults only.
struct QuantizeOptions {
  // The inputs that share a scale: a multiple of 32, or ScaleGrid::kWhole for a scale for each output.
  // 0 takes 128 for int4 and kWhole for int8.
  int group_size = 0;
  // For int4: fits each group's range with a zero point of its own.
  bool zero_points = false;
};

// The tensors of a Projection, to be written. Those that the format lacks are not given.
struct QuantizedTensors {
  MutableTensorView weight{};
  MutableTensorView scales{};
  MutableTensorView zero_points{};
  MutableTensorView global_scales{};
  ScaleGrid grid{};

  [[nodiscard]] Projection projection(const TensorView& bias = {}) const {
    return {weight, bias, scales, grid, zero_points, global_scales};
  }
};

// The types and shapes of what `quantize` writes for a `weight` of [experts, out, in]. The tensors are
// contiguous and their pointers are null, for the caller to set.
QuantizedTensors quantized_layout(Format format, const TensorLayout& weight,
                                  const QuantizeOptions& options = {});

// Rounds `weight`, which is fp32, fp16 or bf16 with any strides, to nearest. `result` is as
// `quantized_layout` gave it, or a range of its experts. Every device gives the same bits. Throws
// InvalidInput if a weight is not finite.
void quantize(Device device, Format format, const TensorView& weight, const QuantizedTensors& result,
              const Execution& execution = {});

// Writes the values that `quantized`, in Packing::plain, stands for. `weight` is [experts, out, in], of any
// float type and strides.
void dequantize(Device device, Format format, const Projection& quantized, const MutableTensorView& weight,
                const Execution& execution = {});

// The packing that the device's fast kernels read, for matrices of this size. If it is Packing::plain there
// is nothing to pack.
Packing packing_for(Device device, Format format, std::int64_t outputs, std::int64_t inputs);

// The bytes that `pack` writes for one expert's matrix.
std::int64_t packed_bytes(Device device, Format format, std::int64_t outputs, std::int64_t inputs);

// Packs `plain`, whose matrices have `inputs` columns, into `packed`: uint8 [experts, packed_bytes]. Gate and
// up are packed separately. The result views `packed`, and those tensors of `plain` that it still needs.
Projection pack(Device device, Format format, const Projection& plain, std::int64_t inputs,
                const MutableTensorView& packed, const Execution& execution = {});

// A layer's quantised weights, with their biases and input transforms, owned on a device and packed for it.
// They come from host memory one matrix at a time, so no more than one matrix is ever held twice.
class QuantizedExperts {
 public:
  // Gives the weights of one expert, as a layer of one expert in host memory. They need to last only until
  // the next call. All experts have the same types, shapes and grids.
  using Source = std::function<ExpertWeights(int expert)>;

  // From fp32, fp16 or bf16 weights, to the spec's format. Gate and up each get scales of their own.
  static QuantizedExperts quantize(const LayerSpec& spec, Device device, const ExpertWeights& plain,
                                   const QuantizeOptions& options = {});
  static QuantizedExperts quantize(const LayerSpec& spec, Device device, const Source& plain,
                                   const QuantizeOptions& options = {});
  // From weights that have the spec's format already, in Packing::plain with any strides.
  static QuantizedExperts upload(const LayerSpec& spec, Device device, const ExpertWeights& quantized);
  static QuantizedExperts upload(const LayerSpec& spec, Device device, const Source& quantized);

  // For Plan::run. The views stay valid if this object is moved.
  [[nodiscard]] const ExpertWeights& weights() const { return weights_; }
  // The memory that it holds on the device.
  [[nodiscard]] std::size_t bytes() const;

 private:
  QuantizedExperts() = default;

  ExpertWeights weights_;
  std::vector<Buffer> buffers_;
};

}  // namespace moekit
