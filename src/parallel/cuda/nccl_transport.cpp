#include <algorithm>

#include "cuda/capture.h"
#include "layer/fail.h"
#include "parallel/agreement.h"
#include "parallel/cuda/flag.h"
#include "parallel/cuda/nccl_library.h"
#include "parallel/watchdog.h"

namespace moekit::parallel {
namespace {

using cuda::check;

cuda::Event make_untimed_event() {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "creating an event");
  return cuda::Event(event);
}

// Its kernels are small, and other ranks wait for them.
cuda::Stream make_urgent_stream() {
  int highest = 0;
  check(cudaDeviceGetStreamPriorityRange(nullptr, &highest), "reading the streams' priorities");
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, highest), "creating a stream");
  return cuda::Stream(stream);
}

class NcclTransport final : public Transport {
 public:
  NcclTransport(Device device, const Membership& membership) : device_(device) {
    members = membership;
    const cuda::DeviceGuard guard(device.index);
    void* flags = nullptr;
    check(cudaHostAlloc(&flags, kFlags * sizeof(int), cudaHostAllocMapped), "allocating mapped memory");
    flags_.reset(flags);
    std::ranges::fill(this->flags(), Watchdog::kIdle);
    watchdog_.emplace(
        this->flags(), members.timeout_s,
        fmt::format("rank {} waited {} s for NCCL: another rank has died, stalled or skipped the call",
                    members.rank, members.timeout_s));
    side_ = make_urgent_stream();
    ready_ = make_untimed_event();
    std::ranges::generate(arrived_, make_untimed_event);
  }

  ~NcclTransport() override {
    if (!owns_comm_) return;
    Watchdog::set(flags()[kHost], Watchdog::kBegun);
    nccl_.comm_destroy.unchecked(comm_);
  }

  void connect(const NcclLibrary::UniqueId& id) {
    const cuda::DeviceGuard guard(device_.index);
    const Call call(*this, {device_});
    nccl_.comm_init_rank(&comm_, members.size, id, members.rank);
    owns_comm_ = true;
  }

  void borrow(void* comm) { comm_ = comm; }

  [[nodiscard]] std::optional<Device> device() const override { return device_; }

  void all_gather(const Site& site, const void* own, void* all, std::size_t bytes) override {
    nccl_.all_gather(own, all, bytes, NcclLibrary::kUint8, comm_, site.stream);
  }

  void reduce_scatter(const Site& site, const void* all, void* own, std::int64_t count, DType type) override {
    const int half = type == DType::bf16 ? NcclLibrary::kBfloat16 : NcclLibrary::kFloat16;
    nccl_.reduce_scatter(all, own, count, type == DType::fp32 ? NcclLibrary::kFloat32 : half,
                         NcclLibrary::kSum, comm_, site.stream);
  }

  void all_to_all(const Site& site, const Parcels& sent, const Parcels& received) override {
    nccl_.group_start();
    // The group must be ended whatever happens, and its end reports any failure within it.
    for (int peer = 0; peer < members.size; ++peer) {
      if (const Extent& out = sent.extents[peer]; out.bytes > 0) {
        nccl_.send.unchecked(sent.data + out.offset, out.bytes, NcclLibrary::kUint8, peer, comm_,
                             site.stream);
      }
      if (const Extent& in = received.extents[peer]; in.bytes > 0) {
        nccl_.receive.unchecked(received.data + in.offset, in.bytes, NcclLibrary::kUint8, peer, comm_,
                                site.stream);
      }
    }
    nccl_.group_end();
  }

  void start_all_to_all(const Site& site, int ticket, const Parcels& sent, const Parcels& received) override {
    check(cudaEventRecord(ready_.get(), static_cast<cudaStream_t>(site.stream)), "recording an event");
    check(cudaStreamWaitEvent(side_.get(), ready_.get()), "forking the exchange's stream");
    all_to_all({device_, side_.get()}, sent, received);
    check(cudaEventRecord(arrived_.at(ticket).get(), side_.get()), "recording an event");
  }

  void finish_all_to_all(const Site& site, int ticket) override {
    check(cudaStreamWaitEvent(static_cast<cudaStream_t>(site.stream), arrived_.at(ticket).get()),
          "joining the exchange's stream");
  }

 private:
  // The host may stall while NCCL connects, and the GPU at any time, also in the replay of a graph.
  enum Flag : std::uint8_t { kHost, kGpu, kFlags };

  [[nodiscard]] std::span<int> flags() const { return {static_cast<int*>(flags_.get()), kFlags}; }

  void begin_call(const Site& site) override {
    current_.emplace(device_.index);
    Watchdog::set(flags()[kHost], Watchdog::kBegun);
    set_flag_from_gpu(&flags()[kGpu], Watchdog::kBegun, site.stream);
  }

  void end_call(const Site& site) noexcept override {
    set_flag_from_gpu(&flags()[kGpu], Watchdog::kIdle, site.stream);
    Watchdog::set(flags()[kHost], Watchdog::kIdle);
    current_.reset();
  }

  const NcclLibrary& nccl_ = NcclLibrary::load();
  Device device_;
  cuda::Owned<void*, cudaFreeHost> flags_;
  std::optional<Watchdog> watchdog_;
  std::optional<cuda::DeviceGuard> current_;
  cuda::Stream side_;
  cuda::Event ready_;
  std::array<cuda::Event, kTickets> arrived_;
  void* comm_ = nullptr;
  bool owns_comm_ = false;
};

}  // namespace

std::shared_ptr<Transport> connect_nccl(Transport& ranks, Device device) {
  std::shared_ptr<NcclTransport> transport;
  together(ranks, [&] { transport = std::make_shared<NcclTransport>(device, ranks.members); });
  std::vector<NcclLibrary::UniqueId> id(ranks.members.rank == 0 ? 1 : 0);
  if (!id.empty()) NcclLibrary::load().get_unique_id(id.data());
  transport->connect(share_values(ranks, id).front().front());
  return transport;
}

std::shared_ptr<Transport> borrow_nccl(void* comm, double timeout_s) {
  const NcclLibrary& nccl = NcclLibrary::load();
  Membership members{.timeout_s = timeout_s};
  int index = 0;
  nccl.comm_user_rank(comm, &members.rank);
  nccl.comm_count(comm, &members.size);
  nccl.comm_device(comm, &index);
  auto transport = std::make_shared<NcclTransport>(Device::cuda(index), members);
  transport->borrow(comm);
  return transport;
}

}  // namespace moekit::parallel
