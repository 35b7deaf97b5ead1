#pragma once

#include <optional>
#include <vector>

#include "models/quantized/scheme.h"
#include "models/quantized/stored_matrix.h"

namespace moekit::models {

// The matrices of the routed experts, or of the shared one, quantised or not.
struct StoredMlp {
  // For each expert: gate, up and down; or the fused gate and up, and down; or up and down.
  std::vector<std::vector<MatrixPlace>> experts;
  // Set if gate and up are fused.
  std::optional<GateUpOrder> fused{};
  bool biases = false;
};

// Reads matrices by the scheme that a config gives each.
class MatrixReader {
 public:
  // `quantization` is null for a checkpoint that has none.
  MatrixReader(const TensorStore& store, const Quantization* quantization)
      : store_(store), quantization_(quantization) {}

  [[nodiscard]] StoredMatrix open(const MatrixPlace& place) const { return {store_, place}; }
  [[nodiscard]] bool is_quantized(const MatrixPlace& place) const;
  // Whether any of its matrices is.
  [[nodiscard]] bool is_quantized(const StoredMlp& mlp) const;
  // Throws Unsupported if the config gives it a scheme that cannot be read, which its tensors may not show.
  void require_known_scheme(const MatrixPlace& place) const;
  // For a plain matrix, one that reads it as it is.
  [[nodiscard]] Scheme scheme_of(const MatrixPlace& place) const;

 private:
  const TensorStore& store_;
  const Quantization* quantization_;
};

// As [1, outputs] in `type`, if one is `expected`. Otherwise there must be none, or one of zeros, which some
// GPTQ tools add to every module.
TensorView read_bias(StoredMatrix& stored, bool expected, DType type);

// AWQ's `pre_quant_scale` in fp32, for the inputs in `order`, which may be empty. Empty if there is none.
std::vector<float> read_pre_scale(StoredMatrix& stored, const std::vector<std::int32_t>& order);

// From one expert's projections, in the order of StoredMlp::experts.
ExpertWeights arrange(const StoredMlp& mlp, const std::vector<Projection>& projections);

}  // namespace moekit::models
