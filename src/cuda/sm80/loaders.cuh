#pragma once

#include "cuda/async_copy.cuh"
#include "cuda/epilogue.cuh"
#include "cuda/packed_layout.h"
#include "cuda/sm80/gemm.h"

// One thread's part in copying a stage's operands. What lies outside a matrix arrives as zeros.
namespace moekit::cuda::sm80 {

inline constexpr int kThreads = 128;
inline constexpr int kLinesPerPass = kThreads / kLineChunks;

__device__ inline int own_line() { return threadIdx.x / kLineChunks; }
__device__ inline int own_chunk() { return threadIdx.x % kLineChunks; }

// Hides how a value came about, or the compiler would work it out again at each use.
__device__ inline int kept(int value) {
  asm("" : "+r"(value));
  return value;
}
template <typename T>
__device__ T* kept(T* pointer) {
  asm("" : "+l"(pointer));
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

// 16- and 8-bit weights. A line is part of one row or, if they are transposed, 64 rows of one input.
template <typename Tile>
class LineLoader {
 public:
  __device__ LineLoader(const Gemm& gemm, int expert, int weight_tile) : depth_(gemm.depth) {
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const int tile_row =
          Tile::kTransposed ? part * 64 + own_chunk() * kChunkElements : part * kHalfRows + own_line();
      const int half = tile_row / kHalfRows;
      const Matrices& matrices = gemm.matrices_of_half(half);
      const int row = gemm.first_row_of_half(weight_tile, half, kHalfRows) + tile_row % kHalfRows;
      line_stride_[part] = Tile::kTransposed ? matrices.input_stride : matrices.output_stride;
      rows_left_[part] = kept(gemm.loaded_rows() - row);
      weights_[part] = static_cast<const Element*>(matrices.weight) + expert * matrices.expert_stride +
                       (Tile::kTransposed ? own_line() * line_stride_[part] + row
                                          : row * line_stride_[part] + own_chunk() * kChunkElements);
      weights_[part] = kept(weights_[part]);
    }
  }

  __device__ void load(int step, std::uint32_t stage) const {
    constexpr int kLineDepth = kLineChunks * kChunkElements;
    constexpr int kPasses = Tile::kRows / kLinesPerPass;
#pragma unroll
    for (int pass = 0; pass < Tile::kStageDepth / kLineDepth * kPasses; ++pass) {
      const int first_input = step * Tile::kStageDepth + pass / kPasses * kLineDepth;
      const int part = pass % kPasses * kLinesPerPass / kPartLines;
      const int lines = pass % kPasses * kLinesPerPass % kPartLines;
      const std::uint32_t target =
          stage + swizzled(own_line(), own_chunk()) + pass * kLinesPerPass * kLineBytes;
      if constexpr (Tile::kTransposed) {
        copy_chunk(target, weights_[part] + (first_input + lines) * line_stride_[part],
                   rows_left_[part] > 0 && first_input + lines + own_line() < depth_);
      } else {
        copy_chunk(target, kept(weights_[part] + first_input) + lines * line_stride_[part],
                   lines < rows_left_[part] && first_input + own_chunk() * kChunkElements < depth_);
      }
    }
  }

 private:
  using Element = std::conditional_t<Tile::kBits == 16, std::uint16_t, std::uint8_t>;
  static constexpr int kChunkElements = kChunkBytes / sizeof(Element);
  static constexpr int kHalfRows = Tile::kRows / 2;
  // A part is a run of lines that this thread reads from one matrix.
  static constexpr int kPartLines = Tile::kTransposed ? 64 : kHalfRows;
  static constexpr int kParts = Tile::kRows / kPartLines;

  const Element* weights_[kParts];
  std::int64_t line_stride_[kParts];
  int rows_left_[kParts];
  int depth_;
};

// 4-bit weights. The records of each 32 rows are one run of bytes.
template <typename Tile>
class RecordLoader {
 public:
  __device__ RecordLoader(const Gemm& gemm, int expert, int weight_tile) {
    constexpr int kHalfRows = Tile::kRows / 2;
    const int half = run() * kRecordRows / kHalfRows;
    const Matrices& matrices = gemm.matrices_of_half(half);
    const int row = gemm.first_row_of_half(weight_tile, half, kHalfRows) + run() * kRecordRows % kHalfRows;
    const int row_bytes = ceil_div(gemm.depth, kRecordDepth) * Tile::kRecordBytes;
    records_ = static_cast<const unsigned char*>(matrices.weight) + expert * matrices.expert_stride +
               std::int64_t{row / kRecordRows} * row_bytes;
    bytes_ = row < gemm.width ? row_bytes : 0;
  }

