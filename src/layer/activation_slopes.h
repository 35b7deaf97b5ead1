#pragma once

#include <cmath>

#include "layer/host_device.h"
#include "moekit/activation.h"

// The activations' derivatives, in fp32. At a kink they are PyTorch's: 1 at a clamp's limit, 0 at ReLU's
// zero.
namespace moekit {

// An activation's value, and its derivatives by the gate's sum and by the up projection's.
struct ActivationSlopes {
  float value;
  float gate;
  float up;
};

namespace slopes {

// A function of one variable, at one point.
struct Curve {
  float value;
  float slope;
};

MOEKIT_HOST_DEVICE inline float sigmoid(float v) {
#ifdef __CUDA_ARCH__
  return __fdividef(1, 1 + __expf(-v));
#else
  return 1 / (1 + std::exp(-v));
#endif
}

// v·σ(alpha·v)
MOEKIT_HOST_DEVICE inline Curve swish(float v, float alpha = 1) {
  const float share = sigmoid(alpha * v);
  return {v * share, share * (1 + alpha * v * (1 - share))};
}

MOEKIT_HOST_DEVICE inline Curve gelu(float v) {
  const float share = 0.5F * erfcf(v * -0.70710678F);
  return {v * share, share + v * 0.39894228F * expf(-0.5F * v * v)};
}

// ½(1 + tanh z) is σ(2z).
MOEKIT_HOST_DEVICE inline Curve gelu_tanh(float v) {
  const float share = sigmoid(1.59576912F * v * (1 + 0.044715F * v * v));
  return {v * share, share + v * share * (1 - share) * 1.59576912F * (1 + 0.134145F * v * v)};
}

// bound·tanh(v/bound)
MOEKIT_HOST_DEVICE inline Curve cap(float v, float bound) {
  if (bound == Activation::kUnbounded) return {v, 1};
  const float share = tanhf(v / bound);
  return {bound * share, 1 - share * share};
}

// These keep a NaN.
MOEKIT_HOST_DEVICE inline Curve at_most(Curve curve, float limit) {
  return curve.value > limit ? Curve{limit, 0} : curve;
}
MOEKIT_HOST_DEVICE inline Curve clamp(float v, float limit) {
  return v < -limit ? Curve{-limit, 0} : at_most({v, 1}, limit);
}
MOEKIT_HOST_DEVICE inline Curve relu(float v) { return v <= 0 ? Curve{0, 0} : Curve{v, 1}; }

MOEKIT_HOST_DEVICE inline ActivationSlopes product(Curve gate, Curve up) {
  return {gate.value * up.value, gate.slope * up.value, gate.value * up.slope};
}
MOEKIT_HOST_DEVICE inline ActivationSlopes ungated(Curve up) { return {up.value, 0, up.slope}; }

}  // namespace slopes

// Calls `use` with a function from (g, u) to their ActivationSlopes, so that a loop looks at the kind only
// once.
template <typename Use>
MOEKIT_HOST_DEVICE void with_slopes(const Activation& activation, const Use& use) {
  using Kind = Activation::Kind;
  using namespace slopes;
  switch (activation.kind) {
    case Kind::swiglu:
      return use([](float g, float u) { return product(swish(g), {u, 1}); });
    case Kind::clamped_swiglu:
      return use([&](float g, float u) {
        const Curve limited = at_most({g, 1}, activation.limit);
        const Curve gate = swish(limited.value, activation.alpha);
        const Curve up = slopes::clamp(u, activation.limit);
        return product({gate.value, gate.slope * limited.slope}, {up.value + activation.beta, up.slope});
      });
    case Kind::step_swiglu:
      return use([&](float g, float u) {
        return product(at_most(swish(g), activation.limit), slopes::clamp(u, activation.limit));
      });
    case Kind::geglu:
      return use([](float g, float u) { return product(slopes::gelu(g), {u, 1}); });
    case Kind::geglu_tanh:
      return use([](float g, float u) { return product(slopes::gelu_tanh(g), {u, 1}); });
    case Kind::situ:
      return use([&](float g, float u) {
        const Curve capped = cap(g, activation.gate_cap);
        const float share = slopes::sigmoid(g);
        return product({capped.value * share, share * (capped.slope + capped.value * (1 - share))},
                       cap(u, activation.up_cap));
      });
    case Kind::relu2:
      return use([](float, float u) { return ungated({relu(u).value * relu(u).value, 2 * relu(u).value}); });
    case Kind::relu:
      return use([](float, float u) { return ungated(relu(u)); });
    case Kind::silu:
      return use([](float, float u) { return ungated(swish(u)); });
    case Kind::gelu:
      return use([](float, float u) { return ungated(slopes::gelu(u)); });
    case Kind::gelu_tanh:
      return use([](float, float u) { return ungated(slopes::gelu_tanh(u)); });
    case Kind::identity:
      return use([](float, float u) { return ungated({u, 1}); });
  }
}

}  // namespace moekit
