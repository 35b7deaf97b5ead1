#include "models/quantized/expert_source.h"

#include <fmt/core.h>

#include <numeric>

#include "layer/input_scale.h"
#include "layer/projection.h"
#include "models/quantized/integers.h"
#include "models/quantized/scales.h"

namespace moekit::models {

ExpertSource::ExpertSource(const MatrixReader& reader, const StoredMlp& mlp) : reader_(reader), mlp_(mlp) {
  for (const MatrixPlace& place : mlp.experts.front()) {
    const Scheme& scheme = schemes_.emplace_back(reader.scheme_of(place));
    StoredMatrix stored = reader.open(place);
    const Matrix matrix = scheme.read(stored, scheme);
    kinds_.push_back({matrix.format, matrix.projection.scales.dtype, stored.values().name});
  }
  if (!is_quantized(format())) return;
  for (const std::vector<MatrixPlace>& places : mlp.experts) {
    for (std::size_t matrix = 0; matrix < places.size(); ++matrix) {
      StoredMatrix stored = reader.open(places[matrix]);
      Input& input = input_of(matrix);
      input.ordered = input.ordered || !read_input_order(stored, schemes_[matrix]).empty();
      input.pre_scaled = input.pre_scaled || stored.find({"pre_quant_scale"}) != nullptr;
    }
  }
}

std::string ExpertSource::mixed_formats() const {
  const auto other = std::ranges::find_if(kinds_, [&](const Kind& kind) { return kind.format != format(); });
  if (other == kinds_.end()) return "";
  return fmt::format("'{}' is {}, but '{}' is {}", kinds_.front().tensor, name_of(format()), other->tensor,
                     name_of(other->format));
}

bool ExpertSource::transforms_inputs() const {
  return std::ranges::any_of(inputs_, [](const Input& input) { return input.ordered || input.pre_scaled; });
}

Projection ExpertSource::read_matrix(const LayerSpec& spec, std::size_t matrix) {
  StoredMatrix& stored = current_[matrix];
  const Kind& kind = kinds_[matrix];
  const auto refuse = [&](std::string_view stored_as) {
    stored.values().refuse(fmt::format("is {}, but '{}' is {}, and a layer's routed experts have one format",
                                       stored_as, kinds_.front().tensor, name_of(format())));
  };
  if (reader_.is_quantized(stored.place()) != is_quantized(kind.format)) refuse(stored.values().type);
  auto [stored_format, projection] = schemes_[matrix].read(stored, schemes_[matrix]);
  if (stored_format != format()) refuse(name_of(stored_format));
  if (projection.scales.dtype != kind.scale_type) {
    stored.scales().refuse(fmt::format("is {}, but the scales of '{}' are {}",
                                       name_of(projection.scales.dtype), kind.tensor,
                                       name_of(kind.scale_type)));
  }
  projection.bias = read_bias(stored, mlp_.biases, spec.io_type());
  return projection;
}

InputTransform ExpertSource::read_transform(const LayerSpec& spec, std::size_t first, std::size_t end) {
  Input& input = input_of(first);
  const int inputs = current_[first].inputs();
  const bool scaled = has_static_scale(spec->input_format);
  for (std::size_t matrix = first; matrix < end; ++matrix) {
    StoredMatrix& stored = current_[matrix];
    const auto order = read_input_order(stored, schemes_[matrix]);
    const auto pre_scale = read_pre_scale(stored, order);
    const float scale =
        scaled ? read_factor(stored, {"input_scale", "activation_scale"}, "input_global_scale") : 0;
    if (matrix == first) input = {input.ordered, input.pre_scaled, order, pre_scale, scale};
    if (order != input.order || pre_scale != input.pre_scale) {
      stored.values().refuse(fmt::format("has another {} than '{}', though they share their input",
                                         order != input.order ? "g_idx" : "pre_quant_scale",
                                         current_[first].values().name));
    }
    merged_input_scales_ = merged_input_scales_ || scale != input.scale;
    input.scale = std::max(input.scale, scale);
  }

  InputTransform transform;
  if (input.ordered) {
    if (input.order.empty()) {
      input.order.resize(inputs);
      std::iota(input.order.begin(), input.order.end(), 0);
    }
    transform.order = {input.order.data(), DType::int32, {1, inputs}};
  }
  if (input.pre_scaled) {
    input.pre_scale.resize(inputs, 1);
    transform.pre_scale = {input.pre_scale.data(), DType::fp32, {1, inputs}};
  }
  if (scaled) transform.scale = {&input.scale, DType::fp32, {1}};
  return transform;
}

ExpertWeights ExpertSource::read(const LayerSpec& spec, int expert) {
  current_.clear();
  for (const MatrixPlace& place : mlp_.experts.at(expert)) current_.push_back(reader_.open(place));
  const std::size_t count = current_.size();
  std::vector<Projection> projections;
  for (std::size_t matrix = 0; matrix < count; ++matrix) projections.push_back(read_matrix(spec, matrix));
  ExpertWeights weights = arrange(mlp_, projections);
  // A fused tensor may have had one scale for each half.
  if (format() == Format::fp8_tensor) weights.gate.grid = weights.up.grid = usual_grid(Format::fp8_tensor);
  weights.gate_up_input = read_transform(spec, 0, count - 1);
  weights.down_input = read_transform(spec, count - 1, count);
  return weights;
}

}  // namespace moekit::models
