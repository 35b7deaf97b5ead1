#pragma once

#include <cstddef>
#include <cstdint>

#include "moekit/device.h"
#include "moekit/spec.h"
#include "moekit/tensor.h"

namespace moekit {

// Slot t·top_k + j is token t's j-th choice. A slot is live if its id is among the experts sorted for.
// The outputs are contiguous int32.
struct SortTensors {
  TensorView topk_ids{};          // [tokens, top_k], int32 or int64
  MutableTensorView offsets{};    // [experts + 1]: expert e owns rows offsets[e] … offsets[e + 1] − 1
  MutableTensorView slots{};      // [tokens·top_k]: each row's slot; −1 after the last live row
  MutableTensorView positions{};  // [tokens·top_k]: each slot's row, or −1 if it is not live
};

std::size_t sort_workspace_bytes(Device device, int experts, std::int64_t slots);

// A stable sort: an expert's slots keep their order.
void sort_by_expert(Device device, IdRange experts, const SortTensors& tensors, const Execution& execution);

}  // namespace moekit
