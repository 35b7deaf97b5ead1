#pragma once

#include <cstddef>
#include <cstdint>

#include "array.h"

// What an eager call needs from PyTorch, by the cheapest of its Python functions. All need the GIL.
namespace moekit::python {

// Contiguous, with the device and type of `like`.
Array empty_matrix(const Array& like, std::int64_t rows, std::int64_t columns);

// Bytes from PyTorch's allocator, on the device of `like`. Once they are returned, the allocator reuses them
// on the current stream only, and keeps them for a graph that is being captured.
class Workspace {
 public:
  Workspace(const Array& like, std::size_t bytes, void* current_stream);
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;
  ~Workspace();

  [[nodiscard]] void* data() const { return data_; }

 private:
  // On the current GPU this is a bare address, which is quicker to get than a tensor.
  nb::object owner_;
  void* data_ = nullptr;
};

// A matrix's rows may lie any distance apart, but kernels read the elements of a row as one run.
void make_columns_adjacent(Array& array);

// Null on the CPU.
void* current_stream(const Array& array);
int thread_count();

bool is_grad_enabled();
// Whether a mode, a transform, a tracer or the profiler wants to see each operator.
bool is_intercepted();
// Whether autocast or forward-mode autograd is on.
bool casts_or_takes_tangents();

// Loads a tensor whose memory a kernel can read as it is, with nothing for autograd to record. Returns false
// for anything else.
bool load_plain(nb::handle value, bool grad_enabled, Array& array);

}  // namespace moekit::python
