#pragma once

#include <optional>

namespace moekit::parallel {

// What mpirun tells the processes that it starts, before any MPI is loaded.
struct Launcher {
  int rank = 0;
  int ranks = 1;
  // Otherwise it is of MPICH's family.
  bool is_open_mpi = false;

  // Nothing if no such program started this process.
  static std::optional<Launcher> find();
};

}  // namespace moekit::parallel
