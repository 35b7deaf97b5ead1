#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "moekit/activation.h"
#include "moekit/format.h"
#include "moekit/tensor.h"

namespace moekit {

inline constexpr int kMaxExperts = 4096;
inline constexpr int kMaxTopK = 32;
// The largest hidden or intermediate size.
inline constexpr int kMaxWidth = 1 << 20;

// The expert ids first … first + count − 1.
struct IdRange {
  int first = 0;
  int count = 0;
  bool operator==(const IdRange&) const = default;
};

// The routed experts of one layer, or of one shard of it, before validation.
struct LayerFields {
  // Experts held here.
  int experts = 0;
  int top_k = 0;
  int hidden = 0;
  int inter = 0;
  Activation activation{};
  Format format = Format::bf16;
  // The id of the first expert held here. An id that is not held here contributes nothing.
  int first_expert = 0;
  // Ids whose expert is the identity, so that their slot adds weight·x (LongCat).
  IdRange identity_ids{};
  // Computes f(weight·x), as Llama 4 does, in place of weight·f(x).
  bool weight_on_input = false;
  // The type of x, y and the biases. By default it is that of plain weights, and bf16 with quantised ones.
  std::optional<DType> io_type{};
  InputFormat input_format = InputFormat::plain;
  // The weights may bring an InputTransform's `order` or `pre_scale`, which need more workspace.
  bool transforms_inputs = false;

  bool operator==(const LayerFields&) const = default;
};

// Valid LayerFields, read as `spec->hidden`.
class LayerSpec {
 public:
  explicit LayerSpec(const LayerFields& fields);

  const LayerFields& operator*() const { return fields_; }
  const LayerFields* operator->() const { return &fields_; }

  // The type of x, y and the biases.
  [[nodiscard]] DType io_type() const;
  // As "128 experts, top-8, hidden 2048, inter 768, swiglu, bf16".
  [[nodiscard]] std::string describe() const;
  bool operator==(const LayerSpec&) const = default;

 private:
  LayerFields fields_;
};

}  // namespace moekit
