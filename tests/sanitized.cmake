# What a build with sanitizers does otherwise. It may narrow `test_sources` and `test_libraries`.

if(NOT CMAKE_CXX_COMPILER_ID STREQUAL Clang)
  message(FATAL_ERROR "The tests with sanitizers need Clang, for libFuzzer and for an OpenMP that TSan can follow")
endif()

if(MOEKIT_SANITIZE STREQUAL thread)
  # One test has threads of its own, and it needs only the plans and the kernels.
  set(test_sources plan/concurrency_test.cpp)
  set(test_libraries)
  file(GLOB_RECURSE plan_sources
    ${PROJECT_SOURCE_DIR}/src/layer/*.cpp ${PROJECT_SOURCE_DIR}/src/cpu/*.cpp
    ${PROJECT_SOURCE_DIR}/src/plan/*.cpp)
  set_target_properties(moekit PROPERTIES SOURCES "${plan_sources}")
  # TSan sees no access of over 16 bytes, so only the kernels with the narrowest vectors are built.
  target_compile_definitions(moekit PRIVATE HWY_COMPILE_ONLY_STATIC=)
else()
  # The unrolled kernels compile five times as fast this way. ASan still checks each access.
  file(GLOB kernels
    ${PROJECT_SOURCE_DIR}/src/cpu/formats/*.cpp ${PROJECT_SOURCE_DIR}/src/cpu/integer/*/*.cpp
    ${PROJECT_SOURCE_DIR}/src/cpu/rows.cpp)
  set_property(SOURCE ${kernels} TARGET_DIRECTORY moekit APPEND PROPERTY COMPILE_OPTIONS
    -fno-sanitize=null,alignment,object-size,pointer-overflow,vptr -fsanitize-trap=undefined
    -fno-sanitize-address-use-after-scope -mllvm -asan-instrumentation-with-call-threshold=0 -U_GLIBCXX_ASSERTIONS)
  add_subdirectory(fuzz)
endif()

# Optimising instrumented assertions takes longer than running them.
set(test_bodies ${test_sources})
list(FILTER test_bodies INCLUDE REGEX "_test\\.cpp$")
set_source_files_properties(${test_bodies} PROPERTIES COMPILE_OPTIONS -O0)
