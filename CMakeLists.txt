cmake_minimum_required(VERSION 3.22)
project(moekit VERSION 0.1.0 LANGUAGES CXX)

set(MOEKIT_CUDA AUTO CACHE STRING "Build the CUDA kernels: ON, OFF, or AUTO for whenever nvcc is found")
option(BUILD_SHARED_LIBS "Build libmoekit.so in place of libmoekit.a" OFF)
option(MOEKIT_PROGRAM "Build the moekit program" ON)
option(MOEKIT_TESTS "Build the tests" OFF)
option(MOEKIT_PYTHON "Build the Python package" OFF)
option(MOEKIT_WERROR "Treat warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wshadow>")
if(MOEKIT_WERROR)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Werror>")
endif()

include(cmake/Sanitizers.cmake)
include(cmake/Dependencies.cmake)

file(GLOB_RECURSE library_sources CONFIGURE_DEPENDS
  src/layer/*.cpp src/cpu/*.cpp src/plan/*.cpp src/models/*.cpp src/bench/*.cpp)
add_library(moekit ${library_sources})
add_library(moekit::moekit ALIAS moekit)
target_include_directories(moekit PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> PRIVATE src)
target_compile_features(moekit INTERFACE cxx_std_20)
target_link_libraries(moekit PRIVATE fmt::fmt hwy::hwy JsonCpp::JsonCpp libcsv::libcsv OpenMP::OpenMP_CXX)

if(BUILD_SHARED_LIBS)
  # Without the usual define, a compiler cache serves the shared build from the static one.
  set_target_properties(moekit PROPERTIES DEFINE_SYMBOL "")
  # Calls within the library stay direct, and its CUDA runtime stays apart from any other in the process.
  target_link_options(moekit PRIVATE LINKER:-Bsymbolic-functions LINKER:--exclude-libs,ALL)
endif()

set_source_files_properties(src/cli/program.cpp src/bench/environment.cpp PROPERTIES
  COMPILE_DEFINITIONS MOEKIT_VERSION="${PROJECT_VERSION}")

include(cmake/ShippedFiles.cmake)

# The CPU kernels need every vector register, so the compiler must not borrow any for scalar code.
file(GLOB cpu_kernel_sources CONFIGURE_DEPENDS src/cpu/formats/*.cpp)
set_source_files_properties(${cpu_kernel_sources} PROPERTIES COMPILE_OPTIONS -fno-tree-slp-vectorize)

include(cmake/Cuda.cmake)
include(cmake/Parallel.cmake)
target_compile_definitions(moekit PRIVATE MOEKIT_WITH_CUDA=$<BOOL:${MOEKIT_WITH_CUDA}>)

# For the project's own programs, which also use the headers under src/.
add_library(moekit_internal INTERFACE)
target_include_directories(moekit_internal INTERFACE src)
target_link_libraries(moekit_internal INTERFACE moekit fmt::fmt JsonCpp::JsonCpp)
target_compile_definitions(moekit_internal INTERFACE MOEKIT_WITH_CUDA=$<BOOL:${MOEKIT_WITH_CUDA}>)

if(MOEKIT_PROGRAM)
  file(GLOB program_sources CONFIGURE_DEPENDS src/cli/*.cpp)
  add_executable(moekit_program ${program_sources})
  set_target_properties(moekit_program PROPERTIES OUTPUT_NAME moekit)
  target_link_libraries(moekit_program PRIVATE moekit_internal CLI11::CLI11)
  # Optimising CLI11 takes longer than all the time that it could ever save.
  set_source_files_properties(src/cli/program.cpp PROPERTIES COMPILE_OPTIONS -O0)
endif()

if(MOEKIT_PYTHON)
  add_subdirectory(python)
endif()

if(SKBUILD)
  include(cmake/Wheel.cmake)
else()
  include(cmake/Install.cmake)
endif()

if(MOEKIT_TESTS)
  if(BUILD_SHARED_LIBS)
    message(FATAL_ERROR "The tests replace functions within the library, so they need BUILD_SHARED_LIBS=OFF.")
  endif()
  enable_testing()
  add_subdirectory(tests)
endif()
