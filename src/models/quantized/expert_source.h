#pragma once

#include <array>
#include <string>
#include <vector>

#include "models/quantized/stored_mlp.h"
#include "moekit/spec.h"

namespace moekit::models {

// Gives a StoredMlp one expert at a time, as QuantizedExperts wants it.
class ExpertSource {
 public:
  ExpertSource(const MatrixReader& reader, const StoredMlp& mlp);

  // Of the first expert's first matrix.
  [[nodiscard]] Format format() const { return kinds_.front().format; }
  // Why one kernel cannot read all the first expert's matrices. Empty if it can.
  [[nodiscard]] std::string mixed_formats() const;
  // What the config asks for.
  [[nodiscard]] const InputScheme& input() const { return schemes_.front().input; }
  [[nodiscard]] bool transforms_inputs() const;
  // Whether any expert read so far has different input scales for gate and up. It got the larger.
  [[nodiscard]] bool merged_input_scales() const { return merged_input_scales_; }

  // The result lasts until the next call. Throws, naming the tensor, if the expert is not stored as the
  // first.
  ExpertWeights read(const LayerSpec& spec, int expert);

 private:
  // What must be the same in all experts.
  struct Kind {
    Format format;
    DType scale_type;
    std::string tensor;
  };

  // One GEMM's input. If any expert has an order or a pre-scale, all get one.
  struct Input {
    bool ordered = false;
    bool pre_scaled = false;
    std::vector<std::int32_t> order{};
    std::vector<float> pre_scale{};
    float scale = 0;
  };

  Input& input_of(std::size_t matrix) { return inputs_.at(matrix + 1 == schemes_.size() ? 1 : 0); }
  Projection read_matrix(const LayerSpec& spec, std::size_t matrix);
  InputTransform read_transform(const LayerSpec& spec, std::size_t first, std::size_t end);

  const MatrixReader& reader_;
  const StoredMlp& mlp_;
  // These have an entry for each matrix of an expert.
  std::vector<Scheme> schemes_;
  std::vector<Kind> kinds_;
  std::vector<StoredMatrix> current_;
  std::array<Input, 2> inputs_;
  bool merged_input_scales_ = false;
};

}  // namespace moekit::models
