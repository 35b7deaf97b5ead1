#pragma once

#include <cstdint>
#include <limits>
#include <string>
#include <string_view>
#include <vector>

namespace moekit {

// What stands between the two GEMMs: a function of the gate's sum g and the up projection's sum u.
struct Activation {
  enum class Kind : std::uint8_t {
    swiglu,          // silu(g)·u
    clamped_swiglu,  // g'·σ(alpha·g')·(u' + beta), where g' = min(g, limit), u' = clamp(u, ±limit)
    step_swiglu,     // min(silu(g), limit)·clamp(u, ±limit)
    geglu,           // gelu(g)·u, with erf
    geglu_tanh,
    situ,  // gate_cap·tanh(g/gate_cap)·σ(g) · up_cap·tanh(u/up_cap); an infinite up_cap leaves u
    // From here on there is no gate projection.
    relu2,
    relu,
    silu,
    gelu,
    gelu_tanh,
    identity,
  };
  static constexpr float kUnbounded = std::numeric_limits<float>::infinity();

  Kind kind = Kind::swiglu;
  float alpha = 1;
  float beta = 0;
  float limit = kUnbounded;
  float gate_cap = kUnbounded;
  float up_cap = kUnbounded;

  // Reads a kind's name, then any parameters: "relu2", "clamped_swiglu:alpha=1.702,beta=1,limit=7".
  static Activation parse(std::string_view text);
  static std::vector<Kind> kinds();

  // The form that `parse` reads.
  [[nodiscard]] std::string name() const;
  [[nodiscard]] constexpr bool gated() const { return kind < Kind::relu2; }
  // Throws unless the kind has the parameters that it needs, and no others.
  void validate() const;
  bool operator==(const Activation&) const = default;
};

}  // namespace moekit
