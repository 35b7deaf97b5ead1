#pragma once

#include <cstddef>
#include <cstdint>

namespace moekit {

// The memory of one kind of device. `index` selects the device. Each call waits for it.
class Memory {
 public:
  virtual ~Memory() = default;

  // Aligned to 256 bytes.
  [[nodiscard]] virtual void* allocate(int index, std::size_t bytes) const = 0;
  virtual void release(int index, void* data) const noexcept = 0;
  // Either side may be host memory.
  virtual void copy(int index, void* destination, const void* source, std::size_t bytes) const = 0;
  virtual void fill(int index, void* data, std::uint8_t byte, std::size_t bytes) const = 0;
};

}  // namespace moekit
