#include "moekit/spec.h"

#include "layer/check.h"
#include "layer/fail.h"

namespace moekit {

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
}

DType LayerSpec::io_type() const {
  return fields_.io_type.value_or(is_quantized(fields_.format) ? DType::bf16 : storage_type(fields_.format));
}

std::string LayerSpec::describe() const {
  return fmt::format("{} experts, top-{}, hidden {}, inter {}, {}, {}", fields_.experts, fields_.top_k,
                     fields_.hidden, fields_.inter, fields_.activation.name(), name_of(fields_.format));
}

}  // namespace moekit
