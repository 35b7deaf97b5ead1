#include "cuda/sm90/tensor_map.h"

#include <array>

#include "cuda/driver.h"
#include "cuda/packed_layout.h"

namespace moekit::cuda::sm90 {
namespace {

struct Encoding {
  CUtensorMapDataType type;
  CUtensorMapSwizzle swizzle;
  CUtensorMapL2promotion promotion;
};

CUtensorMap encode_map(const void* data, const Encoding& encoding, std::initializer_list<cuuint64_t> sizes,
                       std::initializer_list<cuuint64_t> byte_strides, const std::array<cuuint32_t, 5>& box) {
  static const auto encode = driver_function<PFN_cuTensorMapEncodeTiled_v12000>("cuTensorMapEncodeTiled");
  const std::array<cuuint32_t, 5> steps = {1, 1, 1, 1, 1};
  CUtensorMap map;
  check(encode(&map, encoding.type, sizes.size(), const_cast<void*>(data), sizes.begin(),
               byte_strides.begin(), box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
               encoding.swizzle, encoding.promotion, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        "describing a tensor to TMA");
  return map;
}

// A box is one line of 128 bytes by `box_lines`.
CUtensorMap make_map(const void* data, DType type, std::initializer_list<cuuint64_t> sizes,
                     std::initializer_list<cuuint64_t> byte_strides, cuuint32_t box_lines) {
  return encode_map(data,
                    {size_of(type) == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_UINT8,
                     CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B},
                    sizes, byte_strides, {static_cast<cuuint32_t>(128 / size_of(type)), box_lines, 1, 1, 1});
}

}  // namespace

CUtensorMap weight_map(const Gemm& gemm, int half, int half_rows) {
  const Matrices& matrices = gemm.matrices_of_half(half);
  const bool transposed = gemm.layout != WeightLayout::rows;
  const auto rows = static_cast<cuuint64_t>(gemm.loaded_rows());
  const auto depth = static_cast<cuuint64_t>(gemm.depth);
  const cuuint64_t element_bytes = size_of(matrices.weight_type);
  const cuuint64_t line_stride =
      (transposed ? matrices.input_stride : matrices.output_stride) * element_bytes;
  // The expert is a dimension of its own, so that a box is clipped at the edges of its matrix.
  return make_map(
      matrices.weight, matrices.weight_type,
      {transposed ? rows : depth, transposed ? depth : rows, static_cast<cuuint64_t>(gemm.experts)},
      {line_stride, gemm.experts == 1 ? line_stride : matrices.expert_stride * element_bytes},
      transposed ? 128 / element_bytes : half_rows);
}

CUtensorMap tile_rows_map(const SortedRows& matrix, int box_rows) {
  const auto columns = static_cast<cuuint64_t>(matrix.columns);
  const cuuint64_t row_bytes = matrix.stride * size_of(matrix.type);
  constexpr cuuint64_t kWrapStep = cuuint64_t{1} << 34;  // 2^64 / kTileEdge
  return make_map(matrix.data, matrix.type,
                  {columns, kTileEdge, static_cast<cuuint64_t>(matrix.rows) + 1, kTileEdge + 1},
                  {row_bytes, row_bytes, kWrapStep - row_bytes}, box_rows);
}

CUtensorMap record_map(const Gemm& gemm, int half, RecordPart part, int slabs) {
  const Matrices& matrices = gemm.matrices_of_half(half);
  const cuuint64_t record = record_bytes(gemm.format);
  const bool values = part == RecordPart::values;
  const cuuint32_t half_bytes = (values ? kRecordValueBytes : record - kRecordValueBytes) / 2;
  const cuuint32_t half_words = half_bytes / sizeof(std::uint32_t);
  const cuuint64_t row_records = ceil_div(gemm.depth, kRecordDepth);
  const cuuint64_t record_rows = ceil_div(gemm.width, kRecordRows);
  return encode_map(
      static_cast<const std::byte*>(matrices.weight) + (values ? 0 : kRecordValueBytes),
      {CU_TENSOR_MAP_DATA_TYPE_UINT32, CU_TENSOR_MAP_SWIZZLE_NONE, CU_TENSOR_MAP_L2_PROMOTION_NONE},
      {half_words, 2, row_records, record_rows, static_cast<cuuint64_t>(gemm.experts)},
      {half_bytes, record, record * row_records, gemm.experts == 1 ? record : matrices.expert_stride},
      {half_words, 1, static_cast<cuuint32_t>(slabs), 1, 1});
}

}  // namespace moekit::cuda::sm90
