#pragma once

#include <array>
#include <cstdint>

#include "cpu/code_tables.h"
#include "cpu/product.h"

// What a quantised format gives to the product that walks its matrices.
namespace moekit::cpu {

// Weights are decoded in chunks of this many inputs.
inline constexpr int kChunk = 32;

// What is the same for a chunk in every row.
struct Chunk {
  // From CodeTile::ahead to the cache line that is prefetched with it.
  std::uintptr_t ahead;
  // The scale of its first input.
  std::int32_t group;
  // It has all its inputs, in adjacent bytes, and needs no more scales than the format's usual chunk.
  bool regular;
};

// The scales of some rows: floats, or the format's own bytes. Zero points are laid out alike.
struct TileScales {
  const void* values;
  const std::uint8_t* zero_points;
  std::int64_t stride;
};

// Some rows of codes, by some chunks.
struct CodeTile {
  const CodeTables* tables;
  const std::uint8_t* codes;
  std::int64_t row_stride;
  std::int64_t byte_stride;
  TileScales scales;
  const Chunk* chunks;
  int inputs;
  // The inputs of a group, and how far from the start of some group the tile starts.
  int group_size;
  int group_offset;
  // Where the codes of a later tile start. An integer, since that tile may reach past the tensor.
  std::uintptr_t ahead;
  // Where its rows go as fp32, kDotDepth apart, if they are expanded.
  float* expanded;
};

struct CodeKernels {
  using Multiply = void (*)(const CodeTile& tile, const float* panel, float* sums);

  // Adds the products of kTileRows rows of regular chunks to `sums`, for 1, 2 … tokens, with the same bits as
  // kMultiplyExpanded. Null where expanding is faster.
  std::array<Multiply, kTileTokens> multiply;
  // The same for kTileTokens tokens, which hide the cost of expanding the rows as well.
  Multiply multiply_and_expand;
  // Expands rows of any chunks, with zeros to the end of the last chunk.
  void (*expand)(const CodeTile& tile, int rows);
  // Puts whole chunks of a token's inputs in the order in which weights are decoded.
  void (*arrange)(float* inputs, int count);
  // Decoded weights are smaller than the true ones by this factor.
  float factor;
};

// kTileRows expanded rows and some tokens' inputs, each kDotDepth apart, and the sums to add their products
// to.
struct ExpandedTile {
  const float* weights;
  const float* panel;
  float* sums;
  int tokens;
  int depth;
};

extern const PerTarget<void (*)(const ExpandedTile& tile)> kMultiplyExpanded;

// One source file for each family, under formats/.
extern const PerTarget<const CodeKernels*> kFp8Kernels;
extern const PerTarget<const CodeKernels*> kMxfp8Kernels;
extern const PerTarget<const CodeKernels*> kInt8Kernels;
extern const PerTarget<const CodeKernels*> kMxfp4Kernels;
extern const PerTarget<const CodeKernels*> kNvfp4Kernels;
extern const PerTarget<const CodeKernels*> kInt4Kernels;

}  // namespace moekit::cpu
