#include "layer/scalar.h"

#include <bit>
#include <cmath>
#include <cstring>

namespace moekit {
namespace {

// Clang 14 has no _Float16 on x86-64, and takes __fp16 there only as a member.
struct Half {
#if defined(__aarch64__) || defined(__clang__)
  __fp16 value;
#else
  _Float16 value;
#endif
};

// Memory-mapped tensors need not be aligned.
template <typename T>
T load(const void* data, std::int64_t index) {
  T value;
  std::memcpy(&value, static_cast<const std::byte*>(data) + index * std::int64_t{sizeof(T)}, sizeof(T));
  return value;
}

template <typename T>
void store(void* data, std::int64_t index, T value) {
  std::memcpy(static_cast<std::byte*>(data) + index * std::int64_t{sizeof(T)}, &value, sizeof(T));
}

std::uint16_t round_to_bf16(float value) {
  if (std::isnan(value)) return 0x7FC0;
  const auto bits = std::bit_cast<std::uint32_t>(value);
  return static_cast<std::uint16_t>((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16);
}

}  // namespace

float load_float(const void* data, DType type, std::int64_t index) {
  if (type == DType::bf16) return std::bit_cast<float>(std::uint32_t{load<std::uint16_t>(data, index)} << 16);
  if (type == DType::fp16) return static_cast<float>(load<Half>(data, index).value);
  return load<float>(data, index);
}

void store_float(void* data, DType type, std::int64_t index, float value) {
  if (type == DType::bf16) {
    store(data, index, round_to_bf16(value));
  } else if (type == DType::fp16) {
    store(data, index, Half{static_cast<decltype(Half::value)>(value)});
  } else {
    store(data, index, value);
  }
}

std::int64_t load_integer(const void* data, DType type, std::int64_t index) {
  return type == DType::int64 ? load<std::int64_t>(data, index) : load<std::int32_t>(data, index);
}

void store_integer(void* data, DType type, std::int64_t index, std::int64_t value) {
  if (type == DType::int64) {
    store(data, index, value);
  } else {
    store(data, index, static_cast<std::int32_t>(value));
  }
}

}  // namespace moekit
