#include "parallel/launcher.h"

#include <cstdlib>

namespace moekit::parallel {

std::optional<Launcher> Launcher::find() {
  for (const bool is_open_mpi : {true, false}) {
    const char* rank = std::getenv(is_open_mpi ? "OMPI_COMM_WORLD_RANK" : "PMI_RANK");
    const char* ranks = std::getenv(is_open_mpi ? "OMPI_COMM_WORLD_SIZE" : "PMI_SIZE");
    if (rank != nullptr && ranks != nullptr) return Launcher{std::atoi(rank), std::atoi(ranks), is_open_mpi};
  }
  return std::nullopt;
}

}  // namespace moekit::parallel
