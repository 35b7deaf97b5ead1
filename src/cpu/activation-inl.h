#if defined(MOEKIT_CPU_ACTIVATION_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MOEKIT_CPU_ACTIVATION_INL_H
#undef MOEKIT_CPU_ACTIVATION_INL_H
#else
#define MOEKIT_CPU_ACTIVATION_INL_H
#endif

#include <hwy/contrib/math/math-inl.h>

#include <array>
#include <numbers>

#include "cpu/vector-inl.h"
#include "moekit/activation.h"

HWY_BEFORE_NAMESPACE();
namespace moekit::cpu::HWY_NAMESPACE {

// Unlike Min and Max, these keep a NaN on every target.
HWY_INLINE Floats at_most(Floats x, float limit) {
  return hn::IfThenElse(hn::Gt(x, splat(limit)), splat(limit), x);
}
HWY_INLINE Floats at_least(Floats x, float limit) {
  return hn::IfThenElse(hn::Lt(x, splat(limit)), splat(limit), x);
}
HWY_INLINE Floats clamped(Floats x, float limit) { return at_least(at_most(x, limit), -limit); }

// e^x for x ≤ 0. The result is zero from −105 down, and for a NaN.
HWY_INLINE Floats decay(Floats x) {
  const Floats lowest = splat(-105);
  return hn::Exp(kFloats, hn::IfThenElse(hn::Gt(x, lowest), x, lowest));
}

// Callers multiply this by x, which brings back a NaN.
HWY_INLINE Floats sigmoid(Floats x) {
  const Floats small = decay(hn::Neg(hn::Abs(x)));
  return hn::Div(hn::IfThenElse(hn::Lt(x, splat(0)), small, splat(1)), hn::Add(splat(1), small));
}

HWY_INLINE Floats silu(Floats x) { return hn::Mul(x, sigmoid(x)); }

// erfc(z) = t·exp(p(t − ½) − z²) with t = 2/(2 + z). The polynomial is a least-squares fit at Chebyshev
// points for 0 ≤ z ≤ 11, within 6e-8. So the error stays relative far into the negative tail.
HWY_INLINE Floats gelu(Floats x) {
  constexpr std::array kFit{0.152152419F,  -0.0354019031F, -0.26208353F, 0.10960789F, 0.279154748F,
                            -0.157702774F, -0.375051558F,  0.189367056F, 1.3452853F,  -0.671794057F};
  const Floats z = hn::Mul(hn::Abs(x), splat(std::numbers::sqrt2_v<float> / 2));
  const Floats t = hn::Div(splat(2), hn::Add(splat(2), z));
  Floats fit = splat(0);
  for (const float coefficient : kFit) fit = hn::MulAdd(fit, hn::Sub(t, splat(0.5F)), splat(coefficient));
  const Floats tail = hn::Mul(hn::Mul(splat(0.5F), t), decay(hn::NegMulAdd(z, z, fit)));
  return hn::Mul(x, hn::IfThenElse(hn::Lt(x, splat(0)), tail, hn::Sub(splat(1), tail)));
}

// ½(1 + tanh(v)) = σ(2v), which does not cancel for negative v.
HWY_INLINE Floats gelu_tanh(Floats x) {
  constexpr float kScale = 2 * std::numbers::sqrt2_v<float> * std::numbers::inv_sqrtpi_v<float>;
  const Floats cubic = hn::Mul(x, hn::MulAdd(hn::Mul(x, x), splat(0.044715F * kScale), splat(kScale)));
  return hn::Mul(x, sigmoid(cubic));
}

HWY_INLINE Floats soft_cap(Floats x, float cap) {
  if (cap == Activation::kUnbounded) return x;
  const auto is_nan = hn::IsNaN(x);
  const Floats ratio = hn::IfThenZeroElse(is_nan, hn::Div(x, splat(cap)));
  return hn::IfThenElse(is_nan, x, hn::Mul(splat(cap), hn::Tanh(kFloats, ratio)));
}

HWY_INLINE Floats activated(const Activation& activation, Floats gate, Floats up) {
  using Kind = Activation::Kind;
  switch (activation.kind) {
    case Kind::swiglu:
      return hn::Mul(silu(gate), up);
    case Kind::clamped_swiglu: {
      const Floats capped = at_most(gate, activation.limit);
      return hn::Mul(hn::Mul(capped, sigmoid(hn::Mul(splat(activation.alpha), capped))),
                     hn::Add(clamped(up, activation.limit), splat(activation.beta)));
    }
    case Kind::step_swiglu:
      return hn::Mul(at_most(silu(gate), activation.limit), clamped(up, activation.limit));
    case Kind::geglu:
      return hn::Mul(gelu(gate), up);
    case Kind::geglu_tanh:
      return hn::Mul(gelu_tanh(gate), up);
    case Kind::situ:
      return hn::Mul(hn::Mul(soft_cap(gate, activation.gate_cap), sigmoid(gate)),
                     soft_cap(up, activation.up_cap));
    case Kind::relu2:
      return hn::Mul(at_least(up, 0), at_least(up, 0));
    case Kind::relu:
      return at_least(up, 0);
    case Kind::silu:
      return silu(up);
    case Kind::gelu:
      return gelu(up);
    case Kind::gelu_tanh:
      return gelu_tanh(up);
    case Kind::identity:
      break;
  }
  return up;
}

}  // namespace moekit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
