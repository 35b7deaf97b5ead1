#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "moekit/device.h"

namespace moekit::test {

// Bytes that read as a NaN in every float type, and bytes that read as large numbers.
inline constexpr std::uint8_t kNanPoison = 0xFF;
inline constexpr std::uint8_t kNumberPoison = 0x5A;

// How an access past a region's ends is caught.
enum class Fence : std::uint8_t {
  guard_bytes,
  // The region is a whole allocation, so that a sanitizer sees stray reads too.
  allocation,
};

// Memory on a device, filled with kNanPoison. With guard bytes it is aligned to 16 bytes and no more, and
// comes from a pool.
class Region {
 public:
  Region() = default;
  Region(Device device, std::size_t bytes, Fence fence = Fence::guard_bytes);
  Region(Region&&) noexcept = default;
  Region& operator=(Region&&) noexcept = default;
  ~Region();

  // Null if the region is empty.
  [[nodiscard]] std::byte* data() const;
  [[nodiscard]] std::size_t size() const { return size_; }
  [[nodiscard]] Device device() const { return buffer_.device(); }

  // Fills the region and its guards.
  void poison(std::uint8_t byte);
  // From a region of the same size on any device.
  void copy_from(const Region& source);
  [[nodiscard]] std::vector<std::uint8_t> read(std::size_t offset, std::size_t bytes) const;
  [[nodiscard]] std::vector<std::uint8_t> read() const { return read(0, size_); }
  [[nodiscard]] std::uint8_t last_poison() const { return poison_; }
  [[nodiscard]] bool guards_intact() const;

 private:
  Buffer buffer_;
  std::size_t size_ = 0;
  std::size_t guard_ = 0;
  std::uint8_t poison_ = kNanPoison;
};

}  // namespace moekit::test
