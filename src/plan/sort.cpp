#include "moekit/sort.h"

#include "cpu/sort.h"
#include "cuda/sort.h"
#include "layer/check.h"
#include "layer/fail.h"
#include "plan/devices.h"

namespace moekit {
namespace {

void check_index_list(std::string_view name, const TensorView& list, std::int64_t length) {
  check_shape(name, list, {length});
  check_type(name, list, DType::int32);
  check_contiguous(name, list);
}

void check_sizes(int experts, std::int64_t slots) {
  check_range("experts", experts, 1, kMaxExperts);
  check_range("tokens·top_k", slots, 0, 1 << 30);
}

}  // namespace

std::size_t sort_workspace_bytes(Device device, int experts, std::int64_t slots) {
  require_available(device);
  check_sizes(experts, slots);
#if MOEKIT_WITH_CUDA
  if (device.kind == Device::Kind::cuda) return cuda::sort_workspace_bytes(experts, slots);
#endif
  return 0;
}

void sort_by_expert(Device device, IdRange experts, const SortTensors& tensors, const Execution& execution) {
  const TensorView& ids = tensors.topk_ids;
  if (ids.rank != 2) fail("topk_ids must be [tokens, top_k], got {}", ids.shape_text());
  check_rows("topk_ids", ids, ids.shape[0], ids.shape[1]);
  check_integer("topk_ids", ids);
  if (sort_workspace_bytes(device, experts.count, ids.elements()) > 0 && execution.workspace == nullptr) {
    fail("sort_by_expert needs a workspace of sort_workspace_bytes()");
  }
  check_index_list("offsets", tensors.offsets, experts.count + 1);
  check_index_list("slots", tensors.slots, ids.elements());
  check_index_list("positions", tensors.positions, ids.elements());
#if MOEKIT_WITH_CUDA
  if (device.kind == Device::Kind::cuda)
    return cuda::sort_by_expert(device.index, experts, tensors, execution);
#endif
  cpu::sort_by_expert(experts, tensors);
}

}  // namespace moekit
