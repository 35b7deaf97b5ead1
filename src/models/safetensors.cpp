#include "models/safetensors.h"

#include <fmt/format.h>
#include <json/writer.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <optional>

#include "layer/fail.h"
#include "layer/integer.h"
#include "models/json.h"

namespace moekit::models {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors files are little-endian");

// The longest lists are shapes.
constexpr JsonLimits kHeaderLimits{.list_items = 64};

struct StoredType {
  std::string_view name;
  int bits;
  std::optional<DType> dtype{};
};

constexpr std::array<StoredType, 22> kTypes = {{{"F32", 32, DType::fp32},
                                                {"F16", 16, DType::fp16},
                                                {"BF16", 16, DType::bf16},
                                                {"I32", 32, DType::int32},
                                                {"I64", 64, DType::int64},
                                                {"F64", 64},
                                                {"C64", 64},
                                                {"U64", 64},
                                                {"U32", 32},
                                                {"U16", 16},
                                                {"I16", 16},
                                                {"U8", 8},
                                                {"I8", 8},
                                                {"BOOL", 8},
                                                {"F8_E4M3", 8},
                                                {"F8_E5M2", 8},
                                                {"F8_E4M3FNUZ", 8},
                                                {"F8_E5M2FNUZ", 8},
                                                {"F8_E8M0", 8},
                                                {"F6_E2M3", 6},
                                                {"F6_E3M2", 6},
                                                {"F4", 4}}};

const StoredType& type_of(const StoredTensor& tensor) {
  const auto* found = std::ranges::find(kTypes, tensor.type, &StoredType::name);
  if (found == kTypes.end()) tensor.refuse(fmt::format("has the unknown type '{}'", tensor.type));
  return *found;
}

std::string_view header_of(std::string_view contents, const std::string& path) {
  if (contents.starts_with("version https://git-lfs")) {
    fail("{}: is a Git LFS pointer, not the weights; `git lfs pull` downloads them", path);
  }
  std::uint64_t size = 0;
  if (contents.size() < sizeof(size)) fail("{}: is truncated: it has only {} bytes", path, contents.size());
  std::memcpy(&size, contents.data(), sizeof(size));
  if (size > kMaxSafetensorsHeaderBytes) {
    fail("{}: is damaged or no safetensors file: it claims a header of {} bytes, and the limit is {}", path,
         size, kMaxSafetensorsHeaderBytes);
  }
  const std::string_view header = contents.substr(sizeof(size), size);
  if (header.size() < size) {
    fail("{}: is truncated: it ends {} bytes into a header of {}", path, header.size(), size);
  }
  return header;
}

std::int64_t size_in_bits(const StoredTensor& tensor) {
  std::int64_t bits = type_of(tensor).bits;
  for (const std::int64_t size : tensor.shape) {
    if (__builtin_mul_overflow(bits, size, &bits)) {
      tensor.refuse(fmt::format("has the impossibly large shape {}", tensor.shape_text()));
    }
  }
  return bits;
}

struct Extent {
  std::int64_t begin;
  std::int64_t end;
  StoredTensor* tensor;
};

Extent read_entry(const JsonField& entry, StoredTensor& tensor) {
  tensor.type = entry["dtype"].text();
  for (const JsonField& size : entry["shape"].list()) tensor.shape.push_back(size.count());
  const std::vector<JsonField> offsets = entry["data_offsets"].list();
  if (offsets.size() != 2) entry["data_offsets"].must_be("two offsets");
  const Extent extent{offsets[0].count(), offsets[1].count(), &tensor};
  const std::int64_t bits = size_in_bits(tensor);
  if (bits % 8 != 0 || bits / 8 != extent.end - extent.begin) {
    tensor.refuse(fmt::format("is {} {}, which does not fill exactly its bytes {} to {}", tensor.type,
                              tensor.shape_text(), extent.begin, extent.end));
  }
  return extent;
}

// The tensors must tile the data, so that a damaged offset cannot pass for another tensor's values.
void attach_bytes(std::vector<Extent>& extents, std::span<const std::byte> data, const std::string& path) {
  std::ranges::sort(extents, {}, [](const Extent& extent) { return std::pair(extent.begin, extent.end); });
  std::int64_t covered = 0;
  for (const auto& [begin, end, tensor] : extents) {
    if (begin != covered) {
      tensor->refuse(
          fmt::format("starts at byte {} of the data, but the tensors before it end at {}", begin, covered));
    }
    if (end > std::ssize(data)) {
      tensor->refuse(fmt::format("is cut off: the file is truncated, and lacks its last {} bytes",
                                 extents.back().end - std::ssize(data)));
    }
    tensor->bytes = data.subspan(begin, end - begin);
    covered = end;
  }
  if (covered != std::ssize(data)) {
    fail("{}: has {} bytes after its last tensor", path, std::ssize(data) - covered);
  }
}

}  // namespace

DType StoredTensor::float_type() const {
  const std::optional<DType> dtype = type_of(*this).dtype;
  if (!dtype || !is_float(*dtype)) refuse(fmt::format("is {}, but must be F32, F16 or BF16", type));
  return *dtype;
}

DType StoredTensor::integer_type() const {
  const std::optional<DType> dtype = type_of(*this).dtype;
  if (!dtype || is_float(*dtype)) refuse(fmt::format("is {}, but must be I32 or I64", type));
  return *dtype;
}

void StoredTensor::require_shape(const std::vector<std::int64_t>& expected, std::string_view reason) const {
  if (shape == expected) return;
  refuse(fmt::format("is {}, but must be [{}] {}", shape_text(), fmt::join(expected, ", "), reason));
}

std::string StoredTensor::shape_text() const { return fmt::format("[{}]", fmt::join(shape, ", ")); }

void StoredTensor::refuse(std::string_view problem) const { fail("{}: tensor '{}' {}", file, name, problem); }

SafetensorsFile::SafetensorsFile(std::string path) : path_(std::move(path)) {
  const auto mapping = std::make_shared<const MappedFile>(path_);
  const std::string_view header = header_of(mapping->contents(), path_);
  const JsonField root = JsonField::parse(header, fmt::format("{} (header)", path_), kHeaderLimits);
  std::vector<Extent> extents;
  for (const std::string& name : root.keys()) {
    if (name == "__metadata__") continue;
    StoredTensor& tensor = tensors_[name];
    tensor.file = path_;
    tensor.name = name;
    tensor.mapping = mapping;
    extents.push_back(read_entry(root[name], tensor));
  }
  const std::string_view data = mapping->contents().substr(sizeof(std::uint64_t) + header.size());
  attach_bytes(extents, std::as_bytes(std::span(data)), path_);
}

const StoredTensor& SafetensorsFile::at(std::string_view name) const {
  const auto found = tensors_.find(name);
  if (found == tensors_.end()) fail("{}: has no tensor '{}'", path_, name);
  return found->second;
}

std::string safetensors_header(std::string_view name, const TensorLayout& layout) {
  std::string header = fmt::format(R"({{{}:{{"dtype":"{}","shape":{},"data_offsets":[0,{}]}}}})",
                                   Json::valueToQuotedString(std::string(name).c_str()),
                                   std::ranges::find(kTypes, layout.dtype, &StoredType::dtype)->name,
                                   layout.shape_text(), layout.elements() * size_of(layout.dtype));
  // Spaces align the values.
  header.resize(round_up(header.size(), sizeof(std::uint64_t)), ' ');
  const auto size = std::bit_cast<std::array<char, sizeof(std::uint64_t)>>(std::uint64_t{header.size()});
  return std::string(size.begin(), size.end()) + header;
}

}  // namespace moekit::models
