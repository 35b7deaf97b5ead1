#include "stored_weights.h"

#include "layer/check.h"
#include "layer/fail.h"

namespace moekit::python {
namespace {

struct Names {
  std::string_view weight;
  std::string_view bias;
};

void check_stored(const Names& names, const Projection& projection, const LayerFields& fields, int outputs,
                  int inputs, bool transposed) {
  const DType type = storage_type(fields.format);
  check_shape(names.weight, projection.weight,
              {fields.experts, transposed ? inputs : outputs, transposed ? outputs : inputs});
  check_type(names.weight, projection.weight, type);
  if (!projection.bias.given()) return;
  check_shape(names.bias, projection.bias, {fields.experts, outputs});
  check_type(names.bias, projection.bias, type);
}

int size_up_to(std::string_view name, std::int64_t size, int largest) {
  check_range(name, size, 1, largest);
  return static_cast<int>(size);
}

}  // namespace

bool StoredWeights::holds_both_halves(const Activation& activation) const {
  if (up.weight.given() && !activation.gated()) {
    fail("w_gate_up must be one tensor, since {} has no gate, got a pair", activation.name());
  }
  return activation.gated() && !up.weight.given();
}

void StoredWeights::describe(const TensorView& x, LayerFields& fields) const {
  const bool separate = up.weight.given();
  const int halves = holds_both_halves(fields.activation) ? 2 : 1;
  if (order == GateUpOrder::interleaved && halves == 1) {
    fail("interleaved needs a w_gate_up that holds both the gate and the up projection");
  }

  const Names names = separate ? Names{"w_gate_up[0]", "b_gate_up[0]"} : Names{"w_gate_up", "b_gate_up"};
  const TensorView& first = gate_up.weight;
  const std::int64_t hidden = x.shape[1];
  const std::int64_t rows = first.shape[transposed ? 2 : 1];
  if (first.rank != 3 || first.shape[transposed ? 1 : 2] != hidden || rows % halves != 0) {
    const std::string inter = halves == 2 ? "2·inter" : "inter";
    const std::string width = std::to_string(hidden);
    fail("{} must be [experts, {}, {}] for an x of width {}, got {}", names.weight,
         transposed ? width : inter, transposed ? inter : width, width, first.shape_text());
  }
  check_float(names.weight, first);
  fields.format = format_of(first.dtype);
  fields.experts = size_up_to("the number of experts in w_gate_up", first.shape[0], kMaxExperts);
  fields.hidden = size_up_to("the width of x", hidden, kMaxWidth);
  fields.inter = size_up_to("the intermediate size of w_gate_up", rows / halves, kMaxWidth);

  check_stored(names, gate_up, fields, halves * fields.inter, fields.hidden, transposed);
  if (separate)
    check_stored({"w_gate_up[1]", "b_gate_up[1]"}, up, fields, fields.inter, fields.hidden, transposed);
  check_stored({"w_down", "b_down"}, down, fields, fields.hidden, fields.inter, transposed);
}

ExpertWeights StoredWeights::views(const Activation& activation) const {
  const auto upright = [&](const Projection& stored) {
    return transposed ? Projection{stored.weight.transposed(1, 2), stored.bias} : stored;
  };
  if (up.weight.given()) return {.gate = upright(gate_up), .up = upright(up), .down = upright(down)};
  if (!activation.gated()) return {.up = upright(gate_up), .down = upright(down)};
  return ExpertWeights::fused(upright(gate_up), upright(down), order);
}

}  // namespace moekit::python
