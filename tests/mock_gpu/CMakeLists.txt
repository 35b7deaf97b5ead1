# The host's side of the GPU back ends, on a mock of the CUDA runtime. It needs no GPU, and uses none.

file(GLOB mock_sources CONFIGURE_DEPENDS *.cpp)
add_executable(moekit_mock_gpu_tests ${mock_sources})
target_link_libraries(moekit_mock_gpu_tests PRIVATE test_settings test_support)
add_test(NAME moekit_mock_gpu_tests COMMAND moekit_mock_gpu_tests)
set_tests_properties(moekit_mock_gpu_tests PROPERTIES ENVIRONMENT "RC_PARAMS=seed=1 max_success=10000")

set(mocked
  __cudaRegisterFunction cudaDeviceSynchronize cudaFree cudaFuncGetAttributes cudaFuncSetAttribute cudaGetDevice
  cudaGetDeviceCount cudaGetDeviceProperties cudaGetDeviceProperties_v2 cudaGetDriverEntryPointByVersion
  cudaGetFuncBySymbol cudaMalloc cudaMemset cudaMemsetAsync cudaSetDevice cudaStreamCreateWithFlags
  cudaStreamDestroy cudaStreamSynchronize cudaThreadExchangeStreamCaptureMode)
list(TRANSFORM mocked PREPEND LINKER:--wrap=)
target_link_options(moekit_mock_gpu_tests PRIVATE ${mocked})
