#pragma once

#include <cstdint>

#include "moekit/tensor.h"

namespace moekit {

// The tokens of one call: y = addend + Σ_j topk_weights[j]·expert[topk_ids[j]](x).
// Rows may lie any distance apart, but the elements of a row are adjacent.
struct Batch {
  TensorView x{};             // [tokens, hidden]
  TensorView topk_ids{};      // [tokens, top_k], int32 or int64
  TensorView topk_weights{};  // [tokens, top_k], of any float type
  MutableTensorView y{};      // [tokens, hidden]; may be x itself, or the addend
  TensorView addend{};        // [tokens, hidden]; optional

  [[nodiscard]] std::int64_t tokens() const { return x.shape[0]; }
  [[nodiscard]] Batch slice(std::int64_t first, std::int64_t count) const {
    return {x.slice(0, first, count), topk_ids.slice(0, first, count), topk_weights.slice(0, first, count),
            y.slice(0, first, count), addend.slice(0, first, count)};
  }
};

}  // namespace moekit