  __device__ void load(int step, std::uint32_t stage) const {
    constexpr int kRunBytes = Tile::kSlabs * Tile::kRecordBytes;
#pragma unroll
    for (int first = 0; first < kRunBytes; first += kRunThreads * kChunkBytes) {
      const int offset = first + threadIdx.x % kRunThreads * kChunkBytes;
      if (offset >= kRunBytes) break;
      copy_chunk(stage + run() * kRunBytes + offset, records_ + step * kRunBytes + offset,
                 step * kRunBytes + offset < bytes_);
    }
  }

 private:
  static constexpr int kRunThreads = kThreads / (Tile::kRows / kRecordRows);
  static __device__ int run() { return threadIdx.x / kRunThreads; }

  const unsigned char* records_;
  int bytes_;
};

template <typename Tile>
class TokenLoader {
 public:
  __device__ TokenLoader(const Gemm& gemm, const TileRows& rows)
      : gemm_(gemm), lines_left_(rows.tile.rows - own_line()) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int row = rows.input_row(gemm, min(pass * kLinesPerPass + own_line(), rows.tile.rows - 1));
      if constexpr (Tile::kQuantized) {
        rows_[pass] = row;
      } else {
        rows_[pass] = kept(static_cast<const std::uint16_t*>(gemm.input) + row * gemm.input_stride);
      }
    }
  }

  // Lines past the tile's last token keep old values, which reach only sums that are never stored.
  __device__ void load(int step, std::uint32_t slabs) const {
    const int first_input = step * Tile::kStageDepth + own_chunk() * kChunkBytes / 2;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const std::uint16_t* source = address(pass, first_input);
#pragma unroll
      for (int slab = 0; slab < Tile::kSlabs; ++slab) {
        if (pass * kLinesPerPass >= lines_left_) continue;
        copy_chunk(
            slabs + swizzled(own_line(), own_chunk()) + (slab * kPasses + pass) * kLinesPerPass * kLineBytes,
            source + slab * kSlabDepth, first_input + slab * kSlabDepth < gemm_.depth);
      }
    }
  }

 private:
  static constexpr int kPasses = Tile::kTokens / kLinesPerPass;

  [[nodiscard]] __device__ const std::uint16_t* address(int pass, int input) const {
    if constexpr (Tile::kQuantized) {
      return static_cast<const std::uint16_t*>(row_address(
          static_cast<const std::uint16_t*>(gemm_.input) + input, rows_[pass], 2 * gemm_.input_stride));
    } else {
      return rows_[pass] + input;
    }
  }

  const Gemm& gemm_;
  // Beside quantised weights there are registers only for the rows' numbers.
  std::conditional_t<Tile::kQuantized, std::uint32_t, const std::uint16_t*> rows_[kPasses];
  int lines_left_;
};

// Each stage's scales of the tile's tokens, for each 128 inputs. Tokens that have none get ones.
template <typename Tile>
class ScaleLoader {
 public:
  __device__ ScaleLoader(const Gemm& gemm, const TileRows& rows, unsigned char* stages)
      : row_(gemm.input_scales != nullptr && threadIdx.x < rows.tile.rows ? rows.input_row(gemm, threadIdx.x)
                                                                          : -1) {
    if (row_ >= 0 || threadIdx.x >= Tile::kTokens) return;
#pragma unroll 1
    for (int stage = 0; stage < Tile::stages_for(gemm.depth); ++stage) {
      auto* scales = reinterpret_cast<float*>(stages + stage * Tile::kStageBytes + Tile::kScalesOffset);
#pragma unroll
      for (int block = 0; block < Tile::kScaleBlocks; ++block)
        scales[block * Tile::kTokens + threadIdx.x] = 1;
    }
  }

  __device__ void load(const Gemm& gemm, int step, std::uint32_t scales) const {
#pragma unroll
    for (int block = 0; block < Tile::kScaleBlocks; ++block) {
      if (row_ < 0) break;
      copy_word(scales + (block * Tile::kTokens + threadIdx.x) * sizeof(float),
                gemm.input_scale(row_, step * Tile::kStageDepth + block * kInputBlock));
    }
  }

 private:
  int row_;
};

}  // namespace moekit::cuda::sm80
