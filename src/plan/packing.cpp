#include "plan/packing.h"

#include "cuda/packing.h"
#include "layer/check.h"
#include "layer/fail.h"
#include "layer/weight_check.h"
#include "moekit/quantize.h"
#include "plan/devices.h"

namespace moekit {
namespace {

constexpr int kPackedAlignment = 16;

void check_packed_bytes(std::string_view name, const TensorView& packed, Device device, Format format,
                        const MatrixShape& shape) {
  check_rows(name, packed, shape.experts, packed_bytes(device, format, shape.outputs, shape.inputs));
  check_type(name, packed, DType::uint8);
  if (reinterpret_cast<std::uintptr_t>(packed.data) % kPackedAlignment != 0 ||
      (shape.experts > 1 && packed.strides[0] % kPackedAlignment != 0)) {
    fail("each expert of {} must start at a multiple of {} bytes", name, kPackedAlignment);
  }
}

}  // namespace

Packing packing_for(Device device, Format format, std::int64_t outputs, std::int64_t inputs) {
  const bool packs = device.kind == Device::Kind::cuda && is_four_bit(format);
  return packs && outputs % 8 == 0 && inputs % 8 == 0 ? Packing::cuda : Packing::plain;
}

std::int64_t packed_bytes(Device device, Format format, std::int64_t outputs, std::int64_t inputs) {
  check_range("outputs", outputs, 1, kMaxWidth);
  check_range("inputs", inputs, 1, kMaxWidth);
  if (packing_for(device, format, outputs, inputs) == Packing::plain) {
    fail("{} reads {} matrices of {}×{} in Packing::plain only", device.name(), name_of(format), outputs,
         inputs);
  }
#if MOEKIT_WITH_CUDA
  return cuda::packed_bytes(format, outputs, inputs);
#else
  fail<Unsupported>("cannot pack for {}: moekit was built without CUDA", device.name());
#endif
}

Projection pack(Device device, Format format, const Projection& plain, std::int64_t inputs,
                const MutableTensorView& packed, [[maybe_unused]] const Execution& execution) {
  require_available(device);
  if (plain.packing != Packing::plain) fail("the weights are packed already");
  if (plain.weight.rank != 3) {
    fail("the weight must be [experts, out, ⌈in/2⌉], got {}", plain.weight.shape_text());
  }
  const MatrixShape shape{plain.weight.shape[0], plain.weight.shape[1], inputs};
  check_packed_bytes("the packed weight", packed, device, format, shape);
  check_matrices(kLoneNames, format, plain, shape);
#if MOEKIT_WITH_CUDA
  if (shape.experts > 0) cuda::pack(device.index, format, plain, inputs, packed, execution.stream);
#endif
  Projection result = plain;
  result.weight = packed;
  result.packing = Packing::cuda;
  if (format != Format::int4) result.scales = {};
  return result;
}

void check_packing(const LayerSpec& spec, Device device, const ExpertWeights& weights) {
  const auto check = [&](std::string_view name, const Projection& projection, int outputs, int inputs) {
    if (projection.packing == Packing::plain) return;
    if (projection.packing != packing_for(device, spec->format, outputs, inputs)) {
      fail("{} is in a packing that {} does not read at {}×{}; pack plain weights for that device", name,
           device.name(), outputs, inputs);
    }
    check_packed_bytes(name, projection.weight, device, spec->format, {spec->experts, outputs, inputs});
  };
  check(kGateNames.weight, weights.gate, spec->inter, spec->hidden);
  check(kUpNames.weight, weights.up, spec->inter, spec->hidden);
  check(kDownNames.weight, weights.down, spec->hidden, spec->inter);
}

}  // namespace moekit
