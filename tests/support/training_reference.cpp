#include "support/training_reference.h"

#include <cmath>
#include <numeric>
#include <span>

#include "layer/reference.h"
#include "layer/reference_codes.h"
#include "layer/reference_inputs.h"

namespace moekit::test {
namespace {

using Vector = std::vector<double>;
using Span = std::span<const double>;

// An empty vector stands for zeros.
Vector operator+(Vector sum, Span term) {
  sum.resize(std::max(sum.size(), term.size()));
  for (std::size_t index = 0; index < term.size(); ++index) sum[index] += term[index];
  return sum;
}

Vector scaled(double factor, Span values) {
  Vector result(values.begin(), values.end());
  for (double& value : result) value *= factor;
  return result;
}

double dot(Span left, Span right) { return std::inner_product(left.begin(), left.end(), right.begin(), 0.0); }

void add_to(std::span<double> sum, double factor, Span term) {
  for (std::size_t index = 0; index < sum.size(); ++index) sum[index] += factor * term[index];
}

// matrix·inputs
Vector forward_through(Span matrix, Span inputs) {
  Vector outputs;
  for (std::size_t first = 0; first < matrix.size(); first += inputs.size())
    outputs.push_back(dot(inputs, matrix.subspan(first, inputs.size())));
  return outputs;
}

// outputs·matrix
Vector back_through(Span matrix, Span outputs) {
  if (matrix.empty()) return {};
  Vector inputs(matrix.size() / outputs.size());
  for (std::size_t row = 0; row < outputs.size(); ++row)
    add_to(inputs, outputs[row], matrix.subspan(row * inputs.size()));
  return inputs;
}

void add_outer_product(std::span<double> matrix, Span left, Span right) {
  for (std::size_t row = 0; row < left.size() && !matrix.empty(); ++row)
    add_to(matrix.subspan(row * right.size(), right.size()), left[row], right);
}

// A second-order difference, taken towards zero, and at zero from below: the side that PyTorch takes at a
// kink.
template <typename Function>
double slope_of(const Function& function, double at) {
  const double step = at == 0 ? -1e-7 : -1e-6 * at;
  return (4 * function(at + step) - function(at + 2 * step) - 3 * function(at)) / (2 * step);
}

class Reference {
 public:
  Reference(const TrainingData& data, const Values& values, Rounding rounding)
      : data_(data), spec_(data.layer.spec()), values_(values), rounding_(rounding) {}

  Passes run() {
    const std::size_t hidden = spec_->hidden;
    const Vector ids = elements_of(data_.layer.topk_ids.view);
    const Vector y_gradient = elements_of(data_.y_gradient.view);
    passes_.y = Vector(y_gradient.size()) + elements_of(data_.layer.addend.view);
    passes_.y_slack.resize(y_gradient.size() / hidden);
    for (int part = 0; part < kParts; ++part) passes_.gradients[part].resize(values_[part].size());
    for (std::size_t slot = 0; slot < ids.size(); ++slot) {
      const std::size_t first = slot / spec_->top_k * hidden;
      const Slot view{.x = Span(values_[kX]).subspan(first, hidden),
                      .y_gradient = Span(y_gradient).subspan(first, hidden),
                      .weight = values_[kTopkWeights][slot],
                      .y = std::span(passes_.y).subspan(first, hidden),
                      .y_slack = passes_.y_slack[slot / spec_->top_k],
                      .x_gradient = std::span(passes_.gradients[kX]).subspan(first, hidden),
                      .weight_gradient = passes_.gradients[kTopkWeights][slot]};
      const auto in = [&](IdRange range) {
        return ids[slot] >= range.first && ids[slot] - range.first < range.count;
      };
      if (in(spec_->identity_ids)) pass_identity(view);
      if (!in({spec_->first_expert, spec_->experts})) continue;
      expert_ = static_cast<int>(ids[slot]) - spec_->first_expert;
      pass_expert(view);
    }
    passes_.y = round(passes_.y);
    for (int part = 0; part < kParts; ++part) {
      const DType type = part == kTopkWeights ? data_.setup.call.topk_weight_type : spec_.io_type();
      passes_.gradients[part] = round(passes_.gradients[part], type);
    }
    return passes_;
  }

