#include "cpu/route.h"

#include <array>

#include "cpu/tasks.h"
#include "layer/scalar.h"
#include "layer/token_router.h"

namespace moekit::cpu {
namespace {

// A TokenRouter's team of one lane.
struct OneThread {
  static constexpr int kLanes = 1;
  static constexpr auto load_float = moekit::load_float;
  static constexpr auto load_integer = moekit::load_integer;
  static constexpr auto store_integer = moekit::store_integer;

  static int lane() { return 0; }
  static void sync() {}
  static RankKey max(RankKey key) { return key; }
  static int min(int value) { return value; }
  static float sum(float value) { return value; }

  template <typename Action>
  static void visit(const TensorView& tensor, std::int64_t start, std::int64_t step, int count,
                    Action action) {
    for (int index = 0; index < count; ++index) {
      action(index, load_float(tensor.data, tensor.dtype, start + index * step));
    }
  }
};

}  // namespace

void route(const Routing& routing, const RouteTensors& tensors, const Execution& execution) {
  using Router = TokenRouter<OneThread>;
  constexpr std::int64_t kLogitsWorthThreads = 4096;
#pragma omp parallel for num_threads(thread_count(execution)) if (tensors.logits.elements() > \
                                                                  kLogitsWorthThreads)
  for (std::int64_t token = 0; token < tensors.logits.shape[0]; ++token) {
    std::array<RankKey, Router::scratch_words(kMaxRouterOutputs, kMaxGroups)> scratch;
    Router(routing, tensors, token, scratch.data()).run();
  }
}

}  // namespace moekit::cpu
