#include "cuda/decode/split/kernel.cuh"
#include "cuda/formats/e4m3.cuh"
#include "cuda/formats/int8.cuh"

namespace moekit::cuda::decode::split {
namespace {

// Gives a lane four adjacent weights of each step, which one instruction fetches for two steps. The tokens
// are read in the same order.
template <typename Codec>
class InWords : public Codec {
 public:
  __device__ void read(const Stage<InWords>& weights, int row, int slab) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      sm80::load_matrices<false>(words_[i],
                                 shared_address(weights.line(row, slab / 2)) +
                                     swizzled(lane_index() % 16, slab % 2 * 4 + 2 * i + lane_index() / 16));
    }
  }

  __device__ void expand(int step, const RowTerms& /*terms*/, Fragment& fragment) const {
#pragma unroll
    for (int upper = 0; upper < 2; ++upper) {
      const std::uint32_t word = words_[step / 2][step % 2 * 2 + upper];
      fragment[upper] = expand_half<0>(word);
      fragment[2 + upper] = expand_half<1>(word);
    }
  }

 private:
  template <int kHalf>
  static __device__ std::uint32_t expand_half(std::uint32_t word) {
    if constexpr (std::is_same_v<Codec, E4m3<__half>>) return halves_of_e4m3(word >> 16 * kHalf);
    return Codec::template expand_pair<kHalf>(word, Codec::kPlainTerm);
  }

  Fragment words_[2];
};

template <typename T>
void launch_format(const Arguments& arguments, void* stream) {
  if (arguments.phases[0].gemm.format == Format::int8) return launch<InWords<Int8<T>>, 8>(arguments, stream);
  launch<InWords<E4m3<T>>, 8>(arguments, stream);
}

}  // namespace

void launch_eight_bits(const Arguments& arguments, void* stream) {
  const Phase& phase = arguments.phases[0];
  if (phase.gemm.output_type == DType::fp16 || multiplies_codes(phase.gemm.format, phase.pass.format))
    return launch_format<__half>(arguments, stream);
  launch_format<__nv_bfloat16>(arguments, stream);
}

}  // namespace moekit::cuda::decode::split