 private:
  struct Slot {
    Span x;
    Span y_gradient;
    double weight;
    std::span<double> y;
    double& y_slack;
    std::span<double> x_gradient;
    double& weight_gradient;
  };

  static void pass_identity(const Slot& slot) {
    add_to(slot.y, slot.weight, slot.x);
    add_to(slot.x_gradient, slot.weight, slot.y_gradient);
    slot.weight_gradient = dot(slot.x, slot.y_gradient);
  }

  void pass_expert(const Slot& slot) {
    const double f = spec_->weight_on_input ? slot.weight : 1;
    const double h = spec_->weight_on_input ? 1 : slot.weight;
    const ExpertWeights weights = slice_experts(data_.layer.unpacked_weights(), expert_, 1);
    const Span x = slot.x;
    const Span dy = slot.y_gradient;

    const Vector t1 = round(scaled(kGateUpScale, forward_through(of(kGateUpA), x)));
    const Vector x_read = as_read(weights.gate_up_input, x);
    const auto shift = [&](Part b, Part bias) {
      return Vector(spec_->inter) +
             scaled(f, round_from(Rounding::forward_term, forward_through(of(b), t1))) + of(bias);
    };
    const Vector gate_shift = shift(kGateB, kGateBias);
    const Vector up_shift = shift(kUpB, kUpBias);
    const Vector gate = gate_shift + scaled(f, forward_through(of(kGate), x_read));
    const Vector up = up_shift + scaled(f, forward_through(of(kUp), x_read));
    slot.y_slack += std::abs(h) * slack_of(weights, x, f, gate_shift, up_shift);
    const Vector a = round(activate(gate, up));
    const Vector t2 = round(scaled(kDownScale, forward_through(of(kDownA), a)));
    add_to(slot.y, h,
           round(forward_through(of(kDown), as_read(weights.down_input, a)) +
                 forward_through(of(kDownB), t2) + of(kDownBias)));

    const Vector saved_gate = round(gate);
    const Vector saved_up = round(up);
    const Vector d2 = round(scaled(kDownScale, back_through(of(kDownB), dy)));
    const Vector g = round_from(Rounding::g, round_from(Rounding::backward_sum, back_through(of(kDown), dy)) +
                                                 back_through(of(kDownA), d2));
    Vector d_gate(g.size());
    Vector d_up(g.size());
    for (std::size_t index = 0; index < g.size(); ++index) {
      const auto by_gate = [&](double v) {
        return reference::activate(spec_->activation, v, saved_up[index]);
      };
      const auto by_up = [&](double v) {
        return reference::activate(spec_->activation, saved_gate[index], v);
      };
      d_gate[index] = h * g[index] * slope_of(by_gate, saved_gate[index]);
      d_up[index] = h * g[index] * slope_of(by_up, saved_up[index]);
    }
    d_gate = round(d_gate);
    d_up = round(d_up);
    const Vector d1 =
        round(scaled(kGateUpScale, back_through(of(kGateB), d_gate) + back_through(of(kUpB), d_up)));
    const Vector u =
        round(back_through(of(kGate), d_gate) + back_through(of(kUp), d_up) + back_through(of(kGateUpA), d1));
    add_to(slot.x_gradient, f, u);
    const Vector inner = activate(saved_gate, saved_up);
    slot.weight_gradient = spec_->weight_on_input ? dot(u, x) : dot(g, inner) + dot(of(kDownBias), dy);

    const Vector p = round(scaled(h, inner));
    add_outer_product(gradient_of(kDown), dy, p);
    add_to(gradient_of(kDownBias), h, dy);
    add_outer_product(gradient_of(kDownB), dy, round(scaled(kDownScale, forward_through(of(kDownA), p))));
    add_outer_product(gradient_of(kDownA), d2, p);
    const auto add_half = [&](const Vector& dz, Part matrix, Part b, Part bias) {
      const Vector q = round(scaled(f, dz));
      add_outer_product(gradient_of(matrix), q, x);
      add_to(gradient_of(bias), 1, dz);
      add_outer_product(gradient_of(b), q, t1);
    };
    add_half(d_gate, kGate, kGateB, kGateBias);
    add_half(d_up, kUp, kUpB, kUpBias);
    add_outer_product(gradient_of(kGateUpA), round(scaled(f, d1)), x);
  }

