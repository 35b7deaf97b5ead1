#include "cuda/stripes.h"

#include <algorithm>

#include "layer/integer.h"

namespace moekit::cuda {
namespace {

// A multiple of every tile's weight rows, and of the columns that a warp combines.
constexpr int kColumnStep = 256;

}  // namespace

// The shares of L2 are those that did best on an H100.
int stripe_columns(const LayerSpec& spec, double rows, std::size_t l2_bytes) {
  const double column_share = rows * size_of(spec.io_type()) / static_cast<double>(l2_bytes);
  // Fewer rows than this stay in L2 anyway.
  if (column_share * spec->hidden < 0.2) return 0;
  const int steps = std::max(static_cast<int>(0.11 / column_share) / kColumnStep,
                             ceil_div(spec->hidden, kMostStripes * kColumnStep));
  const int columns = steps * kColumnStep;
  // Each stripe reads all of GEMM 2's input again.
  return columns < spec->hidden && column_share * (columns + spec->inter) <= 0.42 ? columns : 0;
}

}  // namespace moekit::cuda
