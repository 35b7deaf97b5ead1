#pragma once

#include <array>
#include <cstddef>

#include "parallel/shared_library.h"

namespace moekit::parallel {

// The part of NCCL that the transport calls, as it has been since version 2.10. The CUDA toolkit does not
// bring nccl.h. A `void*` after the data is a communicator, and the last one a stream.
class NcclLibrary {
  template <typename... Parameters>
  using Function = LibraryFunction<Parameters...>;

  SharedLibrary library_{{"NCCL", "ncclCommInitRank", "MOEKIT_NCCL_LIBRARY", {"libnccl.so.2"}}};

  NcclLibrary() {
    const auto text = reinterpret_cast<const char* (*)(int)>(library_.require("ncclGetErrorString"));
    library_.describe_status = [text](int status) { return text(status); };
  }

 public:
  using UniqueId = std::array<char, 128>;
  static constexpr int kUint8 = 1;
  static constexpr int kFloat16 = 6;
  static constexpr int kFloat32 = 7;
  static constexpr int kBfloat16 = 9;
  static constexpr int kSum = 0;

  // It is never destroyed, since static communicators use it.
  static const NcclLibrary& load() {
    static const auto* const library = new NcclLibrary();
    return *library;
  }

  const Function<UniqueId*> get_unique_id{library_, "ncclGetUniqueId"};
  const Function<void**, int, UniqueId, int> comm_init_rank{library_, "ncclCommInitRank"};
  const Function<void*> comm_destroy{library_, "ncclCommDestroy"};
  const Function<void*, int*> comm_count{library_, "ncclCommCount"};
  const Function<void*, int*> comm_user_rank{library_, "ncclCommUserRank"};
  const Function<void*, int*> comm_device{library_, "ncclCommCuDevice"};
  const Function<> group_start{library_, "ncclGroupStart"};
  const Function<> group_end{library_, "ncclGroupEnd"};
  const Function<const void*, std::size_t, int, int, void*, void*> send{library_, "ncclSend"};
  const Function<void*, std::size_t, int, int, void*, void*> receive{library_, "ncclRecv"};
  const Function<const void*, void*, std::size_t, int, void*, void*> all_gather{library_, "ncclAllGather"};
  const Function<const void*, void*, std::size_t, int, int, void*, void*> reduce_scatter{library_,
                                                                                         "ncclReduceScatter"};
};

}  // namespace moekit::parallel
