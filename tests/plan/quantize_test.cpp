#include "moekit/quantize.h"

#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <cmath>

#include "bench/random.h"
#include "layer/reference_codes.h"
#include "support/device_test.h"
#include "support/faults.h"
#include "support/gpu.h"
#include "support/refusal.h"

namespace moekit::test {
namespace {

struct Recipe {
  Format format;
  QuantizeOptions options{};
  // The worst error of a weight, over the largest magnitude of its block: half of the widest step.
  double worst_error;
};

// A scale that is rounded up to a power of two can leave half of a format's range unused, one in bf16 can be
// 2^−7 too large, and one in E4M3 2^−4.
const Recipe kRecipes[] = {
    {Format::fp8, {}, 16.0 / 448},
    {Format::fp8_tensor, {}, 16.0 / 448},
    {Format::fp8_channel, {}, 16.0 / 448},
    {Format::mxfp8, {}, 16.0 / 256},
    {Format::mxfp4, {}, 1.0 / 4},
    {Format::nvfp4, {}, 1.0625 / 6},
    {Format::int8, {}, 0.5 / 127},
    {Format::int8, {.group_size = 64}, 0.5 / 127},
    {Format::int4, {}, 1.008 / 15},
    {Format::int4, {.group_size = 96, .zero_points = true}, 1.008 / 15},
    {Format::int4, {.group_size = ScaleGrid::kWhole, .zero_points = true}, 1.008 / 15},
};

// What `quantize` makes, in memory of its own.
struct Quantized {
  QuantizedTensors views;
  std::vector<Tensor> tensors;

  Quantized(Device device, const Recipe& recipe, const TensorLayout& weight, Fence fence = Fence::guard_bytes)
      : views(quantized_layout(recipe.format, weight, recipe.options)) {
    for (MutableTensorView* view : {&views.weight, &views.scales, &views.zero_points, &views.global_scales}) {
      if (!view->given()) continue;
      const std::vector shape(view->shape.begin(), view->shape.begin() + view->rank);
      view->data = tensors.emplace_back(device, view->dtype, shape, Spacing::packed, fence).view.data;
    }
  }

  static Quantized of(Device device, const Recipe& recipe, const TensorView& weight) {
    Quantized result(device, recipe, weight);
    quantize(device, recipe.format, weight, result.views);
    return result;
  }

