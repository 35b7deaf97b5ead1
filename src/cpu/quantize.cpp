#include "cpu/quantize.h"

#include <algorithm>
#include <cstring>
#include <mutex>

#include "cpu/tasks.h"
#include "layer/scalar.h"

namespace moekit::cpu {
namespace {

using quantizer::Job;
using quantizer::kPiece;
using quantizer::Place;
using quantizer::Range;

// Rows of blocks that a thread takes together, so that transposed weights use whole cache lines.
constexpr int kBand = 32;
constexpr std::int64_t kWeightsWorthThreads = 1 << 16;

// Pads with zeros past the end of the row.
template <DType kType>
void read_piece(const Job& job, const Place& first, float (&values)[kPiece]) {
  const TensorView& weight = job.weight;
  const std::int64_t start = quantizer::offset_of(weight, first);
  const int count = job.inputs() - first.column;
  if (count >= kPiece && weight.strides[2] == 1) {
    for (int i = 0; i < kPiece; ++i) values[i] = quantizer::load(weight.data, kType, start + i);
    return;
  }
  for (int i = 0; i < kPiece; ++i) {
    values[i] = i < count ? quantizer::load(weight.data, kType, start + i * weight.strides[2]) : 0;
  }
}

// Calls action(first weight, values) for each piece of a block.
template <DType kType, typename Action>
void for_each_piece(const Job& job, const Place& block, const Action& action) {
  const int rows = job.block_rows();
  const int columns = job.block_columns();
  const int end_row = std::min((block.row + 1) * rows, job.outputs());
  const int end_column = std::min((block.column + 1) * columns, job.inputs());
  for (int row = block.row * rows; row < end_row; ++row) {
    for (int column = block.column * columns; column < end_column; column += kPiece) {
      const Place first{block.expert, row, column};
      float values[kPiece];
      read_piece<kType>(job, first, values);
      action(first, values);
    }
  }
}

template <DType kType>
Range range_of(const Job& job, const Place& block) {
  Range range;
  for_each_piece<kType>(job, block, [&](const Place& /*first*/, const float(&values)[kPiece]) {
    for (const float value : values) range.add(value);
  });
  return range;
}

// Calls range = action(block) for each block of a matrix, and returns the range of them all.
template <typename Action>
Range for_each_block(const Job& job, std::int64_t expert, int threads, const Action& action) {
  const int rows = ceil_div(job.outputs(), job.block_rows());
  const int columns = ceil_div(job.inputs(), job.block_columns());
  const int band = ceil_div(kBand, job.block_rows());
  const bool large = std::int64_t{job.outputs()} * job.inputs() >= kWeightsWorthThreads;
  Range whole;
  // An `omp critical` would be one lock for all callers, and crashes LLVM 14's OpenMP under TSan.
  std::mutex whole_mutex;
#pragma omp parallel num_threads(threads) if (large)
  {
    Range own;
#pragma omp for collapse(2) nowait
    for (int first_row = 0; first_row < rows; first_row += band) {
      for (int column = 0; column < columns; ++column) {
        for (int row = first_row; row < std::min(first_row + band, rows); ++row) {
          own.merge(action(Place{expert, row, column}));
        }
      }
    }
    const std::scoped_lock lock(whole_mutex);
    whole.merge(own);
  }
  return whole;
}

template <DType kType>
Range quantize_matrix(const Job& job, std::int64_t expert, int threads) {
  Range whole;
  if (quantizer::scales_whole_matrix(job.format)) {
    whole =
        for_each_block(job, expert, threads, [&](const Place& block) { return range_of<kType>(job, block); });
  }
  const float largest = quantizer::float_of(whole.largest_bits());
  return for_each_block(job, expert, threads, [&](const Place& block) {
    const Range range = job.format == Format::fp8_tensor ? whole : range_of<kType>(job, block);
    const quantizer::Scale scale = job.choose_scale(block, range, largest, /*store=*/true);
    for_each_piece<kType>(job, block, [&](const Place& first, const float(&values)[kPiece]) {
      std::uint8_t codes[kPiece];
      job.encode(values, scale, codes);
      std::memcpy(job.codes_at(first), codes, job.code_bytes(first));
    });
    return range;
  });
}

}  // namespace

std::optional<std::int64_t> quantize(const Job& job, const Execution& execution) {
  const auto matrix = job.weight.dtype == DType::fp32   ? quantize_matrix<DType::fp32>
                      : job.weight.dtype == DType::fp16 ? quantize_matrix<DType::fp16>
                                                        : quantize_matrix<DType::bf16>;
  for (std::int64_t expert = 0; expert < job.weight.shape[0]; ++expert) {
    if (!matrix(job, expert, thread_count(execution)).finite()) return expert;
  }
  return std::nullopt;
}

void dequantize(Format format, const Projection& quantized, const MutableTensorView& weight,
                const Execution& execution) {
  const ScaleGrid& grid = quantized.grid;
  const auto outputs = static_cast<int>(weight.shape[1]);
  const auto inputs = static_cast<int>(weight.shape[2]);
#pragma omp parallel for collapse(2) \
    num_threads(thread_count(execution)) if (weight.elements() >= kWeightsWorthThreads)
  for (std::int64_t expert = 0; expert < weight.shape[0]; ++expert) {
    for (int row = 0; row < outputs; ++row) {
      Place place{expert, row, 0};
      for (int end = grid.columns - grid.column_offset; place.column < inputs; end += grid.columns) {
        const quantizer::BlockDecoder block(format, quantized, place);
        for (; place.column < std::min(end, inputs); ++place.column) {
          store_float(weight.data, weight.dtype, quantizer::offset_of(weight, place),
                      block.decode(quantized.weight, place));
        }
      }
    }
  }
}

}  // namespace moekit::cpu
