#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstddef>

#include "layer/integer.h"
#include "moekit/tensor.h"

namespace moekit::test {

// Memory for a tensor, whose last element is followed by a page that cannot be read.
class FencedBytes {
 public:
  explicit FencedBytes(const TensorLayout& layout) {
    std::int64_t last = 0;
    for (int dim = 0; dim < layout.rank; ++dim) last += (layout.shape[dim] - 1) * layout.strides[dim];
    const std::size_t bytes = (last + 1) * size_of(layout.dtype);
    const auto page = static_cast<std::size_t>(getpagesize());
    mapped_ = round_up(bytes, page) + page;
    pages_ = mmap(nullptr, mapped_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    std::byte* fence = static_cast<std::byte*>(pages_) + mapped_ - page;
    mprotect(fence, page, PROT_NONE);
    data_ = fence - bytes;
  }
  FencedBytes(const FencedBytes&) = delete;
  FencedBytes& operator=(const FencedBytes&) = delete;
  ~FencedBytes() { munmap(pages_, mapped_); }

  [[nodiscard]] void* data() const { return data_; }

 private:
  void* pages_;
  std::size_t mapped_;
  void* data_;
};

}  // namespace moekit::test
