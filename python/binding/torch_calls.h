#pragma once

#include <cstddef>
#include <cstdint>

#include "array.h"

// What an eager call needs from PyTorch, by the cheapest of its Python functions. All need the GIL.
namespace moekit::python {

// These two are on the device of `like`. The first is contiguous, with its type.
Array empty_matrix(const Array& like, std::int64_t rows, std::int64_t columns);
Array empty_bytes(const Array& like, std::size_t bytes);

// A matrix's rows may lie any distance apart, but kernels read the elements of a row as one run.
Array with_adjacent_columns(const Array& array);

// Null on the CPU.
void* current_stream(const Array& array);

}  // namespace moekit::python
