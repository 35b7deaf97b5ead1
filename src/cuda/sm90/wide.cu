#include "cuda/sm90/kernel.cuh"

namespace moekit::cuda::sm90 {

template void launch<kWide>(const KernelVariant&, const KernelArguments&, int, void*);

}  // namespace moekit::cuda::sm90
