#include <algorithm>
#include <limits>

#include "parallel/cpu_sums.h"
#include "parallel/launcher.h"
#include "parallel/mpi_session.h"
#include "parallel/row_ops.h"
#include "parallel/transport.h"

namespace moekit::parallel {
namespace {

// MPI counts in ints, so bytes travel as words.
constexpr std::size_t kWord = sizeof(std::uint64_t);

int checked_count(std::size_t count) {
  if (count <= std::numeric_limits<int>::max()) return static_cast<int>(count);
  fail<Unsupported>("the exchange is too large for MPI's 32-bit counts: bring fewer tokens to a call");
}

int words_in(std::size_t bytes) { return checked_count(bytes / kWord); }

// MPI has no 16-bit floats.
template <DType kType, typename Handle>
void add_halves(void* terms, void* sums, int* count, Handle* /*type*/) {
  for (std::int64_t first = 0; first < *count; first += CpuSums::kWidth) {
    CpuSums piece(first, *count);
    piece.add(sums, kType);
    piece.add(terms, kType);
    piece.store(sums, kType);
  }
}

// Stands in for a GPU's buffer, which MPI cannot read. On the CPU it does nothing.
class HostCopy {
 public:
  const void* of_sent(const Site& site, const void* data, std::span<const Extent> extents) {
    if (site.device.kind == Device::Kind::cpu) return data;
    reserve(extents);
    for (const Extent& extent : extents_) copy(site, buffer_.data(), data, extent);
    return buffer_.data();
  }

  void* for_received(const Site& site, void* data, std::span<const Extent> extents) {
    destination_ = data;
    if (site.device.kind == Device::Kind::cpu) return data;
    reserve(extents);
    return buffer_.data();
  }

  void deliver(const Site& site) const {
    if (site.device.kind == Device::Kind::cpu) return;
    for (const Extent& extent : extents_) copy(site, destination_, buffer_.data(), extent);
  }

 private:
  static void copy(const Site& site, void* to, const void* from, const Extent& extent) {
    row_ops(site.device)
        .copy(site, static_cast<std::byte*>(to) + extent.offset,
              static_cast<const std::byte*>(from) + extent.offset, extent.bytes);
  }

  // Extents that touch are copied as one.
  void reserve(std::span<const Extent> extents) {
    extents_.clear();
    std::size_t end = 0;
    for (const Extent& extent : extents) {
      if (extents_.empty() || extent.offset > end) extents_.push_back({extent.offset});
      end = std::max(end, extent.offset + extent.bytes);
      extents_.back().bytes = end - extents_.back().offset;
    }
    if (end >= buffer_.size()) buffer_ = Buffer(Device::cpu(), end + kTransferUnit);
  }

  Buffer buffer_;
  std::vector<Extent> extents_;
  void* destination_ = nullptr;
};

// MPI reads these until the transfer has ended.
struct WordExtents {
  std::vector<int> counts;
  std::vector<int> offsets;

  void assign(std::span<const Extent> extents) {
    counts.clear();
    offsets.clear();
    for (const Extent& extent : extents) {
      counts.push_back(words_in(extent.bytes));
      offsets.push_back(words_in(extent.offset));
    }
  }
};

template <typename Handle>
class MpiTransport final : public Transport {
 public:
  MpiTransport(const SharedLibrary& library, std::optional<int> fortran_handle, double timeout_s)
      : session_(MpiSession<Handle>::start(library, timeout_s)), mpi_(session_.mpi) {
    if (session_.is_finalized()) fail("MPI has been finalised");
    const Handle parent = fortran_handle ? mpi_.comm_from_fortran(*fortran_handle) : mpi_.world;
    mpi_.comm_rank(parent, &members.rank);
    mpi_.comm_size(parent, &members.size);
    members.timeout_s = timeout_s;
    if (const auto launcher = Launcher::find();
        !fortran_handle && launcher && launcher->ranks != members.size) {
      fail<Unsupported>(
          "mpirun started {} ranks, but the MPI library sees {}: set MOEKIT_MPI_LIBRARY to the "
          "library that belongs to this mpirun",
          launcher->ranks, members.size);
    }
    // A copy keeps these collectives apart from the program's own.
    mpi_.comm_idup(parent, &comm_, &transfers_[0].request);
    wait(transfers_[0], "the making of a communicator");
    mpi_.comm_set_errhandler(comm_, mpi_.errors_return);
    mpi_.op_create(add_halves<DType::bf16, Handle>, 1, &add_bf16_);
    mpi_.op_create(add_halves<DType::fp16, Handle>, 1, &add_fp16_);
  }

  ~MpiTransport() override {
    if (session_.broken || session_.is_finalized()) return;
    mpi_.op_free.unchecked(&add_bf16_);
    mpi_.op_free.unchecked(&add_fp16_);
    mpi_.comm_free.unchecked(&comm_);
  }

