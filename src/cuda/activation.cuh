#pragma once

#include "moekit/activation.h"

namespace moekit::cuda {

// The intrinsics would double the instructions to keep subnormals, which only a result under 2^−126 needs.
__device__ inline float sigmoid(float value) {
  float power;
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(value * -1.44269504F));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(1 + power));
  return result;
}
__device__ inline float gelu(float value) { return 0.5F * value * (1 + erff(value * 0.70710678F)); }
// ½(1 + tanh z) is σ(2z).
__device__ inline float gelu_tanh(float value) {
  return value * sigmoid(1.59576912F * value * fmaf(0.044715F * value, value, 1));
}
// Unlike fminf and fmaxf, these keep a NaN.
__device__ inline float at_most(float value, float limit) { return value > limit ? limit : value; }
__device__ inline float at_least(float value, float limit) { return value < limit ? limit : value; }
__device__ inline float clamp(float value, float limit) { return at_least(at_most(value, limit), -limit); }

__device__ inline float swiglu(float g, float u) { return g * sigmoid(g) * u; }
__device__ inline float clamped_swiglu(const Activation& activation, float g, float u) {
  g = at_most(g, activation.limit);
  return g * sigmoid(activation.alpha * g) * (clamp(u, activation.limit) + activation.beta);
}

// Replaces each value of `up` with the activation's result. The kind is looked at once for all of them.
template <int kCount>
__device__ void activate(const Activation& activation, const float (&gate)[kCount], float (&up)[kCount]) {
  using Kind = Activation::Kind;
  const auto apply = [&](auto function) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) up[i] = function(gate[i], up[i]);
  };
  if (activation.kind == Kind::swiglu) return apply([](float g, float u) { return swiglu(g, u); });
  switch (activation.kind) {
    case Kind::clamped_swiglu:
      return apply([&](float g, float u) { return clamped_swiglu(activation, g, u); });
    case Kind::step_swiglu:
      return apply([&](float g, float u) {
        return at_most(g * sigmoid(g), activation.limit) * clamp(u, activation.limit);
      });
    case Kind::geglu:
      return apply([](float g, float u) { return gelu(g) * u; });
    case Kind::geglu_tanh:
      return apply([](float g, float u) { return gelu_tanh(g) * u; });
    case Kind::situ:
      return apply([&](float g, float u) {
        const auto cap = [](float value, float bound) { return bound * tanhf(__fdividef(value, bound)); };
        if (activation.up_cap != Activation::kUnbounded) u = cap(u, activation.up_cap);
        return cap(g, activation.gate_cap) * sigmoid(g) * u;
      });
    case Kind::relu2:
      return apply([](float, float u) { return at_least(u, 0) * at_least(u, 0); });
    case Kind::relu:
      return apply([](float, float u) { return at_least(u, 0); });
    case Kind::silu:
      return apply([](float, float u) { return u * sigmoid(u); });
    case Kind::gelu:
      return apply([](float, float u) { return gelu(u); });
    case Kind::gelu_tanh:
      return apply([](float, float u) { return gelu_tanh(u); });
    case Kind::swiglu:
    case Kind::identity:
      return;
  }
}

}  // namespace moekit::cuda
