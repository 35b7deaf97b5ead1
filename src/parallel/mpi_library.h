#pragma once

#include <array>
#include <type_traits>

#include "parallel/shared_library.h"

namespace moekit::parallel {

// The part of MPI that the transport calls. There are two binary interfaces, both stable for a decade: in
// Open MPI's a `Handle` is a pointer to an exported object, and in that of MPICH, Intel MPI, MVAPICH and
// Cray's MPI it is an int.
template <typename Handle>
class MpiLibrary {
  static constexpr bool kIsOpenMpi = std::is_pointer_v<Handle>;
  template <typename... Parameters>
  using Function = LibraryFunction<Parameters...>;

  SharedLibrary library_;

  Handle constant(const char* in_open_mpi, int in_mpich) const {
    if constexpr (kIsOpenMpi) {
      return library_.require(in_open_mpi);
    } else {
      return in_mpich;
    }
  }

 public:
  using Reduction = void (*)(void* terms, void* sums, int* count, Handle* type);
  static constexpr int kThreadSerialized = 2;

  explicit MpiLibrary(SharedLibrary library) : library_(std::move(library)) {
    library_.describe_status = [this](int status) {
      std::array<char, 1024> text{};
      int length = 0;
      error_string.unchecked(status, text.data(), &length);
      return std::string(text.data());
    };
  }
  MpiLibrary(const MpiLibrary&) = delete;
  MpiLibrary& operator=(const MpiLibrary&) = delete;

  [[nodiscard]] Handle comm_from_fortran(int handle) const {
    if constexpr (kIsOpenMpi) {
      return reinterpret_cast<Handle (*)(int)>(library_.require("MPI_Comm_f2c"))(handle);
    } else {
      return handle;
    }
  }

  const Handle world = constant("ompi_mpi_comm_world", 0x44000000);
  const Handle uint16 = constant("ompi_mpi_uint16_t", 0x4c00023c);
  const Handle uint64 = constant("ompi_mpi_uint64_t", 0x4c00083e);
  const Handle float32 = constant("ompi_mpi_float", 0x4c00040a);
  const Handle sum = constant("ompi_mpi_op_sum", 0x58000003);
  const Handle errors_return = constant("ompi_mpi_errors_return", 0x54000001);
  void* const status_ignore = reinterpret_cast<void*>(kIsOpenMpi ? 0 : 1);

  const Function<int*, char***, int, int*> init_thread{library_, "MPI_Init_thread"};
  const Function<int*> initialized{library_, "MPI_Initialized"};
  const Function<> finalize{library_, "MPI_Finalize"};
  const Function<int*> finalized{library_, "MPI_Finalized"};
  const Function<int, char*, int*> error_string{library_, "MPI_Error_string"};
  const Function<Handle, Handle*, Handle*> comm_idup{library_, "MPI_Comm_idup"};
  const Function<Handle*> comm_free{library_, "MPI_Comm_free"};
  const Function<Handle, int*> comm_rank{library_, "MPI_Comm_rank"};
  const Function<Handle, int*> comm_size{library_, "MPI_Comm_size"};
  const Function<Handle, Handle> comm_set_errhandler{library_, "MPI_Comm_set_errhandler"};
  const Function<Reduction, int, Handle*> op_create{library_, "MPI_Op_create"};
  const Function<Handle*> op_free{library_, "MPI_Op_free"};
  const Function<Handle*, int*, void*> test{library_, "MPI_Test"};
  const Function<Handle, Handle*> ibarrier{library_, "MPI_Ibarrier"};
  const Function<const void*, int, Handle, void*, int, Handle, Handle, Handle*> iallgather{library_,
                                                                                           "MPI_Iallgather"};
  const Function<const void*, void*, int, Handle, Handle, Handle, Handle*> ireduce_scatter_block{
      library_, "MPI_Ireduce_scatter_block"};
  const Function<const void*, const int*, const int*, Handle, void*, const int*, const int*, Handle, Handle,
                 Handle*>
      ialltoallv{library_, "MPI_Ialltoallv"};
};

}  // namespace moekit::parallel
