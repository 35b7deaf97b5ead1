#include "cuda/runtime.h"

#include <vector>

#include "cuda/api.h"
#include "layer/fail.h"

namespace moekit::cuda {
namespace {

constexpr int kOldestCapability = 80;

struct Inventory {
  cudaError_t status = cudaSuccess;
  std::vector<DeviceInfo> devices;
};

Inventory take_inventory() {
  Inventory inventory;
  int count = 0;
  inventory.status = cudaGetDeviceCount(&count);
  for (int index = 0; inventory.status == cudaSuccess && index < count; ++index) {
    cudaDeviceProp properties{};
    check(cudaGetDeviceProperties(&properties, index), "reading the GPU's properties");
    inventory.devices.push_back({.name = properties.name,
                                 .capability = properties.major * 10 + properties.minor,
                                 .multiprocessors = properties.multiProcessorCount,
                                 .memory_bytes = properties.totalGlobalMem,
                                 .l2_bytes = static_cast<std::size_t>(properties.l2CacheSize)});
  }
  return inventory;
}

const Inventory& inventory() {
  static const Inventory instance = take_inventory();
  return instance;
}

class GpuMemory final : public Memory {
 public:
  [[nodiscard]] void* allocate(int index, std::size_t bytes) const override {
    const DeviceGuard guard(index);
    void* data = nullptr;
    check(cudaMalloc(&data, bytes), fmt::format("allocating {} bytes on the GPU", bytes));
    return data;
  }
  // cudaFree finds the device from the pointer. It fails only after an earlier fault, or at exit.
  void release(int /*index*/, void* data) const noexcept override { cudaFree(data); }
  void copy(int index, void* destination, const void* source, std::size_t bytes) const override {
    const DeviceGuard guard(index);
    wait();
    check(cudaMemcpy(destination, source, bytes, cudaMemcpyDefault), "copying GPU memory");
    wait();
  }
  void fill(int index, void* data, std::uint8_t byte, std::size_t bytes) const override {
    const DeviceGuard guard(index);
    wait();
    check(cudaMemset(data, byte, bytes), "filling GPU memory");
    wait();
  }

 private:
  // Non-blocking streams are not ordered with the default one.
  static void wait() { check(cudaDeviceSynchronize(), "waiting for the GPU"); }
};

}  // namespace

void check(cudaError_t status, std::string_view action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Or the next launch would report it again.
  fail<DeviceError>("CUDA failed while {}: {}", action, cudaGetErrorString(status));
}

DeviceGuard::DeviceGuard(int index) {
  check(cudaGetDevice(&previous_), "finding the current GPU");
  switched_ = previous_ != index;
  // Even if it is current: a new thread has no context until then, and driver calls need one.
  check(cudaSetDevice(index), "selecting the GPU");
}

DeviceGuard::~DeviceGuard() {
  if (switched_) cudaSetDevice(previous_);
}

int device_count() { return static_cast<int>(inventory().devices.size()); }

std::optional<std::string> why_unavailable(int index) {
  if (inventory().status != cudaSuccess) {
    return fmt::format("no usable NVIDIA GPU was found ({})", cudaGetErrorString(inventory().status));
  }
  if (index < 0 || index >= device_count()) return fmt::format("this machine has {} GPUs", device_count());
  const DeviceInfo& info = device_info(index);
  if (info.capability < kOldestCapability) {
    return fmt::format("{} has compute capability {}.{}, and the kernels need 8.0", info.name,
                       info.capability / 10, info.capability % 10);
  }
  return std::nullopt;
}

const DeviceInfo& device_info(int index) { return inventory().devices.at(index); }

const Memory& memory() {
  static const GpuMemory instance;
  return instance;
}

std::optional<std::uint64_t> capture_id(int index, void* stream) {
  // The default stream cannot be captured.
  if (stream == nullptr) return std::nullopt;
  const DeviceGuard guard(index);
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  unsigned long long id = 0;
  check(cudaStreamGetCaptureInfo(static_cast<cudaStream_t>(stream), &status, &id), "querying a stream");
  if (status != cudaStreamCaptureStatusActive) return std::nullopt;
  return id;
}

}  // namespace moekit::cuda
