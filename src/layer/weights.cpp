#include "moekit/weights.h"

#include "layer/check.h"
#include "layer/fail.h"
#include "layer/integer.h"

namespace moekit {
namespace {

void check_fused_blocks(std::string_view name, const TensorView& blocks, const Projection& gate_up) {
  if (!blocks.given()) return;
  const ScaleGrid& grid = gate_up.grid;
  check_range("the rows in a block of the gate_up scales", grid.rows, 1, ScaleGrid::kWhole);
  check_range("the row offset of the gate_up scales", grid.row_offset, 0, grid.rows - 1);
  const std::int64_t rows = ceil_div(gate_up.weight.shape[1] + grid.row_offset, grid.rows);
  if (blocks.rank != 3 || blocks.shape[1] != rows) {
    fail("the gate_up {} must be [{}, {}, blocks of inputs], got {}", name, gate_up.weight.shape[0], rows,
         blocks.shape_text());
  }
}

// Half of the rows: those from `first`, `step` apart.
Projection half_of(const Projection& gate_up, std::int64_t first, int step) {
  const std::int64_t count = gate_up.weight.shape[1] / 2;
  Projection half = gate_up;
  half.weight = gate_up.weight.slice(1, first, count, step);
  half.bias = gate_up.bias.slice(1, first, count, step);
  ScaleGrid& grid = half.grid;
  if (!gate_up.scales.given() || grid.rows == ScaleGrid::kWhole) return half;

  const std::int64_t start = first + grid.row_offset;
  const std::int64_t first_block = start / grid.rows;
  const int block_step = grid.rows == 1 ? step : 1;
  if (grid.rows > 1) {
    if (grid.rows % step != 0) {
      fail("interleaved gate_up scales need blocks of 1 row or an even number, got {}", grid.rows);
    }
    grid.row_offset = static_cast<int>(start % grid.rows) / step;
    grid.rows /= step;
  }
  const std::int64_t blocks = ceil_div(count + grid.row_offset, grid.rows);
  half.scales = gate_up.scales.slice(1, first_block, blocks, block_step);
  half.zero_points = gate_up.zero_points.slice(1, first_block, blocks, block_step);
  return half;
}

}  // namespace

ExpertWeights ExpertWeights::fused(const Projection& gate_up, const Projection& down, GateUpOrder order) {
  const TensorView& weight = gate_up.weight;
  const TensorView& bias = gate_up.bias;
  if (gate_up.packing != Packing::plain) {
    fail("packed gate_up weights cannot be split: split them first, and pack gate and up separately");
  }
  if (weight.rank != 3 || weight.shape[1] % 2 != 0) {
    fail("the gate_up weight must be [experts, 2·inter, hidden], got {}", weight.shape_text());
  }
  if (bias.given() && (bias.rank != 2 || bias.shape[1] != weight.shape[1])) {
    fail("the gate_up bias must be [{}, {}], got {}", weight.shape[0], weight.shape[1], bias.shape_text());
  }
  check_fused_blocks("scales", gate_up.scales, gate_up);
  check_fused_blocks("zero points", gate_up.zero_points, gate_up);
  const bool interleaved = order == GateUpOrder::interleaved;
  const int step = interleaved ? 2 : 1;
  return {.gate = half_of(gate_up, 0, step),
          .up = half_of(gate_up, interleaved ? 1 : weight.shape[1] / 2, step),
          .down = down};
}

}  // namespace moekit
