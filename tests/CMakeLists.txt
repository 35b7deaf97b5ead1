find_package(GTest REQUIRED)
find_package(rapidcheck REQUIRED)

file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS *.cpp)
add_executable(moekit_tests ${test_sources})
target_include_directories(moekit_tests PRIVATE .)
target_link_libraries(moekit_tests PRIVATE moekit_internal GTest::gmock_main rapidcheck)
if(MOEKIT_WITH_CUDA)
  target_link_libraries(moekit_tests PRIVATE CUDA::cudart_static)
endif()
# Tests spend their time in the library, and compile much faster this way.
target_compile_options(moekit_tests PRIVATE -O1)
add_test(NAME moekit_tests COMMAND moekit_tests WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})

add_executable(example_layer ${PROJECT_SOURCE_DIR}/examples/layer.cpp)
target_link_libraries(example_layer PRIVATE moekit::moekit)
add_test(NAME example_layer COMMAND example_layer)
