#pragma once

#include <cstdint>
#include <vector>

#include "bench/schedule.h"
#include "bench/shape.h"
#include "moekit/batch.h"
#include "moekit/device.h"
#include "moekit/weights.h"

namespace moekit::bench {

// A row-major tensor that owns its memory.
struct DeviceTensor {
  DeviceTensor() = default;
  DeviceTensor(Device device, DType type, std::initializer_list<std::int64_t> shape);

  Buffer buffer;
  MutableTensorView view;
};

// Copies of a shape's weights, scaled so that inputs near 1 give outputs near 1.
class RandomWeights {
 public:
  RandomWeights(const Shape& shape, Device device, int copies, std::uint64_t seed);

  // The memory that the constructor takes, at its peak.
  static double bytes_needed(const Shape& shape, Device device, int copies);

  // As the device's kernels read them.
  [[nodiscard]] ExpertWeights copy(int index) const;
  // The same values in Packing::plain, for the reference.
  [[nodiscard]] ExpertWeights plain_copy(int index) const;

 private:
  MutableTensorView allocate(const TensorLayout& layout);
  TensorView normal(const TensorLayout& layout, std::uint64_t seed, double stddev);
  void draw_plain(const Shape& shape, std::int64_t experts, std::uint64_t seed);
  void draw_quantized(const Shape& shape, std::int64_t experts, std::uint64_t seed);
  TensorView bias(const Shape& shape, std::int64_t experts, std::int64_t outputs, std::uint64_t seed);

  Device device_;
  int experts_per_copy_;
  std::vector<Buffer> buffers_;
  // All the copies, one after the other.
  ExpertWeights plain_;
  ExpertWeights packed_;
};

// One x and one y, and a schedule's routings, on a device.
class RandomBatches {
 public:
  RandomBatches(const LayerSpec& spec, Device device, const Schedule& schedule, std::uint64_t seed);

  [[nodiscard]] Batch batch(int routing) const;
  // Fills y with NaN.
  void poison_output();

 private:
  DeviceTensor x_;
  DeviceTensor y_;
  std::vector<DeviceTensor> ids_;
  std::vector<DeviceTensor> weights_;
};

// Bytes of this value make a NaN in every float type.
inline constexpr std::uint8_t kPoison = 0xFF;

}  // namespace moekit::bench
