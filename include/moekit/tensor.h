#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>

namespace moekit {

enum class DType : std::uint8_t { fp32, fp16, bf16, int32, int64, fp8_e4m3, e8m0, int8, uint8 };

std::string_view name_of(DType type);

constexpr int size_of(DType type) {
  if (type >= DType::fp8_e4m3) return 1;
  if (type == DType::fp16 || type == DType::bf16) return 2;
  return type == DType::int64 ? 8 : 4;
}

constexpr bool is_float(DType type) {
  return type == DType::fp32 || type == DType::fp16 || type == DType::bf16;
}

inline constexpr int kMaxRank = 4;

// The type and geometry of a tensor. Strides count elements. Rank 0 stands for "not given".
struct TensorLayout {
  DType dtype = DType::fp32;
  int rank = 0;
  std::array<std::int64_t, kMaxRank> shape{};
  std::array<std::int64_t, kMaxRank> strides{};

  TensorLayout() = default;
  // Row-major if `steps` is empty.
  TensorLayout(DType type, std::span<const std::int64_t> sizes, std::span<const std::int64_t> steps = {});

  [[nodiscard]] bool given() const { return rank > 0; }
  [[nodiscard]] std::int64_t elements() const;
  [[nodiscard]] bool is_contiguous() const;
  // As "[8, 2048, 768]".
  [[nodiscard]] std::string shape_text() const;
};

// A view of memory that someone else owns, on the device of the call that it is passed to.
template <typename Void>
struct BasicTensorView : TensorLayout {
  Void* data = nullptr;

  BasicTensorView() = default;
  BasicTensorView(Void* start, const TensorLayout& layout) : TensorLayout(layout), data(start) {}
  BasicTensorView(Void* start, DType type, std::initializer_list<std::int64_t> sizes,
                  std::initializer_list<std::int64_t> steps = {})
      : TensorLayout(type, sizes, steps), data(start) {}
  template <typename Other>
  requires(std::is_const_v<Void> && !std::is_const_v<Other>)
      BasicTensorView(const BasicTensorView<Other>& other)
      : TensorLayout(other), data(other.data) {}

  // `count` entries of dimension `dim`, from `first`, `step` apart. A view that is not given stays so.
  [[nodiscard]] BasicTensorView slice(int dim, std::int64_t first, std::int64_t count,
                                      std::int64_t step = 1) const {
    if (!given()) return *this;
    using Byte = std::conditional_t<std::is_const_v<Void>, const std::byte, std::byte>;
    BasicTensorView view = *this;
    view.data = static_cast<Byte*>(data) + first * strides.at(dim) * size_of(dtype);
    view.shape.at(dim) = count;
    view.strides.at(dim) *= step;
    return view;
  }

  [[nodiscard]] BasicTensorView transposed(int first_dim, int second_dim) const {
    BasicTensorView view = *this;
    std::swap(view.shape.at(first_dim), view.shape.at(second_dim));
    std::swap(view.strides.at(first_dim), view.strides.at(second_dim));
    return view;
  }
};

using TensorView = BasicTensorView<const void>;
using MutableTensorView = BasicTensorView<void>;

}  // namespace moekit
