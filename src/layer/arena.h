#pragma once

#include <cstddef>
#include <cstdint>

#include "layer/integer.h"

namespace moekit {

// Cuts a workspace into aligned pieces. Over a null base it only measures, so that one function gives both
// a layout and its size.
class Arena {
 public:
  static constexpr std::size_t kAlignment = 256;

  explicit Arena(void* base = nullptr) : base_(static_cast<std::byte*>(base)) {
    const auto address = reinterpret_cast<std::uintptr_t>(base);
    used_ = round_up(address, kAlignment) - address;
  }

  template <typename T = std::byte>
  T* take(std::size_t count) {
    T* piece = base_ == nullptr ? nullptr : reinterpret_cast<T*>(base_ + used_);
    used_ += round_up(count * sizeof(T), kAlignment);
    return piece;
  }

  // Bytes that hold the pieces taken so far, at any alignment of the base.
  [[nodiscard]] std::size_t bytes() const { return used_ + kAlignment; }

 private:
  std::byte* base_;
  std::size_t used_ = 0;
};

}  // namespace moekit
