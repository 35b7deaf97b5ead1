// AWQ's "gemm" layout: `qweight` [in, out/8] and `qzeros` [groups, out/8], both packed along the outputs, and
// `scales` [groups, out].

#include <fmt/core.h>
#include <strings.h>

#include "models/quantized/integers.h"
#include "models/quantized/methods.h"

namespace moekit::models::methods {
namespace {

// A word has its even outputs in the low half, and its odd ones in the high half.
unsigned code_at(const TensorView& words, std::int64_t row, std::int64_t output) {
  const auto shift = 16 * (output & 1) + 2 * (output & 6);
  return (entry<std::uint32_t>(words, row, output >> 3) >> shift) & 15;
}

Matrix read_gemm(StoredMatrix& stored, const Scheme& scheme) {
  const int groups = ceil_div(stored.inputs(), scheme.grid.columns);
  const auto words_of = [&](std::string_view name, int rows) {
    const StoredTensor& tensor = stored.at({name});
    require_type(tensor, {"I32"});
    return stored.table_as_stored(tensor, DType::int32, rows, ceil_div(stored.outputs(), 8));
  };
  const TensorView words = words_of("qweight", stored.inputs());
  const TensorView zeros = words_of("qzeros", groups);
  return {scheme.format,
          {.weight =
               repack(stored, scheme, [&](auto output, auto input) { return code_at(words, input, output); }),
           .scales = read_turned_scales(stored, scheme),
           .grid = scheme.grid,
           .zero_points = stored.make<std::uint8_t>(
               DType::uint8, stored.outputs(), groups,
               [&](auto output, auto group) { return code_at(zeros, group, output); })}};
}

}  // namespace

std::optional<Scheme> awq(const JsonField& settings, const JsonField& /*config*/,
                          const std::string& /*module*/, CompiledPatterns& /*patterns*/) {
  const std::string version = settings["version"].text_or(settings["format"].text_or("gemm"));
  const int bits = settings.any_of({"bits", "w_bit"}).integer_or(4, 1, 64);
  if (strcasecmp(version.c_str(), "gemm") != 0 || bits != 4) {
    refuse_scheme(settings, fmt::format("{}-bit awq ({})", bits, version), "AWQ must be 4-bit gemm");
  }
  return Scheme{.read = read_gemm,
                .format = Format::int4,
                .grid = group_grid(settings.any_of({"group_size", "q_group_size"}), 128),
                .zero_points = true};
}

}  // namespace moekit::models::methods
