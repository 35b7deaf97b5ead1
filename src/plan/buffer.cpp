#include "layer/fail.h"
#include "plan/devices.h"

namespace moekit {
namespace {

std::byte* checked_range(const Buffer& buffer, std::size_t offset, std::size_t bytes) {
  if (offset > buffer.size() || bytes > buffer.size() - offset) {
    fail("{} bytes at offset {} do not fit a buffer of {}", bytes, offset, buffer.size());
  }
  return static_cast<std::byte*>(buffer.data()) + offset;
}

}  // namespace

Buffer::Buffer(Device device, std::size_t bytes)
    : data_(bytes == 0 ? nullptr : memory_of(device).allocate(device.index, bytes), Release{device}),
      size_(bytes) {}

void Buffer::Release::operator()(void* data) const { memory_of(device).release(device.index, data); }

void Buffer::upload(const void* host, std::size_t bytes, std::size_t offset) {
  if (bytes > 0) memory_of(device()).copy(device().index, checked_range(*this, offset, bytes), host, bytes);
}

void Buffer::download(void* host, std::size_t bytes, std::size_t offset) const {
  if (bytes > 0) memory_of(device()).copy(device().index, host, checked_range(*this, offset, bytes), bytes);
}

void Buffer::fill(std::uint8_t byte) {
  if (size_ > 0) memory_of(device()).fill(device().index, data(), byte, size_);
}

}  // namespace moekit
