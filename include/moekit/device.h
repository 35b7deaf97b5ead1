#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

namespace moekit {

struct Device {
  enum class Kind : std::uint8_t { cpu, cuda };

  Kind kind = Kind::cpu;
  int index = 0;

  static constexpr Device cpu() { return {Kind::cpu, 0}; }
  static constexpr Device cuda(int index = 0) { return {Kind::cuda, index}; }
  // Reads "cpu", "cuda" or "cuda:1".
  static Device parse(std::string_view text);
  // The first GPU if there is one, else the CPU.
  static Device best();

  [[nodiscard]] std::string name() const;
  bool operator==(const Device&) const = default;
};

// Why this build on this machine cannot use `device`, or nothing if it can.
std::optional<std::string> why_unavailable(Device device);

// Where a call runs, and with which scratch memory. The caller owns all of it.
struct Execution {
  // On the call's device, aligned to 16 bytes. Its contents never matter.
  void* workspace = nullptr;
  // A cudaStream_t; null is the default stream. The CPU ignores it.
  void* stream = nullptr;
  // CPU threads; 0 takes OpenMP's default. GPUs ignore it.
  int threads = 0;
};

// Owned memory on a device, aligned to 256 bytes, for callers that have no allocator of their own.
class Buffer {
 public:
  Buffer() = default;
  Buffer(Device device, std::size_t bytes);

  [[nodiscard]] void* data() const { return data_.get(); }
  [[nodiscard]] std::size_t size() const { return size_; }
  [[nodiscard]] Device device() const { return data_.get_deleter().device; }

  // These wait for the device's earlier work, and for their own.
  void upload(const void* host, std::size_t bytes, std::size_t offset = 0);
  void download(void* host, std::size_t bytes, std::size_t offset = 0) const;
  void fill(std::uint8_t byte);

 private:
  struct Release {
    Device device;
    void operator()(void* data) const;
  };

  std::unique_ptr<void, Release> data_;
  std::size_t size_ = 0;
};

}  // namespace moekit
