#pragma once

#include <cstddef>
#include <cstdint>

#include "cpu/target.h"
#include "moekit/batch.h"
#include "moekit/device.h"
#include "moekit/spec.h"
#include "moekit/weights.h"

// The routed experts: sort, gate and up with the activation, down, and each token's weighted sum.
namespace moekit::cpu {

class ExpertsHooks;

std::size_t experts_workspace_bytes(const LayerSpec& spec, std::int64_t tokens);

// Whether some matrix has Layout::strided.
bool has_strided_matrix(const ExpertWeights& weights);

// The kernels that a run uses.
struct Method {
  Target target;
  // The products are those of integer/product.h, which must not refuse the layer or its weights.
  bool integer = false;
};

// `hooks` may be null.
void run_experts(Method method, const LayerSpec& spec, const ExpertWeights& weights, const Batch& batch,
                 const Execution& execution, const ExpertsHooks* hooks);

}  // namespace moekit::cpu
