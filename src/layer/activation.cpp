#include "moekit/activation.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>

#include "layer/fail.h"

namespace moekit {
namespace {

using Kind = Activation::Kind;

// In the order of Kind.
constexpr std::array<std::string_view, 12> kKindNames = {
    "swiglu", "clamped_swiglu", "step_swiglu", "geglu", "geglu_tanh", "situ",
    "relu2",  "relu",           "silu",        "gelu",  "gelu_tanh",  "identity"};

struct Parameter {
  Kind kind;
  std::string_view name;
  float Activation::*field;
  bool required;
};

constexpr std::array kParameters = {
    Parameter{Kind::clamped_swiglu, "alpha", &Activation::alpha, false},
    Parameter{Kind::clamped_swiglu, "beta", &Activation::beta, false},
    Parameter{Kind::clamped_swiglu, "limit", &Activation::limit, false},
    Parameter{Kind::step_swiglu, "limit", &Activation::limit, true},
    Parameter{Kind::situ, "gate_cap", &Activation::gate_cap, true},
    Parameter{Kind::situ, "up_cap", &Activation::up_cap, false},
};

std::string_view name_of(Kind kind) { return kKindNames.at(static_cast<std::size_t>(kind)); }

const Parameter& find_parameter(Kind kind, std::string_view name) {
  for (const Parameter& parameter : kParameters) {
    if (parameter.kind == kind && parameter.name == name) return parameter;
  }
  fail("activation {} has no parameter '{}'", name_of(kind), name);
}

bool is_default(const Activation& activation, const Parameter& parameter) {
  return activation.*parameter.field == Activation{}.*parameter.field;
}

// Removes and returns what stands before the first `separator`.
std::string_view take_until(std::string_view& text, char separator) {
  const std::string_view head = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(text.size(), head.size() + 1));
  return head;
}

}  // namespace

Activation Activation::parse(std::string_view text) {
  const std::string_view kind_name = take_until(text, ':');
  const auto* found = std::find(kKindNames.begin(), kKindNames.end(), kind_name);
  if (found == kKindNames.end()) {
    fail("unknown activation '{}'; the activations are {}", kind_name, fmt::join(kKindNames, ", "));
  }
  Activation activation{.kind = static_cast<Kind>(found - kKindNames.begin())};
  while (!text.empty()) {
    std::string_view value = take_until(text, ',');
    const Parameter& parameter = find_parameter(activation.kind, take_until(value, '='));
    const auto [end, error] = std::from_chars(value.begin(), value.end(), activation.*parameter.field);
    if (error != std::errc{} || end != value.end()) {
      fail("activation {}: {} must be a number, got '{}'", kind_name, parameter.name, value);
    }
  }
  activation.validate();
  return activation;
}

std::vector<Kind> Activation::kinds() {
  std::vector<Kind> all(kKindNames.size());
  for (std::size_t index = 0; index < all.size(); ++index) all[index] = static_cast<Kind>(index);
  return all;
}

std::string Activation::name() const {
  std::string text(name_of(kind));
  char separator = ':';
  for (const Parameter& parameter : kParameters) {
    if (parameter.kind != kind || is_default(*this, parameter)) continue;
    text += fmt::format("{}{}={}", separator, parameter.name, this->*parameter.field);
    separator = ',';
  }
  return text;
}

void Activation::validate() const {
  for (const Parameter& parameter : kParameters) {
    if (is_default(*this, parameter)) {
      if (parameter.kind == kind && parameter.required) {
        fail("activation {0} needs {1}, as in '{0}:{1}=4'", name_of(kind), parameter.name);
      }
      continue;
    }
    find_parameter(kind, parameter.name);
    const float value = this->*parameter.field;
    const bool is_offset = parameter.field == &Activation::beta;
    if (!std::isfinite(value) || (!is_offset && value <= 0)) {
      fail("activation {}: {} must be {}, got {}", name_of(kind), parameter.name,
           is_offset ? "finite" : "positive", value);
    }
  }
}

}  // namespace moekit
