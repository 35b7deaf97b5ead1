# What a wheel holds beside the Python sources: the binding, the recipes, and in moekit/_native the program, the
# library, and those of its dependencies that a machine may lack.

set(native_dir moekit/_native)

# OpenMP is never bundled, since two runtimes in a process would fight for the cores. The binding finds PyTorch's
# loaded already. The program finds it, and the cuBLAS and NCCL that PyTorch installs, in the packages beside ours.
set(neighbours torch/lib nvidia/cu13/lib nvidia/cublas/lib nvidia/nccl/lib)
list(TRANSFORM neighbours PREPEND $ORIGIN/../../)
set_property(TARGET moekit moekit_program PROPERTY INSTALL_RPATH $ORIGIN ${neighbours})
set_property(TARGET moekit_python PROPERTY INSTALL_RPATH $ORIGIN/_native)

set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME python)
install(TARGETS moekit_python DESTINATION moekit)
install(TARGETS moekit moekit_program DESTINATION ${native_dir})
install(FILES python/_moekit_command.py DESTINATION .)
install(DIRECTORY recipes DESTINATION moekit/train_bench)

# A wheel cannot hold links, so each library is copied under the name that the loader asks for.
install(CODE "set(native_dir ${native_dir})")
install(CODE [[
  file(GET_RUNTIME_DEPENDENCIES LIBRARIES "$<TARGET_FILE:moekit>" RESOLVED_DEPENDENCIES_VAR libraries
    PRE_INCLUDE_REGEXES "^lib(csv|fmt|hwy|jsoncpp)[.]" PRE_EXCLUDE_REGEXES ".")
  foreach(library IN LISTS libraries)
    get_filename_component(name "${library}" NAME)
    file(REAL_PATH "${library}" file)
    file(INSTALL "${file}" DESTINATION "${CMAKE_INSTALL_PREFIX}/${native_dir}" RENAME ${name})
  endforeach()
]])
