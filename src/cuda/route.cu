#include <algorithm>

#include "cuda/api.h"
#include "cuda/element.cuh"
#include "cuda/route.h"
#include "layer/integer.h"
#include "layer/token_router.h"

namespace moekit::cuda {
namespace {

// A TokenRouter's team. Its warp is a row of the block.
struct Warp {
  static constexpr int kLanes = kWarpSize;

  __device__ static int lane() { return static_cast<int>(threadIdx.x); }
  __device__ static void sync() { __syncwarp(); }
  __device__ static RankKey max(RankKey key) { return __reduce_max_sync(kWholeWarp, key); }
  __device__ static int min(int value) { return __reduce_min_sync(kWholeWarp, value); }
  __device__ static float sum(float value) {
    for (int distance = kLanes / 2; distance > 0; distance /= 2) {
      value += __shfl_xor_sync(kWholeWarp, value, distance);
    }
    return value;
  }

  __device__ static float load_float(const void* data, DType type, std::int64_t index) {
    return cuda::load_float(data, type, index);
  }
  __device__ static std::int64_t load_integer(const void* data, DType type, std::int64_t index) {
    return cuda::load_integer(data, type, index);
  }
  __device__ static void store_integer(void* data, DType type, std::int64_t index, int value) {
    if (type == DType::int64) {
      static_cast<std::int64_t*>(data)[index] = value;
    } else {
      static_cast<std::int32_t*>(data)[index] = value;
    }
  }

  // Issues a batch of loads before it uses any, so that 256 experts cost one trip to memory.
  template <typename Action>
  __device__ static void visit(const TensorView& tensor, std::int64_t start, std::int64_t step, int count,
                               Action action) {
    constexpr int kBatch = 8;
    for (int first = lane(); first < count; first += kBatch * kLanes) {
      float values[kBatch];
      const auto load_as = [&](DType type) {
#pragma unroll
        for (int turn = 0; turn < kBatch; ++turn) {
          values[turn] =
              load_float(tensor.data, type, start + ::min(first + turn * kLanes, count - 1) * step);
        }
      };
      if (tensor.dtype == DType::fp32) {
        load_as(DType::fp32);
      } else if (tensor.dtype == DType::bf16) {
        load_as(DType::bf16);
      } else {
        load_as(DType::fp16);
      }
#pragma unroll
      for (int turn = 0; turn < kBatch; ++turn) {
        if (first + turn * kLanes < count) action(first + turn * kLanes, values[turn]);
      }
    }
  }
};

using Router = TokenRouter<Warp>;

constexpr int kMostWarps = 4;
// What a block may take without asking for more.
constexpr int kSharedWords = 48 * 1024 / sizeof(RankKey);
static_assert(Router::scratch_words(kMaxRouterOutputs, kMaxGroups) <= kSharedWords);

__global__ void __launch_bounds__(kMostWarps* Warp::kLanes)
    route_tokens(const __grid_constant__ Routing routing, const __grid_constant__ RouteTensors tensors,
                 int words_per_warp) {
  extern __shared__ RankKey scratch[];
  const std::int64_t token = std::int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  if (token >= tensors.logits.shape[0]) return;
  Router(routing, tensors, token, scratch + threadIdx.y * words_per_warp).run();
}

}  // namespace

void route(int device_index, const Routing& routing, const RouteTensors& tensors,
           const Execution& execution) {
  const DeviceGuard guard(device_index);
  const int words = Router::scratch_words(static_cast<int>(tensors.logits.shape[1]), routing.groups);
  const int warps = std::min(kMostWarps, kSharedWords / words);
  const auto blocks = static_cast<unsigned>(ceil_div(tensors.logits.shape[0], warps));
  route_tokens<<<blocks, dim3(Warp::kLanes, warps), warps * words * sizeof(RankKey),
                 static_cast<cudaStream_t>(execution.stream)>>>(routing, tensors, words);
  check(cudaGetLastError(), "launching the routing kernel");
}

}  // namespace moekit::cuda
