# Adds tensor and expert parallelism to the library. MPI and NCCL are loaded at run time, so the build needs neither.

file(GLOB parallel_sources CONFIGURE_DEPENDS src/parallel/*.cpp)
target_sources(moekit PRIVATE ${parallel_sources})
target_link_libraries(moekit PRIVATE ${CMAKE_DL_LIBS})

if(MOEKIT_WITH_CUDA)
  target_sources(moekit PRIVATE src/parallel/cuda/nccl_transport.cpp src/parallel/cuda/row_ops.cu)
  list(GET portable_kernels 0 portable_kernel)
  get_source_file_property(portable_architectures ${portable_kernel} COMPILE_OPTIONS)
  set_source_files_properties(src/parallel/cuda/row_ops.cu PROPERTIES COMPILE_OPTIONS "${portable_architectures}")
endif()
