# The libFuzzer programs. Without them, moekit_tests still replays the seeds.

# Only the parsers report coverage, so that the fuzzers spend no time on kernels.
file(GLOB_RECURSE parsers CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/models/*.cpp)
foreach(name layer/activation layer/block_spec layer/spec plan/csv plan/table plan/table_aiter bench/trace)
  list(APPEND parsers ${PROJECT_SOURCE_DIR}/src/${name}.cpp)
endforeach()
set_property(SOURCE ${parsers} TARGET_DIRECTORY moekit APPEND PROPERTY COMPILE_OPTIONS -fsanitize=fuzzer-no-link)

add_library(fuzz_support OBJECT input.cpp mutator.cc)
target_include_directories(fuzz_support PUBLIC ..)
target_link_libraries(fuzz_support PUBLIC moekit_internal)

add_custom_target(fuzzers)
foreach(name checkpoint config table trace)
  add_executable(fuzz_${name} EXCLUDE_FROM_ALL entry.cc ${name}.cpp)
  target_compile_definitions(fuzz_${name} PRIVATE MOEKIT_FUZZ_TARGET=${name})
  target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
  target_link_libraries(fuzz_${name} PRIVATE fuzz_support)
  add_dependencies(fuzzers fuzz_${name})
endforeach()
