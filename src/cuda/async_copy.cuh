#pragma once

#include <cstdint>

// Copies from global to shared memory that bypass the registers, and the tile layout that they fill.
namespace moekit::cuda {

// A tile in shared memory is made of lines of 128 bytes: eight chunks of 16.
inline constexpr int kLineBytes = 128;
inline constexpr int kChunkBytes = 16;
inline constexpr int kLineChunks = kLineBytes / kChunkBytes;

// Chunks are permuted within their line as TMA's 128-byte swizzle does it, so that the same chunk of eight
// consecutive lines covers all banks.
__device__ inline std::uint32_t swizzled(int line, int chunk) {
  return line * kLineBytes + (chunk ^ (line % kLineChunks)) * kChunkBytes;
}

__device__ inline std::uint32_t shared_address(const void* pointer) {
  return static_cast<std::uint32_t>(__cvta_generic_to_shared(pointer));
}

// Copies one chunk or, unless `present`, writes zeros without reading.
__device__ inline void copy_chunk(std::uint32_t destination, const void* source, bool present) {
  asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(destination), "l"(source),
               "r"(present ? kChunkBytes : 0)
               : "memory");
}

__device__ inline void copy_word(std::uint32_t destination, const void* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(destination), "l"(source) : "memory");
}

// Opaque, or the compiler would keep a 64-bit offset for every row and run out of registers.
__device__ inline const void* row_address(const void* first_row, std::uint32_t row, std::uint32_t row_bytes) {
  const void* address;
  asm volatile("mad.wide.u32 %0, %1, %2, %3;" : "=l"(address) : "r"(row), "r"(row_bytes), "l"(first_row));
  return address;
}

__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kPendingGroups>
__device__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPendingGroups) : "memory");
}

}  // namespace moekit::cuda
