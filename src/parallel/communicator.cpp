#include <unistd.h>

#include <algorithm>
#include <array>

#include "layer/fail.h"
#include "parallel/agreement.h"
#include "plan/devices.h"

namespace moekit {
namespace {

constexpr double kMaxTimeoutS = 1e6;

double timeout_of(const CommunicatorOptions& options) {
  if (options.timeout_s > 0 && options.timeout_s <= kMaxTimeoutS) return options.timeout_s;
  fail("timeout_s must be above 0 and at most {}, got {}", kMaxTimeoutS, options.timeout_s);
}

std::string host_name() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

}  // namespace

#if !MOEKIT_WITH_CUDA
std::shared_ptr<parallel::Transport> parallel::connect_nccl(Transport& /*ranks*/, Device /*device*/) {
  return borrow_nccl(nullptr, 0);
}

std::shared_ptr<parallel::Transport> parallel::borrow_nccl(void* /*comm*/, double /*timeout_s*/) {
  fail<Unsupported>("NCCL needs a build of moekit with CUDA");
}
#endif

Communicator::Communicator(std::shared_ptr<parallel::Transport> transport)
    : transport_(std::move(transport)) {
  parallel::Membership& members = transport_->members;
  const std::vector<std::string> hosts = share(*transport_, host_name());
  const auto own = hosts.begin() + members.rank;
  members.local_rank = static_cast<int>(std::count(hosts.begin(), own, *own));
  members.local_size = static_cast<int>(std::ranges::count(hosts, *own));
}

Communicator Communicator::mpi(const CommunicatorOptions& options) {
  return Communicator(parallel::connect_mpi(std::nullopt, timeout_of(options)));
}

Communicator Communicator::mpi_from(int fortran_handle, const CommunicatorOptions& options) {
  return Communicator(parallel::connect_mpi(fortran_handle, timeout_of(options)));
}

Communicator Communicator::nccl(const Communicator& ranks, Device device) {
  together(*ranks.transport_, [&] {
    if (device.kind != Device::Kind::cuda) fail("NCCL needs a GPU, got {}", device.name());
    require_available(device);
  });
  return Communicator(parallel::connect_nccl(*ranks.transport_, device));
}

Communicator Communicator::nccl_from(void* comm, const CommunicatorOptions& options) {
  if (comm == nullptr) fail("the ncclComm_t is null");
  return Communicator(parallel::borrow_nccl(comm, timeout_of(options)));
}

int Communicator::rank() const { return transport_->members.rank; }

int Communicator::size() const { return transport_->members.size; }

int Communicator::local_rank() const { return transport_->members.local_rank; }

}  // namespace moekit
