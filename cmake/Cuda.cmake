# Adds the CUDA kernels to the library, and sets MOEKIT_WITH_CUDA.

# NVIDIA's packages leave nvcc off the PATH.
set(ENV{PATH} "$ENV{PATH}:/usr/local/cuda/bin")

set(oldest_cuda 12.5)
set(MOEKIT_WITH_CUDA OFF)
if(MOEKIT_CUDA)
  include(CheckLanguage)
  check_language(CUDA)
  set(found "no working nvcc was found through CUDACXX, on PATH or in /usr/local/cuda/bin")
  if(CMAKE_CUDA_COMPILER)
    execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --version OUTPUT_VARIABLE nvcc_banner)
    string(REGEX MATCH "release ([0-9.]+)" nvcc_release "${nvcc_banner}")
    if(CMAKE_MATCH_1 VERSION_GREATER_EQUAL oldest_cuda)
      set(MOEKIT_WITH_CUDA ON)
    endif()
    set(found "${CMAKE_CUDA_COMPILER} is ${nvcc_release}")
  endif()
  if(NOT MOEKIT_WITH_CUDA)
    set(problem "moekit's GPU kernels need CUDA ${oldest_cuda} or later, but ${found}.")
    if(NOT MOEKIT_CUDA STREQUAL "AUTO")
      set(severity FATAL_ERROR)
    elseif(CMAKE_CUDA_COMPILER)
      set(severity WARNING)
    else()
      set(severity STATUS)
    endif()
    # So that a toolkit installed later is found.
    unset(CMAKE_CUDA_COMPILER CACHE)
    message(${severity} "${problem} Set CUDACXX to another nvcc, or MOEKIT_CUDA=OFF for the CPU alone.")
  endif()
endif()
if(NOT MOEKIT_WITH_CUDA)
  message(STATUS "moekit: building without CUDA")
  return()
endif()

# Architectures are set for each source below, since wgmma assembles for sm_90a alone.
set(CMAKE_CUDA_ARCHITECTURES OFF)
enable_language(CUDA)
find_package(CUDAToolkit ${oldest_cuda} REQUIRED)
# CMake learned this flag in 3.25.2, just after the release that Debian 12 has.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)

file(GLOB_RECURSE cuda_host_sources CONFIGURE_DEPENDS src/cuda/*.cpp)
file(GLOB_RECURSE portable_kernels CONFIGURE_DEPENDS src/cuda/*.cu)
file(GLOB_RECURSE sm90_kernels CONFIGURE_DEPENDS src/cuda/sm90/*.cu src/cuda/decode/*.cu)
list(FILTER portable_kernels EXCLUDE REGEX "/src/cuda/(sm90|decode)/")
# ccache takes the short form, -gencode, for -g, and then serves no other build folder.
set_source_files_properties(${sm90_kernels} PROPERTIES COMPILE_OPTIONS
  "--generate-code=arch=compute_90a,code=sm_90a")
# The driver compiles the compute_80 PTX for GPUs newer than Hopper.
set_source_files_properties(${portable_kernels} PROPERTIES COMPILE_OPTIONS
  "--generate-code=arch=compute_80,code=[sm_80,compute_80];--generate-code=arch=compute_90,code=sm_90")

target_sources(moekit PRIVATE ${cuda_host_sources} ${portable_kernels} ${sm90_kernels})
target_compile_options(moekit PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>")
if(MOEKIT_WERROR)
  target_compile_options(moekit PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:-Werror=all-warnings>")
endif()
# The target is older than the language, so it has missed a launcher that came from the environment.
set_target_properties(moekit PROPERTIES CUDA_ARCHITECTURES OFF CUDA_STANDARD 20
  CUDA_COMPILER_LAUNCHER "${CMAKE_CUDA_COMPILER_LAUNCHER}")
target_link_libraries(moekit PRIVATE CUDA::cudart_static)
