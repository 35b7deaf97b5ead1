#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>
#include <variant>

#include "moekit/error.h"
#include "moekit/plan.h"

// Tensor and expert parallelism: the forward pass of one layer's routed experts, spread over processes.
namespace moekit {

namespace parallel {
class Transport;
}

// Another rank died or stalled, or MPI or NCCL failed. The communicator cannot be used again.
class CommunicationError : public Error {
 public:
  using Error::Error;
};

struct CommunicatorOptions {
  // How long a rank waits for the others. MPI then throws CommunicationError. NCCL, whose calls nothing waits
  // for, ends the process with a message and exit code 1, as does MPI if it cannot even start.
  double timeout_s = 120;
};

// The ranks of a job, and the library that joins them, which is loaded when it is first needed. Every rank
// makes it at the same point. Copies share it, and one thread at a time may use it or its plans.
class Communicator {
 public:
  // All the processes that mpirun started. Unless the program has initialised MPI, this does, and finalises
  // it at exit. Tensors on a GPU pass through host memory.
  static Communicator mpi(const CommunicatorOptions& options = {});
  // The ranks of one of the program's own communicators, given as `MPI_Comm_c2f(comm)`.
  static Communicator mpi_from(int fortran_handle, const CommunicatorOptions& options = {});
  // The same ranks and timeout over NCCL. Each rank names a GPU of its own.
  static Communicator nccl(const Communicator& ranks, Device device);
  // A blocking ncclComm_t of the shared libnccl, which stays the caller's and must outlive the result.
  static Communicator nccl_from(void* comm, const CommunicatorOptions& options = {});

  [[nodiscard]] int rank() const;
  [[nodiscard]] int size() const;
  // Counts only the ranks on this machine, so it can choose a GPU.
  [[nodiscard]] int local_rank() const;

 private:
  friend class parallel::Transport;
  explicit Communicator(std::shared_ptr<parallel::Transport> transport);

  std::shared_ptr<parallel::Transport> transport_;
};

// Rank e·tp + t holds slice t of the experts of EP rank e.
struct ShardPlace {
  int tp = 1;
  int ep = 1;
  int rank = 0;
};

// One rank's part of a layer. Experts go in runs, and `inter` is cut at multiples of 32. Where either does
// not divide evenly, the first ranks hold more.
class Shard {
 public:
  Shard(const LayerSpec& whole, const ShardPlace& place);

  // Its `first_expert` and `experts` say which experts these are. It has no identity ids.
  [[nodiscard]] const LayerSpec& spec() const { return spec_; }
  // Where its slice starts in the whole layer's `inter`.
  [[nodiscard]] int first_inter() const { return first_inter_; }

  // Views of this part of the whole layer's weights, whose memory is not read. A cut through a block of
  // scales gives both sides that scale, and only the first slice keeps the down bias.
  [[nodiscard]] ExpertWeights cut(const ExpertWeights& whole) const;
  // Likewise for a layer of one expert, as a QuantizedExperts::Source gives it.
  [[nodiscard]] ExpertWeights cut_expert(const ExpertWeights& expert) const;

 private:
  [[nodiscard]] ExpertWeights cut_inter(const ExpertWeights& weights) const;

  LayerSpec whole_;
  LayerSpec spec_;
  int first_inter_ = 0;
};

// Every token goes to every rank, and their terms are reduce-scattered.
struct AllGather {
  // Pads each rank to this many tokens, so that the host never waits for their counts.
  std::optional<std::int64_t> capacity{};
  // fp32 or bf16: the type in which the terms are summed. By default that of x.
  std::optional<DType> reduce_type{};
};

// A token goes once to each rank that holds a part of any of its experts. What comes back is summed in fp32.
struct AllToAll {
  // Sends exactly this many rows to each rank, so that the host never waits for their counts. A token that
  // finds no room gets a row of NaNs, which cannot happen up to this many tokens.
  std::optional<std::int64_t> capacity{};
  // Cuts the tokens, and the capacity, into up to 64 parts. One travels while another computes.
  int chunks = 1;
  // The tokens go out as E4M3, with a scale for each 128 values.
  bool fp8 = false;
};

using Exchange = std::variant<AllGather, AllToAll>;

struct ParallelOptions {
  // How many ranks split each expert's `inter`. EP is the number of ranks over it.
  int tp = 1;
  Exchange exchange = AllToAll{};
  // `max_tokens` is the most that any one rank brings to a call.
  PlanOptions plan{};
};

// A Plan for a whole layer, of which each rank holds a shard. Every rank makes the same plans, and runs them
// in the same order.
class ParallelPlan {
 public:
  // If the ranks disagree on the layer or the options, or one cannot run its shard, all throw the same error.
  ParallelPlan(const LayerSpec& whole, const Communicator& communicator, Device device,
               const ParallelOptions& options = {});
  ParallelPlan(ParallelPlan&&) noexcept;
  ParallelPlan& operator=(ParallelPlan&&) noexcept;
  ~ParallelPlan();

  [[nodiscard]] const Shard& shard() const;
  [[nodiscard]] std::size_t workspace_bytes() const;

  // `weights` are the shard's; a down bias counts only on the first slice. `batch` holds this rank's own
  // tokens, any number or none, with the whole layer's ids. Returns the tactic that ran here, which is empty
  // if no token came.
  //
  // With NCCL and a capacity it never waits for the device, and can be captured in a CUDA graph.
  std::string_view run(const ExpertWeights& weights, const Batch& batch, const Execution& execution) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace moekit
