#include "mock_gpu/machine.h"

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <algorithm>
#include <limits>
#include <map>
#include <span>
#include <stdexcept>
#include <utility>

#include "layer/fail.h"
#include "layer/integer.h"

namespace moekit::test::mock {
namespace {

// An address has its card's number from this bit up, so the host faults if it reads there.
constexpr int kCardBit = 56;

struct Function {
  int device;
  std::string_view name;
  unsigned shared_limit = 48 * 1024;
};

thread_local int current = 0;
// A thread has no context until it selects a card.
thread_local bool has_context = false;
thread_local Calls calls;

// Kernels register themselves before main.
std::map<const void*, std::string_view>& kernel_names() {
  static std::map<const void*, std::string_view> names;
  return names;
}

Function& function_of(const void* kernel) {
  static std::map<std::pair<int, const void*>, Function> functions;
  return functions.try_emplace({current, kernel}, Function{current, kernel_names().at(kernel)}).first->second;
}

const Card& card() { return kCards.at(current); }

void require(bool holds, std::string_view subject, std::string_view rule) {
  if (!holds) fail<std::logic_error>("{} on the {}: {}", subject, card().name, rule);
}

void require_on_this_card(const void* address, std::string_view subject) {
  require(std::cmp_equal(reinterpret_cast<std::uintptr_t>(address) >> kCardBit, current + 1), subject,
          "the memory must be this card's");
}

// From the start of each allocation to its end.
std::map<std::uintptr_t, std::uintptr_t> allocations;

bool is_allocated(const void* data, std::uint64_t bytes) {
  const auto start = reinterpret_cast<std::uintptr_t>(data);
  const auto next = allocations.upper_bound(start);
  return next != allocations.begin() && start + bytes <= std::prev(next)->second;
}

// See cmake/Cuda.cmake.
bool is_for_hopper_alone(std::string_view name) {
  return name.starts_with("_ZN6moekit4cuda4sm90") || name.starts_with("_ZN6moekit4cuda6decode");
}

CUresult context_id(CUcontext /*context*/, unsigned long long* id) {
  require(has_context, "cuCtxGetId", "the thread needs a context");
  *id = current;
  return CUDA_SUCCESS;
}

CUresult launch(const CUlaunchConfig* config, CUfunction handle, void** /*arguments*/, void** /*extra*/) {
  const Function& function = *reinterpret_cast<const Function*>(handle);
  const auto expect = [&](bool holds, std::string_view rule) { require(holds, function.name, rule); };
  expect(function.device == current, "it was loaded for another card");
  expect(card().capability == 90 || !is_for_hopper_alone(function.name), "it has no code for this card");
  expect(config->gridDimX >= 1 && config->gridDimX <= std::numeric_limits<std::int32_t>::max(),
         "a grid has 1 to 2^31 - 1 blocks");
  expect(config->blockDimX >= 1 && config->blockDimX <= 1024, "a block has 1 to 1024 threads");
  expect(config->sharedMemBytes <= function.shared_limit, "its shared memory was not reserved");
  for (const CUlaunchAttribute& attribute : std::span(config->attrs, config->numAttrs)) {
    expect(card().capability == 90, "only the code for Hopper has clusters and waits for its predecessor");
    if (attribute.id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION)
      expect(config->gridDimX % attribute.value.clusterDim.x == 0, "a grid is made of whole clusters");
  }
  calls.launches.push_back({current, function.name});
  return CUDA_SUCCESS;
}

CUresult encode_tensor_map(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* data,
                           const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
                           const cuuint32_t* /*steps*/, CUtensorMapInterleave /*interleave*/,
                           CUtensorMapSwizzle swizzle, CUtensorMapL2promotion /*promotion*/,
                           CUtensorMapFloatOOBfill /*fill*/) {
  const auto expect = [](bool holds, std::string_view rule) { require(holds, "a tensor map", rule); };
  require_on_this_card(data, "a tensor map");
  expect(card().capability >= 90, "this card has no TMA");
  expect(rank >= 1 && rank <= 5, "it has 1 to 5 dimensions");
  expect(reinterpret_cast<std::uintptr_t>(data) % 16 == 0, "its address is a multiple of 16");
  for (cuuint32_t dim = 0; dim < rank; ++dim) {
    expect(sizes[dim] >= 1 && sizes[dim] <= 1ULL << 32, "its sizes are from 1 to 2^32");
    expect(box[dim] >= 1 && box[dim] <= 256, "its box's sizes are from 1 to 256");
    expect(dim == 0 || (strides[dim - 1] % 16 == 0 && strides[dim - 1] < 1ULL << 40),
           "its strides are multiples of 16 under 2^40");
  }
  const int element_bytes = type == CU_TENSOR_MAP_DATA_TYPE_UINT8    ? 1
                            : type == CU_TENSOR_MAP_DATA_TYPE_UINT16 ? 2
                                                                     : 4;
  const cuuint32_t line_bytes = box[0] * element_bytes;
  expect(line_bytes % 16 == 0, "its box's lines are multiples of 16 bytes");
  expect(swizzle == CU_TENSOR_MAP_SWIZZLE_NONE || line_bytes <= 16U << swizzle, "a line fits its swizzle");
  std::uint64_t extent = sizes[0] * element_bytes;
  for (cuuint32_t dim = 1; dim < rank; ++dim) extent += (sizes[dim] - 1) * strides[dim - 1];
  // The map of a tile's rows counts on its addresses wrapping round, and so spans more than it reads.
  expect(rank == 4 || is_allocated(data, extent), "it lies within an allocation");
  *map = {};
  return CUDA_SUCCESS;
}

cudaError_t slow_call() {
  ++calls.slow;
  return cudaSuccess;
}

}  // namespace

Calls take_calls() { return std::exchange(calls, {}); }

int current_device() { return current; }

// The linker's --wrap sends the library's calls here. CUDA 12 renames some functions by macros.
#define MOCK_EXPANDED(name) __wrap_##name
#define MOCK(name) MOCK_EXPANDED(name)

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

void MOCK(__cudaRegisterFunction)(void** /*module*/, const char* kernel, char* /*stub*/, const char* name) {
  kernel_names()[kernel] = name;
}

cudaError_t MOCK(cudaGetDeviceCount)(int* count) {
  *count = kCards.size();
  return cudaSuccess;
}

cudaError_t MOCK(cudaGetDeviceProperties)(cudaDeviceProp* properties, int index) {
  const Card& asked = kCards.at(index);
  *properties = {};
  asked.name.copy(properties->name, sizeof(properties->name) - 1);
  properties->major = asked.capability / 10;
  properties->minor = asked.capability % 10;
  properties->multiProcessorCount = asked.multiprocessors;
  properties->l2CacheSize = asked.l2_mib << 20;
  return cudaSuccess;
}

cudaError_t MOCK(cudaGetDevice)(int* index) {
  *index = current;
  return cudaSuccess;
}

cudaError_t MOCK(cudaSetDevice)(int index) {
  current = index;
  has_context = true;
  return cudaSuccess;
}

cudaError_t MOCK(cudaMalloc)(void** data, std::size_t bytes) {
  const std::uintptr_t base = (std::uintptr_t{1} + current) << kCardBit;
  const auto next_card = allocations.lower_bound(base + (std::uintptr_t{1} << kCardBit));
  const std::uintptr_t used = next_card == allocations.begin() ? 0 : std::prev(next_card)->second;
  // The gap keeps two tensors from passing for the halves of one.
  const std::uintptr_t start = round_up(std::max(base, used) + 1, 256);
  allocations[start] = start + bytes;
  *data = reinterpret_cast<void*>(start);
  return slow_call();
}

cudaError_t MOCK(cudaFree)(void* data) {
  allocations.erase(reinterpret_cast<std::uintptr_t>(data));
  return slow_call();
}

cudaError_t MOCK(cudaMemset)(void* data, int /*byte*/, std::size_t /*bytes*/) {
  require_on_this_card(data, "cudaMemset");
  return slow_call();
}

cudaError_t MOCK(cudaMemsetAsync)(void* data, int /*byte*/, std::size_t /*bytes*/, cudaStream_t /*stream*/) {
  require_on_this_card(data, "cudaMemsetAsync");
  return cudaSuccess;
}

cudaError_t MOCK(cudaDeviceSynchronize)() { return slow_call(); }
cudaError_t MOCK(cudaStreamCreateWithFlags)(cudaStream_t* /*stream*/, unsigned /*flags*/) {
  return slow_call();
}
cudaError_t MOCK(cudaStreamDestroy)(cudaStream_t /*stream*/) { return slow_call(); }
cudaError_t MOCK(cudaStreamSynchronize)(cudaStream_t /*stream*/) { return slow_call(); }
cudaError_t MOCK(cudaThreadExchangeStreamCaptureMode)(cudaStreamCaptureMode* /*mode*/) { return cudaSuccess; }

cudaError_t MOCK(cudaFuncGetAttributes)(cudaFuncAttributes* attributes, const void* /*kernel*/) {
  *attributes = {};
  attributes->ptxVersion = card().capability == 90 ? 90 : 80;
  return cudaSuccess;
}

cudaError_t MOCK(cudaGetFuncBySymbol)(cudaFunction_t* handle, const void* kernel) {
  *handle = reinterpret_cast<cudaFunction_t>(&function_of(kernel));
  return cudaSuccess;
}

cudaError_t MOCK(cudaFuncSetAttribute)(const void* kernel, cudaFuncAttribute attribute, int value) {
  Function& function = function_of(kernel);
  require(attribute == cudaFuncAttributeMaxDynamicSharedMemorySize, function.name,
          "no other attribute is mocked");
  require(value <= card().shared_kib * 1024, function.name, "the card has less shared memory");
  function.shared_limit = value;
  return cudaSuccess;
}

cudaError_t MOCK(cudaGetDriverEntryPointByVersion)(const char* name, void** function) {
  const std::map<std::string_view, void*> functions = {
      {"cuCtxGetId", reinterpret_cast<void*>(context_id)},
      {"cuLaunchKernelEx", reinterpret_cast<void*>(launch)},
      {"cuTensorMapEncodeTiled", reinterpret_cast<void*>(encode_tensor_map)}};
  *function = functions.at(name);
  return cudaSuccess;
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming)

}  // namespace moekit::test::mock
