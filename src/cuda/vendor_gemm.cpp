#include "cuda/vendor_gemm.h"

#include "layer/fail.h"

#if __has_include(<cublasLt.h>)
#include <cublasLt.h>
#include <dlfcn.h>

#include <memory>

#include "cuda/api.h"

namespace moekit::cuda {
namespace {

// The functions used here are the same in both versions. The library stays loaded.
void* library() {
  static void* const handle = [] {
    for (const char* name :
         {"libcublasLt.so.13", "libcublasLt.so.12", "/usr/local/cuda/lib64/libcublasLt.so"}) {
      if (void* found = dlopen(name, RTLD_LAZY)) return found;
    }
    fail<Unsupported>(
        "cuBLASLt was not found: put the folder of libcublasLt.so.13 or .12 on LD_LIBRARY_PATH");
  }();
  return handle;
}

template <typename... Parameters>
auto load(const char* name, cublasStatus_t (* /*declaration*/)(Parameters...)) {
  const auto function = reinterpret_cast<cublasStatus_t (*)(Parameters...)>(dlsym(library(), name));
  if (function == nullptr) fail<Unsupported>("cuBLASLt lacks {}", name);
  return [name, function](Parameters... arguments) {
    if (const cublasStatus_t status = function(arguments...); status != CUBLAS_STATUS_SUCCESS) {
      fail<Unsupported>("{} gave status {}", name, static_cast<int>(status));
    }
  };
}

// Takes only the type from the declaration, so that nothing links to the library.
#define MOEKIT_LOAD(name) load(#name, decltype(&(name)){})

cudaDataType_t data_type(DType type) {
  if (type == DType::fp8_e4m3) return CUDA_R_8F_E4M3;
  if (type == DType::fp32) return CUDA_R_32F;
  return type == DType::fp16 ? CUDA_R_16F : CUDA_R_16BF;
}

template <typename Object, typename Create, typename... Arguments>
std::shared_ptr<Object> make(const Create& create, const char* destroy, Arguments... arguments) {
  Object* object = nullptr;
  create(&object, arguments...);
  return {object, reinterpret_cast<cublasStatus_t (*)(Object*)>(dlsym(library(), destroy))};
}

#define MOEKIT_MAKE(Handle, stem, ...) \
  make<std::remove_pointer_t<Handle>>(MOEKIT_LOAD(stem##Create), #stem "Destroy" __VA_OPT__(, ) __VA_ARGS__)

auto layout_of(const TensorLayout& matrix) {
  const std::int64_t size = matrix.shape[0];
  return MOEKIT_MAKE(cublasLtMatrixLayout_t, cublasLtMatrixLayout, data_type(matrix.dtype), size, size, size);
}

}  // namespace

std::function<void(void*)> prepare_vendor_gemm(int index, const VendorGemm& gemm) {
  const DeviceGuard guard(index);
  const auto handle = MOEKIT_MAKE(cublasLtHandle_t, cublasLt);
  const auto input = layout_of(gemm.left);
  const auto output = layout_of(gemm.product);

  // In cuBLAS's column-major terms this is TN, the only form that FP8 takes.
  const auto operation =
      MOEKIT_MAKE(cublasLtMatmulDesc_t, cublasLtMatmulDesc, CUBLAS_COMPUTE_32F, CUDA_R_32F);
  const cublasOperation_t transposed = CUBLAS_OP_T;
  const auto set_operation = MOEKIT_LOAD(cublasLtMatmulDescSetAttribute);
  set_operation(operation.get(), CUBLASLT_MATMUL_DESC_TRANSA, &transposed, sizeof transposed);

  const auto preference = MOEKIT_MAKE(cublasLtMatmulPreference_t, cublasLtMatmulPreference);
  const std::uint64_t workspace_bytes = gemm.workspace.elements();
  const auto prefer = MOEKIT_LOAD(cublasLtMatmulPreferenceSetAttribute);
  prefer(preference.get(), CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &workspace_bytes,
         sizeof workspace_bytes);

  cublasLtMatmulHeuristicResult_t best{};
  int found = 0;
  const auto choose = MOEKIT_LOAD(cublasLtMatmulAlgoGetHeuristic);
  choose(handle.get(), operation.get(), input.get(), input.get(), output.get(), output.get(),
         preference.get(), 1, &best, &found);
  if (found == 0) fail<Unsupported>("cuBLASLt has no {} GEMM for this GPU", name_of(gemm.left.dtype));

  return [=, multiply = MOEKIT_LOAD(cublasLtMatmul)](void* stream) {
    const float one = 1;
    const float zero = 0;
    multiply(handle.get(), operation.get(), &one, gemm.right.data, input.get(), gemm.left.data, input.get(),
             &zero, gemm.product.data, output.get(), gemm.product.data, output.get(), &best.algo,
             gemm.workspace.data, workspace_bytes, static_cast<cudaStream_t>(stream));
  };
}

}  // namespace moekit::cuda

#else

std::function<void(void*)> moekit::cuda::prepare_vendor_gemm(int /*index*/, const VendorGemm& /*gemm*/) {
  fail<Unsupported>("moekit was built without cuBLAS's headers");
}

#endif
