#pragma once

#include <chrono>
#include <cstdlib>
#include <thread>

#include "layer/fail.h"
#include "parallel/mpi_library.h"
#include "parallel/watchdog.h"

namespace moekit::parallel {

// A process's use of MPI, from its start to the exit.
template <typename Handle>
class MpiSession {
 public:
  // It is never destroyed, since exit handlers and static communicators use it.
  static MpiSession& start(const SharedLibrary& library, double timeout_s) {
    static auto* const session = new MpiSession(library, timeout_s);
    return *session;
  }

  // MPI's own waits have no limit. False if the time ran out.
  bool wait(Handle& request, double timeout_s) const {
    using namespace std::chrono_literals;
    const auto start = std::chrono::steady_clock::now();
    while (true) {
      int done = 0;
      mpi.test(&request, &done, mpi.status_ignore);
      if (done != 0) return true;
      const std::chrono::duration<double> waited = std::chrono::steady_clock::now() - start;
      if (waited.count() > timeout_s) return false;
      // The rank that it waits for may need this core.
      if (waited < 100ms) {
        std::this_thread::yield();
      } else {
        std::this_thread::sleep_for(100us);
      }
    }
  }

  [[nodiscard]] bool is_finalized() const {
    int finalized = 0;
    mpi.finalized.unchecked(&finalized);
    return finalized != 0;
  }

  const MpiLibrary<Handle> mpi;
  // A collective was left unfinished, so MPI_Finalize would never return.
  bool broken = false;

 private:
  // How long a process that exits with an error waits to see whether all do.
  static constexpr double kGraceS = 5;

  MpiSession(const SharedLibrary& library, double timeout_s) : mpi(library) {
    int initialized = 0;
    mpi.initialized(&initialized);
    if (initialized != 0) return;
    int flag = Watchdog::kBegun;
    const Watchdog watchdog({&flag, 1}, timeout_s,
                            fmt::format("MPI did not start within {} s: a rank has stalled", timeout_s));
    int provided = 0;
    mpi.init_thread(nullptr, nullptr, mpi.kThreadSerialized, &provided);
    mpi.comm_set_errhandler(mpi.world, mpi.errors_return);
    on_exit([](int status, void* session) { static_cast<MpiSession*>(session)->end(status); }, this);
  }

  // A process that exits without finalising makes mpirun end all the others.
  void end(int status) const noexcept {
    if (broken || is_finalized()) return;
    try {
      if (status != 0) {
        Handle request{};
        mpi.ibarrier(mpi.world, &request);
        if (!wait(request, kGraceS)) return;
      }
      mpi.finalize();
    } catch (const Error&) {
      // The other ranks are gone already.
      return;
    }
  }
};

}  // namespace moekit::parallel
