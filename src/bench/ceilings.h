#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>

#include "bench/environment.h"
#include "moekit/spec.h"

namespace moekit::bench {

// The fastest that a device was seen to read and to multiply.
struct Ceilings {
  std::optional<double> read_gb_per_s{};
  // By the name of the type that is multiplied.
  std::map<std::string, double> tflops{};
  // Why some that the run needs are absent. Empty if none is.
  std::string missing{};

  // As "reads 3180 GB/s, 715 TFLOP/s in bf16".
  [[nodiscard]] std::string describe() const;
};

// The type whose GEMM rate bounds a layer on this hardware, whatever the kernel makes of it.
DType gemm_type_for(const LayerSpec& spec, const Hardware& hardware);

// Adds to `known` the bandwidth and the rates of `types`, unless it has them. Each takes about 0.1 s.
Ceilings measure_ceilings(const Hardware& hardware, std::span<const DType> types, Ceilings known);

}  // namespace moekit::bench
