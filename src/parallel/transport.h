#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "moekit/parallel.h"

namespace moekit::parallel {

inline constexpr int kMaxChunks = 64;
// The transfers that may be under way at once: each chunk's way out and its way back.
inline constexpr int kTickets = 2 * kMaxChunks;
// Every size and offset of a transfer is a multiple of this many bytes.
inline constexpr std::size_t kTransferUnit = 16;

// Where a call's memory is, and the order in which it is used.
struct Site {
  Device device{};
  void* stream = nullptr;
};

// One rank's bytes within a buffer.
struct Extent {
  std::size_t offset = 0;
  std::size_t bytes = 0;
};

// A buffer with an extent for each rank. Those that are sent may overlap.
struct Parcels {
  std::byte* data = nullptr;
  std::span<const Extent> extents{};
};

struct Membership {
  int rank = 0;
  int size = 1;
  double timeout_s = 0;
  // Among the ranks on this machine.
  int local_rank = 0;
  int local_size = 1;
};

// The collectives that the exchanges need, from MPI or NCCL. Each is ordered with the work on its site's
// stream.
class Transport {
 public:
  Transport() = default;
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;
  virtual ~Transport() = default;

  static Transport& of(const Communicator& communicator) { return *communicator.transport_; }

  // The only device whose memory it moves, if there is such a rule.
  [[nodiscard]] virtual std::optional<Device> device() const = 0;

  virtual void all_gather(const Site& site, const void* own, void* all, std::size_t bytes) = 0;
  // `all` holds `count` floats of this type for each rank.
  virtual void reduce_scatter(const Site& site, const void* all, void* own, std::int64_t count,
                              DType type) = 0;
  virtual void all_to_all(const Site& site, const Parcels& sent, const Parcels& received) = 0;
  // The same in two halves, so that other work can run between them. The extents are read at once.
  virtual void start_all_to_all(const Site& site, int ticket, const Parcels& sent,
                                const Parcels& received) = 0;
  virtual void finish_all_to_all(const Site& site, int ticket) = 0;

  // The collectives above run within a Call.
  class Call {
   public:
    Call(Transport& transport, const Site& site) : transport_(transport), site_(site) {
      transport.begin_call(site);
    }
    Call(const Call&) = delete;
    Call& operator=(const Call&) = delete;
    ~Call() { transport_.end_call(site_); }

   private:
    Transport& transport_;
    Site site_;
  };

  Membership members;
  // Numbers the plans alike on every rank.
  int plans_made = 0;

 protected:
  virtual void begin_call(const Site& site) = 0;
  virtual void end_call(const Site& site) noexcept = 0;
};

// With no handle, all the ranks of the job.
std::shared_ptr<Transport> connect_mpi(std::optional<int> fortran_handle, double timeout_s);
std::shared_ptr<Transport> connect_nccl(Transport& ranks, Device device);
std::shared_ptr<Transport> borrow_nccl(void* comm, double timeout_s);

}  // namespace moekit::parallel
