// gpt-oss: `…_blocks` [experts, out, in/32, 16] and `…_scales` [experts, out, in/32]. Unlike the family's
// plain weights, they are not turned.

#include "layer/integer.h"
#include "layer/projection.h"
#include "models/quantized/methods.h"
#include "models/quantized/minifloats.h"
#include "models/quantized/scales.h"

namespace moekit::models::methods {
namespace {

Matrix read_blocks(StoredMatrix& stored, const Scheme& scheme) {
  if (stored.find({"blocks"}) == nullptr) return read_minifloats(stored, scheme);
  constexpr std::int64_t kBlockBytes = 16;
  const ScaleGrid grid = usual_grid(Format::mxfp4);
  const std::int64_t outputs = stored.outputs();
  const std::int64_t count = ceil_div(stored.inputs(), grid.columns);

  StoredTensor blocks = stored.at({"blocks"});
  require_type(blocks, {"U8"});
  blocks.require_shape({stored.place().stacked, outputs, count, kBlockBytes}, "according to the config");
  blocks.shape = {stored.place().stacked, outputs, count * kBlockBytes};
  const TensorView weight = stored.table_as_stored(blocks, DType::uint8, outputs, count * kBlockBytes);

  const StoredTensor& exponents = stored.at({"scales"});
  require_type(exponents, {"U8", "F8_E8M0"});
  const TensorView scales = stored.table_as_stored(exponents, DType::e8m0, outputs, count);
  require_finite(exponents, scales);
  return {Format::mxfp4,
          {.weight = weight.slice(2, 0, stored_columns(Format::mxfp4, stored.inputs())),
           .scales = scales,
           .grid = grid}};
}

}  // namespace

std::optional<Scheme> mxfp4(const JsonField& /*settings*/, const JsonField& /*config*/,
                            const std::string& /*module*/, CompiledPatterns& /*patterns*/) {
  return Scheme{.read = read_blocks, .format = Format::mxfp4};
}

}  // namespace moekit::models::methods
