# The CPU kernels and their tests alone, for tests/emulated.sh to cross-build. It needs no library of the
# other architecture: GoogleTest is built from Debian's sources, and fmt and Highway serve as headers.
cmake_minimum_required(VERSION 3.22)
project(moekit_arm64_tests LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
get_filename_component(root ../../.. ABSOLUTE)
set(gtest /usr/src/googletest/googletest)
set(gmock /usr/src/googletest/googlemock)
find_package(OpenMP REQUIRED COMPONENTS CXX)

file(GLOB_RECURSE kernels CONFIGURE_DEPENDS ${root}/src/cpu/*.cpp)
file(GLOB others CONFIGURE_DEPENDS
  ${root}/src/layer/*.cpp ${root}/src/plan/*.cpp ${root}/src/bench/random.cpp ${root}/tests/support/*.cpp)
list(FILTER others EXCLUDE REGEX "src/plan/(csv|table)[^/]*$")
# A library, so that only what the tests use has to link.
add_library(product STATIC ${kernels} ${others} no_tables.cc)
target_include_directories(product PUBLIC ${root}/include ${root}/src ${root}/tests)
target_compile_definitions(product PUBLIC FMT_HEADER_ONLY MOEKIT_WITH_CUDA=0)
target_link_libraries(product PUBLIC OpenMP::OpenMP_CXX)
set_source_files_properties(${kernels} PROPERTIES COMPILE_OPTIONS "-O2;-Wall;-Wextra;-Werror")

file(GLOB tests CONFIGURE_DEPENDS ${root}/tests/cpu/*.cpp)
list(FILTER tests EXCLUDE REGEX "property_test")
add_executable(moekit_tests ${tests} ${root}/tests/conformance/small_test.cpp
  ${gtest}/src/gtest-all.cc ${gmock}/src/gmock-all.cc ${gmock}/src/gmock_main.cc)
target_include_directories(moekit_tests PRIVATE ${gtest} ${gmock})
target_link_libraries(moekit_tests PRIVATE product)
