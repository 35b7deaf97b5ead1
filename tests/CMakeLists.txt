find_package(GTest REQUIRED)
find_package(rapidcheck REQUIRED)

file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS *.cpp)
list(FILTER test_sources EXCLUDE REGEX "/tests/planted/")
if(MOEKIT_SANITIZE)
  include(sanitized.cmake)
endif()
add_executable(moekit_tests ${test_sources})
target_include_directories(moekit_tests PRIVATE .)
target_link_libraries(moekit_tests PRIVATE moekit_internal GTest::gmock_main rapidcheck)
if(MOEKIT_WITH_CUDA)
  target_link_libraries(moekit_tests PRIVATE CUDA::cudart_static)
endif()
# Tests spend their time in the library, and compile much faster this way.
target_compile_options(moekit_tests PRIVATE -O1)
add_test(NAME moekit_tests COMMAND moekit_tests WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})

# The program again, with tactics that crash, hang and give wrong answers.
if(MOEKIT_PROGRAM)
  set(backends_for _ZN6moekit12backends_forENS_6Device4KindE)
  add_executable(moekit_planted planted/backend.cpp $<TARGET_OBJECTS:moekit_program>)
  target_compile_definitions(moekit_planted PRIVATE MOEKIT_BACKENDS_FOR="${backends_for}")
  target_link_options(moekit_planted PRIVATE LINKER:--wrap=${backends_for})
  target_link_libraries(moekit_planted PRIVATE moekit_internal CLI11::CLI11)
endif()

add_executable(example_layer ${PROJECT_SOURCE_DIR}/examples/layer.cpp)
target_link_libraries(example_layer PRIVATE moekit::moekit)
add_test(NAME example_layer COMMAND example_layer)

include(parallel/Ranks.cmake)
