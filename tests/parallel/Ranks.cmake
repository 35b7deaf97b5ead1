# The tests that need several processes.

add_executable(example_parallel_layer ${PROJECT_SOURCE_DIR}/examples/parallel_layer.cpp)
target_link_libraries(example_parallel_layer PRIVATE moekit::moekit)

find_program(MOEKIT_MPIRUN mpirun)
if(NOT MOEKIT_MPIRUN)
  message(STATUS "moekit: there is no mpirun, so the tests on several ranks will not run")
  return()
endif()

function(moekit_test_on_ranks name ranks target)
  add_test(NAME ${name} COMMAND ${MOEKIT_MPIRUN} -n ${ranks} $<TARGET_FILE:${target}> ${ARGN})
  # Open MPI 4 and 5 otherwise refuse root, and more ranks than cores.
  set(environment OMP_NUM_THREADS=1 OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
    OMPI_MCA_rmaps_base_oversubscribe=1 PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe)
  if(MOEKIT_SANITIZE)
    # Open MPI leaks, in libraries that it has closed by the time that a suppression could name them.
    list(APPEND environment LSAN_OPTIONS=detect_leaks=0)
  endif()
  set_tests_properties(${name} PROPERTIES ENVIRONMENT "${environment}" TIMEOUT 600)
endfunction()

moekit_test_on_ranks(one_rank 1 moekit_tests --gtest_brief=1 --gtest_filter=Ranks.*)
moekit_test_on_ranks(four_ranks 4 moekit_tests --gtest_brief=1 --gtest_filter=Ranks.*)
moekit_test_on_ranks(eight_ranks 8 moekit_tests --gtest_brief=1 --gtest_filter=Ranks.Match*/cpu:Ranks.Share*/cpu)
moekit_test_on_ranks(example_parallel_layer 4 example_parallel_layer)
