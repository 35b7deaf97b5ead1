#pragma once

#include <array>

#include "cuda/block_pass.h"
#include "cuda/gemm_extras.h"
#include "cuda/input_pass.h"
#include "cuda/stripes.h"
#include "cuda/token_tiles.h"
#include "layer/backend.h"

namespace moekit::cuda {

// The work of one chunk between its sort and its combine. Each pass prepares the input of its GEMM.
struct LayerGemms {
  std::array<InputPass, 2> passes{};
  std::array<Gemm, 2> gemms{};
  Slots slots{};
  // For a kernel that combines.
  const Batch* batch = nullptr;
  // Only the capacity is set if the kernel sorts for itself.
  TokenTiles tiles{};
  // Each slot's sorted row, or −1. Null if the kernel sorts for itself.
  const int* positions = nullptr;
  Stripes stripes{};
  // The mean rows of an expert that has any.
  double rows_per_expert = 0;
  // Only for back ends that take extensions.
  bool skips_second = false;
  Extension extension{};
  Derivative derivative{};
};

inline bool reshapes(const InputTransform& transform) {
  return transform.order.given() || transform.pre_scale.given();
}

// What a training pass wants of a run, in sorted rows.
struct Taps {
  SumTaps sums{};
  // Optional: [slots, inter], to hold the activations in place of the workspace.
  void* intermediate = nullptr;
  // Leaves y as it is.
  bool skips_combine = false;
  // A back end that takes extensions can run up to the end of GEMM 1, and the rest in a second call.
  enum class Half : std::uint8_t { both, first, second };
  Half half = Half::both;
  // Of that half's GEMM.
  Extension extension{};
};

// What all GPU back ends do alike: lay out the workspace, sort, and combine. Each adds its GEMM kernels.
class GpuExecutor : public Executor {
 public:
  GpuExecutor(const LayerSpec& spec, Device device, std::int64_t chunk_tokens);

  [[nodiscard]] std::size_t workspace_bytes(std::int64_t tokens) const final;
  void run(int tactic, const ExpertWeights& weights, const Batch& batch,
           const Execution& execution) const final {
    run_tapped(tactic, weights, batch, {}, execution);
  }
  // Whether the kernels serve Taps, in the rows of `sort_slots`.
  [[nodiscard]] virtual bool has_taps() const { return false; }
  [[nodiscard]] virtual bool takes_extensions() const { return false; }
  [[nodiscard]] virtual bool takes_derivative(int /*tactic*/, WeightLayout /*layout*/) const { return false; }
  void run_tapped(int tactic, const ExpertWeights& weights, const Batch& batch, const Taps& taps,
                  const Execution& execution) const;

  struct Tiling {
    // The most sorted rows in one tile: a multiple of kTileRowStep.
    int tile_rows = 0;
    // Up to this many slots, the kernel sorts for itself.
    int own_sort_slots = 0;
    // An expert's rows are cut at multiples of this.
    int tile_step = kTileRowStep;
  };

  // Whether `multiply` writes y itself, so that no combine follows. It must then have no taps.
  [[nodiscard]] virtual bool combines(int /*tactic*/) const { return false; }
  // Whether `multiply` follows LayerGemms::stripes, and leaves the combine room to run beside it.
  [[nodiscard]] virtual bool takes_stripes(int /*tactic*/, const ExpertWeights& /*weights*/,
                                           const Batch& /*batch*/) const {
    return false;
  }
  // What the sort must do in place of the first pass, which `multiply` then leaves out.
  [[nodiscard]] virtual BlockPass block_pass(int /*tactic*/, const LayerGemms& /*work*/) const { return {}; }
  // Optional: see sort_slots.
  [[nodiscard]] virtual unsigned* sort_counters() const { return nullptr; }
  [[nodiscard]] virtual Tiling tiling(int tactic, const ExpertWeights& weights) const = 0;
  // With plain weights, the first GEMM may have no width. The second then runs alone, and may gather tokens.
  virtual void multiply(int tactic, const ExpertWeights& weights, const LayerGemms& work,
                        void* stream) const = 0;

 protected:
  [[nodiscard]] const LayerSpec& spec() const { return spec_; }
  // The mean rows of an expert that has any, if tokens choose their experts evenly.
  [[nodiscard]] double rows_per_expert(const Batch& batch) const;

 private:
  LayerSpec spec_;
  int device_index_;
};

// Launches each pass and each GEMM on its own, the GEMMs through multiply_one(BlockGemm).
template <typename Multiply>
void launch_in_turn(const LayerGemms& work, void* stream, Multiply multiply_one) {
  for (int index = work.gemms[0].width == 0 ? 1 : 0; index < 2; ++index) {
    run_input_pass(work.passes.at(index), work.slots, work.tiles, stream);
    multiply_one({.gemm = work.gemms.at(index), .slots = work.slots, .tiles = work.tiles});
  }
}

}  // namespace moekit::cuda
