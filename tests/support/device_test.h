#pragma once

#include <gtest/gtest.h>

#include <ostream>

#include "moekit/device.h"

namespace moekit {

inline void PrintTo(Device device, std::ostream* out) { *out << device.name(); }

namespace test {

// A test that runs once for each device, and skips with the reason where that device cannot be used.
class DeviceTest : public testing::TestWithParam<Device> {
 public:
  static std::string device_suffix(const testing::TestParamInfo<Device>& info) {
    return info.param.kind == Device::Kind::cpu ? "cpu" : "cuda";
  }

 protected:
  void SetUp() override {
    if (const auto reason = why_unavailable(device())) GTEST_SKIP() << *reason;
  }
  static Device device() { return GetParam(); }
  static bool on_gpu() { return device().kind == Device::Kind::cuda; }
};

}  // namespace test
}  // namespace moekit

// These name the tests "Suite.Test/cpu" and "Suite.Test/cuda".
#define MOEKIT_TEST_ON(suite, ...) \
  INSTANTIATE_TEST_SUITE_P(, suite, testing::Values(__VA_ARGS__), ::moekit::test::DeviceTest::device_suffix)
#define MOEKIT_TEST_ON_EVERY_DEVICE(suite) MOEKIT_TEST_ON(suite, Device::cpu(), Device::cuda())
