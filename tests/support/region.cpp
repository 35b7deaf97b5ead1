#include "support/region.h"

#include <algorithm>
#include <bit>

#include "plan/devices.h"

namespace moekit::test {
namespace {

constexpr std::size_t kGuardBytes = 4096 + 16;
constexpr std::size_t kLargestPooled = std::size_t{1} << 27;

// Never destroyed, since the CUDA runtime may be gone by then.
std::vector<Buffer>& pool() {
  static auto* buffers = new std::vector<Buffer>;
  return *buffers;
}

Buffer take_from_pool(Device device, std::size_t bytes) {
  if (bytes > kLargestPooled) return {device, bytes};
  const auto found = std::find_if(pool().begin(), pool().end(), [&](const Buffer& buffer) {
    return buffer.device() == device && buffer.size() == std::bit_ceil(bytes);
  });
  if (found == pool().end()) return {device, std::bit_ceil(bytes)};
  Buffer buffer = std::move(*found);
  pool().erase(found);
  return buffer;
}

}  // namespace

Region::Region(Device device, std::size_t bytes, Fence fence)
    : size_(bytes), guard_(fence == Fence::guard_bytes && bytes > 0 ? kGuardBytes : 0) {
  buffer_ = guard_ > 0 ? take_from_pool(device, bytes + 2 * guard_) : Buffer(device, bytes);
  poison(kNanPoison);
}

Region::~Region() {
  if (guard_ > 0 && buffer_.data() != nullptr && buffer_.size() <= kLargestPooled) {
    pool().push_back(std::move(buffer_));
  }
}

std::byte* Region::data() const { return static_cast<std::byte*>(buffer_.data()) + guard_; }

void Region::poison(std::uint8_t byte) {
  poison_ = byte;
  if (size_ > 0) memory_of(device()).fill(device().index, buffer_.data(), byte, size_ + 2 * guard_);
}

void Region::copy_from(const Region& source) {
  const Device copier = device().kind == Device::Kind::cpu ? source.device() : device();
  if (size_ > 0) memory_of(copier).copy(copier.index, data(), source.data(), size_);
}

std::vector<std::uint8_t> Region::read(std::size_t offset, std::size_t bytes) const {
  std::vector<std::uint8_t> contents(bytes);
  buffer_.download(contents.data(), bytes, guard_ + offset);
  return contents;
}

bool Region::guards_intact() const {
  std::vector<std::uint8_t> guards(2 * guard_);
  buffer_.download(guards.data(), guard_, 0);
  buffer_.download(guards.data() + guard_, guard_, guard_ + size_);
  return guards == std::vector<std::uint8_t>(guards.size(), poison_);
}

}  // namespace moekit::test