  [[nodiscard]] std::vector<std::vector<std::uint8_t>> bytes(std::int64_t first_expert = 0) const {
    std::vector<std::vector<std::uint8_t>> all;
    for (const Tensor& tensor : tensors) {
      EXPECT_TRUE(tensor.memory.guards_intact());
      const std::size_t skipped = tensor.memory.size() / tensor.view.shape[0] * first_expert;
      all.push_back(tensor.memory.read(skipped, tensor.memory.size() - skipped));
    }
    return all;
  }
};

// Sizes vary by 2^6 along rows, columns and experts, so that blocks differ.
Tensor uneven_weights(DType type, int outputs, int inputs, Spacing spacing = Spacing::packed) {
  std::vector<double> values = Tensor::normal(Device::cpu(), DType::fp32, {2, outputs, inputs}, 5).values();
  for (int index = 0; index < std::ssize(values); ++index) {
    values[index] = std::ldexp(values[index], -((index / inputs / 50 + index % inputs / 40) % 7));
  }
  Tensor tensor(Device::cpu(), type, {2, outputs, inputs}, spacing);
  tensor.assign(values);
  return tensor;
}

std::vector<double> dequantized(Device device, Format format, const Quantized& quantized,
                                const TensorLayout& like) {
  const Tensor result(device, DType::fp32, {like.shape[0], like.shape[1], like.shape[2]}, Spacing::padded);
  dequantize(device, format, quantized.views.projection(), result.view);
  EXPECT_TRUE(result.memory.guards_intact());
  return result.values();
}

class Quantize : public DeviceTest {};

TEST_P(Quantize, EachWeightIsWithinHalfAStep) {
  for (const Recipe& recipe : kRecipes) {
    for (const auto& [outputs, inputs] : {std::pair{1, 1}, {130, 333}, {3, 4112}}) {
      SCOPED_TRACE(fmt::format("{}, {}×{}", name_of(recipe.format), outputs, inputs));
      const Tensor weight = uneven_weights(DType::bf16, outputs, inputs).copy_on(device());
      const Quantized quantized = Quantized::of(device(), recipe, weight.view);
      const std::vector<double> before = weight.values();
      const std::vector<double> after = dequantized(device(), recipe.format, quantized, weight.view);
      const auto block_of = [&, rows = outputs, columns = inputs](int index) {
        const MutableTensorView& scales = quantized.views.scales;
        const ScaleGrid& grid = quantized.views.grid;
        return index / columns / rows * scales.strides[0] +
               index / columns % rows / grid.rows * scales.strides[1] + index % columns / grid.columns;
      };
      std::vector<double> largest(quantized.views.scales.elements());
      for (int index = 0; index < std::ssize(before); ++index) {
        largest[block_of(index)] = std::max(largest[block_of(index)], std::abs(before[index]));
      }
      for (int index = 0; index < std::ssize(before); ++index) {
        ASSERT_LE(std::abs(after[index] - before[index]),
                  1.00001 * recipe.worst_error * largest[block_of(index)])
            << index;
      }
    }
  }
}

TEST_P(Quantize, DequantizeAgreesWithTheReference) {
  for (const Format format : all_formats()) {
    if (!is_quantized(format)) continue;
    LayerCase setup{.layer = {.experts = 1, .top_k = 1, .hidden = 70, .inter = 141, .format = format},
                    .layout = kStoredLayouts[1]};
    if (format == Format::fp8) setup.quantized.grid = {16, 32, 5, 9};
    if (format == Format::int4)
      setup.quantized = {.grid = ScaleGrid{1, 32, 0, 3}, .scale_type = DType::fp16, .zero_points = true};
    const LayerData host = LayerData::drawn(setup);
    const Tensor result(device(), DType::fp32, {1, 70, 141});
    dequantize(device(), format, host.copy_on(device()).unpacked_weights().down, result.view);
    std::vector<double> right(result.view.elements());
    for (std::size_t row = 0; row < 70; ++row) {
      reference::decode_row(format, host.weights().down, static_cast<int>(row),
                            std::span(right).subspan(row * 141, 141));
    }
    for (double& value : right) value = static_cast<float>(value);
    EXPECT_TRUE(result.values() == right) << name_of(format);
  }
}

// The CPU's bits for contiguous fp32 are the standard. These values are exact in every type.
TEST_P(Quantize, TypesStridesAndDevicesChangeNoBit) {
  for (const auto& [outputs, inputs] : {std::pair{136, 288}, {35, 77}, {2, 4130}}) {
    std::vector<double> values = uneven_weights(DType::bf16, outputs, inputs).values();
    for (double& value : values) value = std::abs(value) < 0x1p-14 ? -0.0 : value;
    const Tensor standard = Tensor::of(Device::cpu(), DType::fp32, {2, outputs, inputs}, values);
    std::vector<double> turned(values.size());
    for (int index = 0; index < std::ssize(values); ++index) {
      turned[(index / inputs / outputs * inputs + index % inputs) * outputs + index / inputs % outputs] =
          values[index];
    }
    for (const Recipe& recipe : kRecipes) {
      const auto right = Quantized::of(Device::cpu(), recipe, standard.view).bytes();
      for (const DType type : {DType::fp32, DType::fp16, DType::bf16}) {
        SCOPED_TRACE(
            fmt::format("{} from {}, {}×{}", name_of(recipe.format), name_of(type), outputs, inputs));
        for (const Spacing spacing : {Spacing::packed, Spacing::misaligned}) {
          Tensor weight(device(), type, {2, outputs, inputs}, spacing);
          weight.assign(values);
          EXPECT_TRUE(Quantized::of(device(), recipe, weight.view).bytes() == right);
        }
        const Tensor weight = Tensor::of(device(), type, {2, inputs, outputs}, turned);
        EXPECT_TRUE(Quantized::of(device(), recipe, weight.view.transposed(1, 2)).bytes() == right);
      }
    }
  }
}

TEST_P(Quantize, ZerosAndExtremesGetUsableScales) {
  for (const Recipe& recipe : kRecipes) {
    for (const double size : {0.0, 0x1p-140, 0x1p-126, 0x1p126}) {
      SCOPED_TRACE(fmt::format("{} of size {}", name_of(recipe.format), size));
      std::vector<double> values(std::size_t{2} * 256);
      values[0] = size;
      values[1] = -size;
      const Tensor host = Tensor::of(Device::cpu(), DType::fp32, {1, 2, 256}, values);
      const Quantized quantized = Quantized::of(device(), recipe, host.copy_on(device()).view);
      EXPECT_TRUE(quantized.bytes() == Quantized::of(Device::cpu(), recipe, host.view).bytes());
      for (const double scale : quantized.tensors[1].values()) ASSERT_TRUE(scale > 0 && std::isfinite(scale));
      const std::vector<double> after = dequantized(device(), recipe.format, quantized, host.view);
      EXPECT_LE(std::abs(after[0] - size), size < 1 ? size : size * recipe.worst_error);
      EXPECT_EQ(std::count(after.begin() + 2, after.end(), 0.0), 510);
    }
  }
}

TEST_P(Quantize, RefusesWeightsThatAreNotFinite) {
  for (const Recipe& recipe : kRecipes) {
    for (const auto& [type, bad] : {std::pair{DType::fp32, NAN},
                                    {DType::fp16, -INFINITY},
                                    {DType::bf16, INFINITY},
                                    {DType::fp16, -NAN}}) {
      std::vector<double> values(std::size_t{3} * 2 * 40, 1);
      values[2 * 2 * 40 - 1] = bad;
      const Tensor weight = Tensor::of(device(), type, {3, 2, 40}, values);
      EXPECT_TRUE(
          refuses([&] { Quantized::of(device(), recipe, weight.view); }, "a NaN or an infinity in expert 1"));
    }
  }
}

TEST_P(Quantize, RefusesBadArguments) {
  const Tensor weight = Tensor::normal(device(), DType::bf16, {2, 8, 64}, 1);
  const auto layout = [&](Format format, QuantizeOptions options) {
    return [&, format, options] { quantized_layout(format, weight.view, options); };
  };
  EXPECT_TRUE(refuses(layout(Format::bf16, {}), "must be a quantised one, got bf16"));
  EXPECT_TRUE(refuses(layout(Format::int4, {.group_size = 48}), "a multiple of 32"));
  EXPECT_TRUE(refuses(layout(Format::mxfp4, {.group_size = 64}), "group_size is for int8 and int4 only"));
  EXPECT_TRUE(refuses(layout(Format::int8, {.zero_points = true}), "zero_points is for int4 only"));
  EXPECT_TRUE(refuses(
      [&] { quantize(device(), Format::fp8, weight.view, quantized_layout(Format::fp8, weight.view)); },
      "has a null pointer"));
  Quantized other(device(), kRecipes[0], weight.view);
  other.views.grid.rows = 64;
  EXPECT_TRUE(
      refuses([&] { quantize(device(), Format::fp8, weight.view, other.views); }, "blocks of 128×128"));
  EXPECT_TRUE(refuses([&] { packed_bytes(device(), Format::fp8, 8, 64); }, "in Packing::plain only"));
}

MOEKIT_TEST_ON_EVERY_DEVICE(Quantize);

class SmallQuantize : public DeviceTest {};

TEST_P(SmallQuantize, StaysWithinItsTensors) {
  Tensor weight(device(), DType::bf16, {2, 5, 77}, Spacing::packed, Fence::allocation);
  const Tensor host = uneven_weights(DType::bf16, 5, 77);
  weight.memory.copy_from(host.memory);
  for (const Recipe& recipe : kRecipes) {
    const Quantized quantized(device(), recipe, weight.view, Fence::allocation);
    quantize(device(), recipe.format, weight.view, quantized.views);
    EXPECT_TRUE(dequantized(device(), recipe.format, quantized, weight.view) ==
                dequantized(Device::cpu(), recipe.format, Quantized::of(Device::cpu(), recipe, host.view),
                            host.view));
  }
}

MOEKIT_TEST_ON_EVERY_DEVICE(SmallQuantize);

class LargeQuantize : public DeviceTest {};

// The last expert starts past 2^32 elements. This also prints the speed.
TEST_P(LargeQuantize, Past2To32Elements) {
  if (gpu_info().memory_bytes < std::size_t{32} << 30) GTEST_SKIP() << "it needs 32 GiB of GPU memory";
  constexpr int kExperts = 300;
  const Tensor weight(device(), DType::bf16, {kExperts, 2048, 7168});
  bench::fill_normal(device(), weight.view, 1, 0.02F);
  const std::size_t each = weight.memory.size() / kExperts;
  const std::vector<std::uint8_t> last = weight.memory.read((kExperts - 1) * each, each);
  for (const Recipe& recipe : kRecipes) {
    const Quantized quantized(device(), recipe, weight.view);
    const auto start = std::chrono::steady_clock::now();
    quantize(device(), recipe.format, weight.view, quantized.views);
    const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
    std::size_t moved = weight.memory.size();
    for (const Tensor& tensor : quantized.tensors) moved += tensor.memory.size();
    fmt::print("  {}: {:.0f} GB/s\n", name_of(recipe.format),
               static_cast<double>(moved) / time.count() / 1e9);
    const TensorView on_host(last.data(), DType::bf16, {1, 2048, 7168});
    EXPECT_TRUE(quantized.bytes(kExperts - 1) == Quantized::of(Device::cpu(), recipe, on_host).bytes())
        << name_of(recipe.format);
  }
}

MOEKIT_TEST_ON(LargeQuantize, Device::cuda());

}  // namespace
}  // namespace moekit::test
