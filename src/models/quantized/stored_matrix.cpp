#include "models/quantized/stored_matrix.h"

#include <fmt/format.h>

#include <functional>
#include <numeric>

#include "layer/fail.h"
#include "layer/scalar.h"

namespace moekit::models {
namespace {

using Shape = std::vector<std::int64_t>;

constexpr std::string_view kWeight = ".weight";
const StoredMatrix::Names kValueNames = {"weight", "weight_packed", "qweight", "blocks"};
const StoredMatrix::Names kScaleNames = {"weight_scale", "weight_scale_inv", "scale_inv", "scale", "scales"};

Shape without_ones(Shape shape) {
  std::erase(shape, 1);
  return shape;
}

}  // namespace

std::string StoredMatrix::module() const {
  const std::string& name = place_.name;
  return name.ends_with(kWeight) ? name.substr(0, name.size() - kWeight.size()) : name;
}

// A stacked tensor is as a rule a bare parameter, whose companions follow an underscore.
std::string StoredMatrix::full_name(std::string_view name) const {
  if (name == "weight") return place_.name;
  return fmt::format("{}{}{}", module(), place_.name.ends_with(kWeight) ? '.' : '_', name);
}

bool StoredMatrix::exists() const {
  return std::ranges::any_of(kValueNames,
                             [&](std::string_view name) { return store_->contains(full_name(name)); });
}

const StoredTensor& StoredMatrix::values() const {
  return exists() ? *find(kValueNames) : store_->at(place_.name);
}

bool StoredMatrix::is_quantized() const {
  const StoredTensor& tensor = values();
  if (tensor.type != "F32" && tensor.type != "F16" && tensor.type != "BF16") return true;
  if (const StoredTensor* scales = find(kScaleNames)) {
    tensor.refuse(fmt::format("is {}, yet has the scales '{}', which it may or may not include already",
                              tensor.type, scales->name));
  }
  return false;
}

const StoredTensor* StoredMatrix::find(Names names) const {
  for (const std::string_view name : names) {
    if (const std::string full = full_name(name); store_->contains(full)) return &store_->at(full);
  }
  return nullptr;
}

const StoredTensor& StoredMatrix::at(Names names) const {
  if (const StoredTensor* tensor = find(names)) return *tensor;
  const std::string others = fmt::format(" (or {})", fmt::join(names.begin() + 1, names.end(), ", "));
  fail("{}: has no tensor '{}'{}, which '{}' needs", store_->listing(), full_name(*names.begin()),
       names.size() > 1 ? others : "", values().name);
}

const StoredTensor& StoredMatrix::scales() const { return at(kScaleNames); }

std::int64_t StoredMatrix::share_of(const StoredTensor& tensor) const {
  const std::int64_t elements =
      std::accumulate(tensor.shape.begin(), tensor.shape.end(), std::int64_t{1}, std::multiplies());
  return elements == 1 ? 1 : elements / std::max(place_.stacked, 1);
}

TensorView StoredMatrix::table(const StoredTensor& tensor, DType type, std::int64_t rows,
                               std::int64_t columns) {
  return place_.turned ? table_as_stored(tensor, type, columns, rows).transposed(1, 2)
                       : table_as_stored(tensor, type, rows, columns);
}

TensorView StoredMatrix::table_as_stored(const StoredTensor& tensor, DType type, std::int64_t rows,
                                         std::int64_t columns) {
  const Shape stored = without_ones(tensor.shape);
  const bool stacked = place_.stacked > 0 && !(stored.empty() && rows * columns == 1);
  const Shape expected = stacked ? Shape{place_.stacked, rows, columns} : Shape{rows, columns};
  if (stored != without_ones(expected)) tensor.require_shape(expected, "according to the config");
  const auto bytes = static_cast<std::size_t>(rows * columns * size_of(type));
  StoredTensor part = tensor;
  part.bytes = tensor.bytes.subspan(stacked ? place_.expert * bytes : 0, bytes);
  return host_.load(part, {type, Shape{1, rows, columns}});
}

float float_entry(const TensorView& table, std::int64_t row, std::int64_t column) {
  return load_float(table.data, table.dtype, row * table.strides[1] + column * table.strides[2]);
}

void require_type(const StoredTensor& tensor, std::initializer_list<std::string_view> types) {
  if (std::find(types.begin(), types.end(), tensor.type) != types.end()) return;
  tensor.refuse(
      fmt::format("is {}, but must be {} according to the config", tensor.type, fmt::join(types, " or ")));
}

}  // namespace moekit::models
