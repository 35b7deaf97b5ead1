#include "models/quantized/minifloats.h"

#include "layer/projection.h"
#include "models/quantized/scales.h"

namespace moekit::models {
namespace {

Matrix read_fp4(StoredMatrix& stored) {
  const StoredTensor& scales = stored.scales();
  require_type(scales, {"F8_E4M3", "F8_E8M0", "U8"});
  const Format format = is_e8m0(scales) ? Format::mxfp4 : Format::nvfp4;
  const ScaleGrid grid = usual_grid(format);
  Projection projection{.weight = stored.table(stored.values(), DType::uint8, stored.outputs(),
                                               stored_columns(format, stored.inputs())),
                        .scales = read_scales(stored, scales, grid),
                        .grid = grid};
  if (format == Format::nvfp4) {
    projection.global_scales =
        single_scale(stored, read_factor(stored, {"weight_scale_2"}, "weight_global_scale"));
  }
  return {format, projection};
}

Format fp8_format(const StoredMatrix& stored, const Scheme& scheme) {
  const StoredTensor& scales = stored.scales();
  if (scheme.grid == usual_grid(Format::mxfp8) && is_e8m0(scales)) return Format::mxfp8;
  if (scheme.grid != ScaleGrid{}) return Format::fp8;
  // A config without a block size may not say which of these two it has.
  const bool by_output = scheme.format == Format::fp8_channel || stored.share_of(scales) == stored.outputs();
  return by_output ? Format::fp8_channel : Format::fp8_tensor;
}

Matrix read_fp8(StoredMatrix& stored, const Scheme& scheme) {
  const Format format = fp8_format(stored, scheme);
  ScaleGrid grid = format == Format::fp8 ? scheme.grid : usual_grid(format);
  if (format == Format::fp8_tensor && stored.place().halves && stored.share_of(stored.scales()) == 2) {
    grid.rows = stored.outputs() / 2;
  }
  const TensorView weight = stored.table(stored.values(), DType::fp8_e4m3, stored.outputs(), stored.inputs());
  const TensorView scales = read_scales(stored, stored.scales(), grid);
  return {
      format,
      {.weight = weight, .scales = format == Format::mxfp8 ? scales : to_fp32(stored, scales), .grid = grid}};
}

}  // namespace

Matrix read_minifloats(StoredMatrix& stored, const Scheme& scheme) {
  require_type(stored.values(), {"F8_E4M3", "U8", "I8"});
  return stored.values().type == "F8_E4M3" ? read_fp8(stored, scheme) : read_fp4(stored);
}

}  // namespace moekit::models
