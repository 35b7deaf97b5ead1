#include "cpu/memory.h"

#include <cstdlib>
#include <cstring>

#include "layer/fail.h"

namespace moekit::cpu {
namespace {

class HostMemory final : public Memory {
 public:
  [[nodiscard]] void* allocate(int /*index*/, std::size_t bytes) const override {
    constexpr std::size_t kAlignment = 256;
    // Unlike aligned_alloc, this takes the exact size, so ASan sees the first byte past the end.
    void* data = nullptr;
    if (posix_memalign(&data, kAlignment, bytes) != 0) {
      fail<DeviceError>("out of host memory: could not allocate {} bytes", bytes);
    }
    return data;
  }
  void release(int /*index*/, void* data) const noexcept override { std::free(data); }
  void copy(int /*index*/, void* destination, const void* source, std::size_t bytes) const override {
    std::memcpy(destination, source, bytes);
  }
  void fill(int /*index*/, void* data, std::uint8_t byte, std::size_t bytes) const override {
    std::memset(data, byte, bytes);
  }
};

}  // namespace

const Memory& memory() {
  static const HostMemory instance;
  return instance;
}

}  // namespace moekit::cpu
