#pragma once

#include <algorithm>
#include <cstdint>

#include "layer/host_device.h"
#include "moekit/spec.h"
#include "moekit/tensor.h"

namespace moekit::cuda {

// The routing of one chunk, as kernels read it. Slot t·top_k + j is token t's j-th choice.
struct Slots {
  const void* ids = nullptr;
  std::int64_t ids_stride = 0;
  const void* weights = nullptr;
  std::int64_t weights_stride = 0;
  int top_k = 1;
  int count = 0;
  IdRange experts{};
  DType ids_type = DType::int32;
  DType weights_type = DType::fp32;

  static Slots of(IdRange held, const TensorView& topk_ids, const TensorView& topk_weights = {}) {
    return {.ids = topk_ids.data,
            .ids_stride = topk_ids.strides[0],
            .weights = topk_weights.data,
            .weights_stride = topk_weights.strides[0],
            .top_k = static_cast<int>(std::max<std::int64_t>(topk_ids.shape[1], 1)),
            .count = static_cast<int>(topk_ids.elements()),
            .experts = held,
            .ids_type = topk_ids.dtype,
            .weights_type = topk_weights.dtype};
  }

  [[nodiscard]] MOEKIT_HOST_DEVICE int token_of(int slot) const {
    return static_cast<int>(static_cast<unsigned>(slot) / static_cast<unsigned>(top_k));
  }

  // Where the slot lies in a [tokens, top_k] tensor whose rows are `stride` apart.
  [[nodiscard]] MOEKIT_HOST_DEVICE std::int64_t index_of(int slot, std::int64_t stride) const {
    return stride == top_k ? slot : slot + token_of(slot) * (stride - top_k);
  }

  // The place of an id in `range`, or −1 if it lies outside.
  [[nodiscard]] static MOEKIT_HOST_DEVICE int place_of_id(IdRange range, std::int64_t id) {
    return id >= range.first && id - range.first < range.count ? static_cast<int>(id - range.first) : -1;
  }

  [[nodiscard]] MOEKIT_HOST_DEVICE int place_in(IdRange range, int slot) const {
    const std::int64_t index = index_of(slot, ids_stride);
    return place_of_id(range, ids_type == DType::int64 ? static_cast<const std::int64_t*>(ids)[index]
                                                       : static_cast<const std::int32_t*>(ids)[index]);
  }

  [[nodiscard]] MOEKIT_HOST_DEVICE int expert_of(int slot) const { return place_in(experts, slot); }
};

}  // namespace moekit::cuda
