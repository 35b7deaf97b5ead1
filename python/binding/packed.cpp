#include "packed.h"

#include <cmath>
#include <cstring>

#include "cuda/packed_layout.h"
#include "layer/check.h"
#include "layer/codecs.h"
#include "layer/fail.h"

namespace moekit::python {
namespace {

// NVFP4 comes back with the sign of each scale moved into its values, and with zeros under a scale of zero.
std::uint8_t plain_scale(Format format, std::uint8_t packed) {
  if (format == Format::mxfp4) return static_cast<std::uint8_t>(packed - cuda::kMxfp4ExponentOffset);
  if (packed == 0) return 0;
  return E4M3::encode(std::ldexp(static_cast<float>(8 + packed % 8), packed / 8 - cuda::kNvfp4Bias - 3));
}

unsigned code_at(Format format, const std::uint8_t* matrix, const cuda::PackedPlace& place) {
  std::uint32_t word = 0;
  std::memcpy(&word, matrix + place.word_offset, sizeof(word));
  unsigned code = 0;
  for (int bit = 0; bit < 4; ++bit) {
    code |= (word >> cuda::packed_bit(format, place.pair, place.half, bit) & 1U) << bit;
  }
  return code;
}

std::uint8_t& byte_at(const MutableTensorView& tensor, int row, int column) {
  return static_cast<std::uint8_t*>(tensor.data)[row * tensor.strides[1] + column * tensor.strides[2]];
}

}  // namespace

void unpack(Format format, const TensorView& packed, const QuantizedTensors& plain, int threads) {
  const int outputs = static_cast<int>(plain.weight.shape[1]);
  const int inputs = 2 * static_cast<int>(plain.weight.shape[2]);
  const std::int64_t records =
      ceil_div(plain.weight.shape[1], cuda::kRecordRows) * ceil_div(inputs, cuda::kRecordDepth);
  check_rows("the packed weight", packed, 1, records * cuda::record_bytes(format));
  const auto* matrix = static_cast<const std::uint8_t*>(packed.data);
  const int group = plain.grid.columns;
#pragma omp parallel for num_threads(threads)
  for (int row = 0; row < outputs; ++row) {
    const auto place = [&](int input) { return cuda::PackedPlace(format, inputs, row, input); };
    for (int input = 0; input < inputs; input += 2) {
      const unsigned codes = code_at(format, matrix, place(input)) | code_at(format, matrix, place(input + 1))
                                                                         << 4;
      byte_at(plain.weight, row, input / 2) = static_cast<std::uint8_t>(codes);
    }
    for (int input = 0; format != Format::int4 && input < inputs; input += group) {
      byte_at(plain.scales, row, input / group) = plain_scale(format, matrix[place(input).scale_offset]);
    }
  }
}

ExpertWeights split_packed(const Projection& gate_up, const Projection& down, int inter, GateUpOrder order) {
  if (order != GateUpOrder::gate_first || inter % cuda::kRecordRows != 0) {
    fail(
        "w_gate_up was packed for the GPU as one matrix, which needs the gate first and an inter that is a "
        "multiple of {}; pass gate and up as a pair, as quantize((w_gate_up, w_down), format) returns them",
        cuda::kRecordRows);
  }
  if (gate_up.bias.given()) check_shape("b_gate_up", gate_up.bias, {gate_up.weight.shape[0], 2 * inter});
  const auto half = [&](std::int64_t index) {
    Projection part = gate_up;
    const std::int64_t bytes = gate_up.weight.shape[1] / 2;
    part.weight = gate_up.weight.slice(1, index * bytes, bytes);
    for (TensorView* rows : {&part.bias, &part.scales, &part.zero_points})
      *rows = rows->slice(1, index * inter, inter);
    return part;
  };
  return {.gate = half(0), .up = half(1), .down = down};
}

}  // namespace moekit::python
