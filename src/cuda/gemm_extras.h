#pragma once

#include "cuda/gemm.h"

// What training can ask of a GEMM with plain weights, if it runs alone on a back end that offers it.
namespace moekit::cuda {

// An adapter, as further inputs: `rows` meet `gate` and `up`, which have the layout of the GEMM's own.
struct Extension {
  Matrices gate{};
  Matrices up{};
  // 0 if there is none.
  int depth = 0;
  // Sorted, and padded with zeros to a multiple of 16 bytes.
  const void* rows = nullptr;
  int stride = 0;
};

// Makes a GEMM that would write g write p, dz and the dots of a SwiGLU. The letters are those of
// training_backend.h, and the GEMM's taps hold what was saved.
struct Derivative {
  // A row's ⟨g, act(saved)⟩ comes in one part for each this many columns.
  static constexpr int kDotColumns = 128;

  // Null if there is none.
  void* dz = nullptr;
  float* dots = nullptr;
  bool interleaved = false;
};

}  // namespace moekit::cuda
