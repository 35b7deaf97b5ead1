find_package(GTest REQUIRED)
find_package(rapidcheck REQUIRED)

file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS *.cpp)
list(FILTER test_sources EXCLUDE REGEX "/tests/(mock_gpu|planted|support)/")
set(test_libraries test_support)
if(MOEKIT_SANITIZE)
  include(sanitized.cmake)
endif()

add_library(test_settings INTERFACE)
target_include_directories(test_settings INTERFACE .)
target_link_libraries(test_settings INTERFACE moekit_internal GTest::gmock_main rapidcheck)
# Tests spend their time in the library, and compile much faster this way.
target_compile_options(test_settings INTERFACE -O1)

file(GLOB support_sources CONFIGURE_DEPENDS support/*.cpp)
add_library(test_support OBJECT EXCLUDE_FROM_ALL ${support_sources})
target_link_libraries(test_support PUBLIC test_settings)

if(MOEKIT_WITH_CUDA)
  target_link_libraries(test_settings INTERFACE CUDA::cudart_static)
  add_subdirectory(mock_gpu)
endif()

add_executable(moekit_tests ${test_sources})
target_link_libraries(moekit_tests PRIVATE test_settings ${test_libraries})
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
