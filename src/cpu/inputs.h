#pragma once

#include <array>
#include <cstdint>

#include "cpu/input_kernels.h"
#include "cpu/product.h"
#include "moekit/format.h"
#include "moekit/weights.h"

namespace moekit::cpu {

// Reads rows of tokens as one expert's GEMM sees them: through its InputTransform, then the InputFormat.
// A product calls it as it packs its tokens, so the quantised rows are never stored.
class InputReader {
 public:
  // Every input format's groups divide this.
  static constexpr int kAlignment = 128;

  struct Rule {
    InputFormat format;
    const InputTransform& transform;
    std::int64_t expert;
    std::int64_t inputs;
  };

  InputReader(Target target, const Rule& rule, const TokenRows& tokens);

  // Whether a reader would give anything but the rows as they are.
  static bool is_needed(InputFormat format, const InputTransform& transform) {
    return format != InputFormat::plain || transform.order.given() || transform.pre_scale.given();
  }

  // `to` is aligned to 64 bytes, and its last vector is filled with zeros. Unless the format is plain,
  // `first` is a multiple of kAlignment, and so is `count` before the end of the row.
  void read(int token, std::int64_t first, int count, float* to) const;

 private:
  static constexpr int kPiece = 256;

  void read_transformed(int token, std::int64_t first, int count, float* to) const;
  [[nodiscard]] float largest_in_row(int token) const;

  const InputKernels& kernels_;
  Rule rule_;
  const TokenRows& tokens_;
  float static_scale_;
  // For the formats that have one scale for a row.
  std::array<float, kMaxProductTokens> row_scales_;
};

}  // namespace moekit::cpu
