#include "moekit/spec.h"

#include <fmt/format.h>

#include <algorithm>

#include "layer/check.h"
#include "layer/fail.h"

namespace moekit {
namespace {

void validate_formats(const LayerFields& fields) {
  const std::string_view format = name_of(fields.format);
  if (fields.io_type && !is_float(*fields.io_type)) {
    fail("io_type must be fp32, fp16 or bf16, got {}", name_of(*fields.io_type));
  }
  if (!is_quantized(fields.format)) {
    if (fields.io_type && *fields.io_type != storage_type(fields.format)) {
      fail("io_type must be {0} with {0} weights, got {1}", format, name_of(*fields.io_type));
    }
    if (fields.transforms_inputs) fail("transforms_inputs needs quantised weights, got {}", format);
  }
  if (fields.input_format == InputFormat::plain) return;
  const std::vector<InputFormat> allowed = input_formats_for(fields.format);
  if (std::ranges::find(allowed, fields.input_format) != allowed.end()) return;
  std::vector<std::string_view> names(allowed.size());
  std::ranges::transform(allowed, names.begin(), [](InputFormat input) { return name_of(input); });
  fail("input format {} does not go with {} weights, which take {}", name_of(fields.input_format), format,
       fmt::join(names, ", "));
}

}  // namespace

LayerSpec::LayerSpec(const LayerFields& fields) : fields_(fields) {
  constexpr int kMaxId = 1 << 30;
  check_range("experts", fields.experts, 1, kMaxExperts);
  check_range("top_k", fields.top_k, 1, kMaxTopK);
  check_range("hidden", fields.hidden, 1, kMaxWidth);
  check_range("inter", fields.inter, 1, kMaxWidth);
  check_range("first_expert", fields.first_expert, 0, kMaxId);
  const IdRange identity = fields.identity_ids;
  check_range("identity_ids.first", identity.first, 0, kMaxId);
  check_range("identity_ids.count", identity.count, 0, kMaxExperts);
  if (identity.count > 0 && identity.first < fields.first_expert + fields.experts &&
      fields.first_expert < identity.first + identity.count) {
    fail("identity_ids, from {}, overlap the ids of the experts, {} to {}", identity.first,
         fields.first_expert, fields.first_expert + fields.experts - 1);
  }
  fields.activation.validate();
  validate_formats(fields);
}

DType LayerSpec::io_type() const {
  return fields_.io_type.value_or(is_quantized(fields_.format) ? DType::bf16 : storage_type(fields_.format));
}

std::string LayerSpec::describe() const {
  std::string text =
      fmt::format("{} experts, top-{}, hidden {}, inter {}, {}, {}", fields_.experts, fields_.top_k,
                  fields_.hidden, fields_.inter, fields_.activation.name(), name_of(fields_.format));
  if (!is_quantized(fields_.format)) return text;
  text += fmt::format(" weights, {} io", name_of(io_type()));
  if (fields_.input_format != InputFormat::plain)
    text += fmt::format(", {} inputs", name_of(fields_.input_format));
  return text;
}

}  // namespace moekit
