#pragma once

#include "cuda/gemm.h"
#include "cuda/token_tiles.h"
#include "layer/backend.h"

namespace moekit::cuda {

// The two GEMMs of one chunk.
struct LayerGemms {
  Gemm first;
  Gemm second;
  Slots slots;
  // Only the capacity is set if the kernel sorts for itself.
  TokenTiles tiles;
};

// What all GPU back ends do alike: lay out the workspace, sort, and combine. Each adds its GEMM kernels.
class GpuExecutor : public Executor {
 public:
  GpuExecutor(const LayerSpec& spec, Device device) : spec_(spec), device_index_(device.index) {}

  [[nodiscard]] std::size_t workspace_bytes(std::int64_t tokens) const final;
  void run(int tactic, const ExpertWeights& weights, const Batch& batch,
           const Execution& execution) const final;

 protected:
  [[nodiscard]] const LayerSpec& spec() const { return spec_; }
  // The mean rows of an expert that has any, if tokens choose their experts evenly.
  [[nodiscard]] double rows_per_expert(const Batch& batch) const;

 private:
  // The most sorted rows in one tile: a multiple of kTileRowStep.
  [[nodiscard]] virtual int tile_rows(int tactic) const = 0;
  [[nodiscard]] virtual bool sorts_for_itself(int /*tactic*/, int /*slots*/) const { return false; }
  virtual void multiply(int tactic, const LayerGemms& gemms, void* stream) const = 0;

  LayerSpec spec_;
  int device_index_;
};

template <typename Shapes>
std::vector<std::string> names_of(const Shapes& shapes) {
  std::vector<std::string> names;
  names.reserve(shapes.size());
  for (const auto& shape : shapes) names.emplace_back(shape.name);
  return names;
}

}  // namespace moekit::cuda
