#pragma once

#include <span>

#include "models/quantized/stored_mlp.h"

// Turns matrices of any format into plain ones, with their input order and pre-scale folded in.
namespace moekit::models {

struct Expanded {
  // [matrices, out, in] and [matrices, out], on the loader's device.
  Projection projection;
  // That of the first matrix.
  Format stored;
};

enum class Biases : std::uint8_t { present, absent, ignored };

// Of matrices that have one shape. Throws, naming the tensor, if a weight is too large for `type`.
Expanded expand(const MatrixReader& reader, std::span<const MatrixPlace> places, Biases biases, DType type,
                TensorLoader& loader);

ExpertWeights expand(const MatrixReader& reader, const StoredMlp& mlp, DType type, TensorLoader& loader);

}  // namespace moekit::models
