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

  [[nodiscard]] ExpertWeights copy(int index) const;

 private:
  Shape shape_;
  DeviceTensor first_;
  DeviceTensor first_bias_;
  DeviceTensor down_;
  DeviceTensor down_bias_;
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
