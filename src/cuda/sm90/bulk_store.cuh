#pragma once

#include "cuda/sm90/pipeline.cuh"
#include "cuda/sm90/tma.cuh"

// In a bulk tactic, results leave by TMA while the consumers multiply their next piece. There is no room for
// a buffer that large, so each consumer takes one of the piece's last two stages. It writes panels there,
// with a line of 64 outputs for each token, and the stage returns to the ring once TMA has read them.
namespace moekit::cuda::sm90 {

inline constexpr int kPanelOutputs = kLineBytes / 2;

// Whether a thread's sums hold the gate and the up projection of an activation that is worth unrolling.
__device__ inline bool activates_in_registers(const Gemm& gemm) {
  const Activation::Kind kind = gemm.activation.kind;
  return (kind == Activation::Kind::swiglu || kind == Activation::Kind::clamped_swiglu) &&
         gemm.loads_two_matrices() && !gemm.weighs && gemm.taps.adapter_terms == nullptr;
}

// One thread stores the panels of both consumers, and frees their stages. `next_slot` follows the piece's.
template <typename Tile>
__device__ void send_panels(const KernelArguments& arguments, SharedState<Tile>& shared, const Work& work,
                            int next_slot) {
  const int panels = work.gemm == 1 ? 2 : activates_in_registers(arguments.gemms[0]) ? 1 : 0;
  const CUtensorMap& map = work.gemm == 1 ? arguments.result_map : arguments.token_maps[1];
  const std::uint64_t policy = work.gemm == 1 ? evict_first_policy() : evict_normal_policy();
#pragma unroll
  for (int consumer = 0; consumer < kConsumers; ++consumer) {
#pragma unroll 1
    for (int panel = 0; panel < panels; ++panel) {
      const int output = ((work.part * kConsumers + consumer) * panels + panel) * kPanelOutputs;
      store_box(map, corner_in_tile(work.tokens, output, 0),
                shared.weights_address(Tile::kept_slot(next_slot, consumer)) + panel * Tile::kSlabBytes,
                policy);
    }
    commit_stores();
  }
  wait_until_stores_read<1>();
  shared.release_for_consumers(Tile::kept_slot(next_slot, 0));
  wait_until_stores_read<0>();
  shared.release_for_consumers(Tile::kept_slot(next_slot, 1));
  if (work.gemm == 0) wait_until_stored();
}

}  // namespace moekit::cuda::sm90
