#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "moekit/quantize.h"
#include "moekit/spec.h"

namespace moekit::bench {

// How the weights lie in memory. By default a matrix is [out, in], with the gate's rows first.
struct Layout {
  bool transposed = false;
  bool interleaved = false;

  static Layout parse(std::string_view name);
  [[nodiscard]] std::string_view name() const;
  bool operator==(const Layout&) const = default;
};

// A layer as a user asks for it. What is set here overrides the model.
struct ShapeRequest {
  // A preset's name, a config.json or its folder.
  std::optional<std::string> model{};
  // Which of its layers; by default the first that has experts.
  std::optional<int> layer{};
  std::optional<std::int64_t> experts{};
  std::optional<std::int64_t> top_k{};
  std::optional<std::int64_t> hidden{};
  std::optional<std::int64_t> inter{};
  std::optional<std::string> activation{};
  std::optional<std::string> format{};
  // These four are for quantised formats. A group size is a number of inputs, or "row".
  std::optional<std::string> input_format{};
  std::optional<std::string> io_type{};
  std::optional<std::string> group_size{};
  bool zero_points = false;
  std::string layout = "default";
  bool bias = false;
  std::int64_t tp = 1;
  std::int64_t ep = 1;
  // Cuts the layer as Shard does, so that the first rank may hold more than the others.
  bool may_be_uneven = false;
};

// The routed experts that the first rank holds.
struct Shape {
  LayerSpec spec;
  // The ids that tokens choose among, on all ranks.
  int routed_ids = 0;
  Layout layout{};
  bool bias = false;
  // For int8 and int4, where the group size is never 0.
  QuantizeOptions groups{};
  // Where it came from. `model` is empty if only sizes were given.
  std::string model{};
  // The scheme that the model's config names, if the spec's format is not that scheme's.
  std::string quantization{};
  int tp = 1;
  int ep = 1;
  // Before any cut. Only `resolve` sets it.
  int whole_inter = 0;

  [[nodiscard]] int whole_experts() const { return routed_ids - spec->identity_ids.count; }
  // With the spec of all ranks together.
  [[nodiscard]] Shape whole() const;
  // The rows of an expert's first matrix: those of the gate and of the up projection.
  [[nodiscard]] std::int64_t first_rows() const;
  // What a call reads of an expert that it touches: values, scales, zero points and biases.
  [[nodiscard]] std::int64_t expert_bytes() const;
  [[nodiscard]] std::string describe() const;
};

// Throws InvalidInput if the request is incomplete or contradicts itself.
Shape resolve(const ShapeRequest& given);

}  // namespace moekit::bench
