#include "cuda/counters.h"

#include "cuda/api.h"

namespace moekit::cuda {
namespace {

// Lets this thread allocate while a stream is being captured.
class RelaxedCapture {
 public:
  RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;
  ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

}  // namespace

Counters::Counters(int device_index, std::size_t count) {
  const DeviceGuard guard(device_index);
  const RelaxedCapture relaxed;
  void* data = nullptr;
  check(cudaMalloc(&data, count * sizeof(unsigned)), "allocating the plan's counters");
  data_.reset(static_cast<unsigned*>(data));

  // The default stream would join the capture.
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
  const std::unique_ptr<CUstream_st, decltype(&cudaStreamDestroy)> owner(stream, cudaStreamDestroy);
  check(cudaMemsetAsync(data, 0, count * sizeof(unsigned), stream), "zeroing the plan's counters");
  check(cudaStreamSynchronize(stream), "zeroing the plan's counters");
}

void Counters::Release::operator()(unsigned* data) const {
  const RelaxedCapture relaxed;
  cudaFree(data);
}

}  // namespace moekit::cuda