  [[nodiscard]] Vector activate(const Vector& gate, Vector up) const {
    for (std::size_t index = 0; index < up.size(); ++index)
      up[index] = reference::activate(spec_->activation, gate[index], up[index]);
    return up;
  }

  // A row as the projection's own weights meet it.
  [[nodiscard]] Vector as_read(const InputTransform& transform, Span row) const {
    const auto width = std::ssize(row);
    return reference::quantized(spec_, transform, reference::transformed(spec_, transform, row, width),
                                width);
  }

  // To the inference reference, an adapter's term is part of the bias.
  [[nodiscard]] double slack_of(ExpertWeights weights, Span x, double factor, Span gate_shift,
                                Span up_shift) const {
    if (spec_->input_format == InputFormat::plain) return 0;
    const std::vector<float> gate_bias(gate_shift.begin(), gate_shift.end());
    const std::vector<float> up_bias(up_shift.begin(), up_shift.end());
    weights.gate.bias = {gate_bias.data(), DType::fp32, {1, spec_->inter}};
    weights.up.bias = {up_bias.data(), DType::fp32, {1, spec_->inter}};
    return reference::apply_expert(spec_, weights, x, {&factor, 1}).slack[0];
  }

  [[nodiscard]] Vector round_from(Rounding least, const Vector& values) const {
    return rounding_ >= least ? round(values) : values;
  }

  [[nodiscard]] Vector round(Vector values, std::optional<DType> type = {}) const {
    if (rounding_ == Rounding::none) return values;
    for (double& value : values) value = reference::rounded(value, type.value_or(spec_.io_type()));
    return values;
  }

  template <typename Element>
  [[nodiscard]] std::span<Element> of_expert(std::span<Element> all) const {
    const std::size_t size = all.size() / spec_->experts;
    return all.subspan(expert_ * size, size);
  }
  [[nodiscard]] Span of(Part part) const { return of_expert<const double>(values_[part]); }
  std::span<double> gradient_of(Part part) { return of_expert<double>(passes_.gradients[part]); }

  const TrainingData& data_;
  LayerSpec spec_;
  const Values& values_;
  Rounding rounding_;
  Passes passes_;
  int expert_ = 0;
};

}  // namespace

Values values_of(const TrainingData& data) {
  const LayerFields& layer = data.setup.call.layer;
  const PerPart<TensorView> parts = data.parts();
  Values values;
  for (int part = 0; part < kParts; ++part) {
    if (is_float(parts[part].dtype)) {
      values[part] = elements_of(parts[part]);
      continue;
    }
    Vector row(part == kDown ? layer.inter : layer.hidden);
    for (int expert = 0; expert < layer.experts; ++expert) {
      const ExpertWeights one = slice_experts(data.layer.unpacked_weights(), expert, 1);
      const Projection& projection = part == kGate ? one.gate : part == kUp ? one.up : one.down;
      for (std::int64_t index = 0; index < projection.weight.shape[1]; ++index) {
        reference::decode_row(layer.format, projection, index, row);
        values[part].insert(values[part].end(), row.begin(), row.end());
      }
    }
  }
  return values;
}

Passes reference_passes(const TrainingData& data, const Values& values, Rounding rounding) {
  return Reference(data, values, rounding).run();
}

}  // namespace moekit::test