  [[nodiscard]] std::optional<Device> device() const override { return std::nullopt; }

  void all_gather(const Site& site, const void* own, void* all, std::size_t bytes) override {
    Transfer& transfer = transfers_[0];
    const Extent one{0, bytes};
    const Extent every{0, bytes * members.size};
    words_in(every.bytes);
    mpi_.iallgather(transfer.sent.of_sent(site, own, {&one, 1}), words_in(bytes), mpi_.uint64,
                    transfer.received.for_received(site, all, {&every, 1}), words_in(bytes), mpi_.uint64,
                    comm_, &transfer.request);
    wait(transfer, "an all-gather");
    transfer.received.deliver(site);
  }

  void reduce_scatter(const Site& site, const void* all, void* own, std::int64_t count, DType type) override {
    Transfer& transfer = transfers_[0];
    const Extent one{0, static_cast<std::size_t>(count) * size_of(type)};
    const Extent every{0, one.bytes * members.size};
    checked_count(count * members.size);
    const bool wide = type == DType::fp32;
    mpi_.ireduce_scatter_block(
        transfer.sent.of_sent(site, all, {&every, 1}), transfer.received.for_received(site, own, {&one, 1}),
        static_cast<int>(count), wide ? mpi_.float32 : mpi_.uint16,
        wide ? mpi_.sum : (type == DType::bf16 ? add_bf16_ : add_fp16_), comm_, &transfer.request);
    wait(transfer, "a reduce-scatter");
    transfer.received.deliver(site);
  }

  void all_to_all(const Site& site, const Parcels& sent, const Parcels& received) override {
    start_all_to_all(site, 0, sent, received);
    finish_all_to_all(site, 0);
  }

  void start_all_to_all(const Site& site, int ticket, const Parcels& sent, const Parcels& received) override {
    Transfer& transfer = transfers_.at(ticket);
    auto& [out, in] = transfer.words;
    out.assign(sent.extents);
    in.assign(received.extents);
    mpi_.ialltoallv(transfer.sent.of_sent(site, sent.data, sent.extents), out.counts.data(),
                    out.offsets.data(), mpi_.uint64,
                    transfer.received.for_received(site, received.data, received.extents), in.counts.data(),
                    in.offsets.data(), mpi_.uint64, comm_, &transfer.request);
    transfer.under_way = true;
  }

  void finish_all_to_all(const Site& site, int ticket) override {
    wait(transfers_.at(ticket), "an all-to-all");
    transfers_.at(ticket).received.deliver(site);
  }

 private:
  struct Transfer {
    Handle request{};
    bool under_way = false;
    HostCopy sent;
    HostCopy received;
    std::array<WordExtents, 2> words;
  };

  void begin_call(const Site& /*site*/) override {
    if (session_.broken) fail<CommunicationError>("an earlier exchange was left unfinished");
  }

  void end_call(const Site& /*site*/) noexcept override {
    if (std::ranges::any_of(transfers_, &Transfer::under_way)) session_.broken = true;
  }

  void wait(Transfer& transfer, std::string_view what) {
    // It stays so if the wait fails.
    session_.broken = true;
    if (!session_.wait(transfer.request, members.timeout_s)) {
      fail<CommunicationError>(
          "rank {} waited {} s in {}: another rank has died, stalled or skipped the call", members.rank,
          members.timeout_s, what);
    }
    session_.broken = transfer.under_way = false;
  }

  MpiSession<Handle>& session_;
  const MpiLibrary<Handle>& mpi_;
  Handle comm_{};
  Handle add_bf16_{};
  Handle add_fp16_{};
  std::array<Transfer, kTickets> transfers_;
};

// An MPI works only under its own mpirun.
std::vector<std::string> library_files() {
  const std::optional<Launcher> launcher = Launcher::find();
  std::vector<std::string> files;
  if (!launcher || launcher->is_open_mpi) files = {"libmpi.so.40"};
  if (!launcher || !launcher->is_open_mpi) files.insert(files.end(), {"libmpi.so.12", "libmpich.so.12"});
  return files;
}

}  // namespace

std::shared_ptr<Transport> connect_mpi(std::optional<int> fortran_handle, double timeout_s) {
  const SharedLibrary library({"MPI", "MPI_Init_thread", "MOEKIT_MPI_LIBRARY", library_files()});
  if (SharedLibrary::find("ompi_mpi_comm_world") != nullptr) {
    return std::make_shared<MpiTransport<void*>>(library, fortran_handle, timeout_s);
  }
  // MPICH's mpi.h names this function, so every library with its interface exports it.
  if (SharedLibrary::find("MPIR_Dup_fn") == nullptr) {
    fail<Unsupported>("this MPI has the binary interface of neither Open MPI nor MPICH");
  }
  return std::make_shared<MpiTransport<int>>(library, fortran_handle, timeout_s);
}

}  // namespace moekit::parallel
