# Builds the binding. A wheel installs it (cmake/Wheel.cmake); any other build assembles an importable
# package in <build folder>/python/moekit, from copies, so that the folder can be moved.

find_package(Python 3.10 COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
if(NOT Python_FOUND)
  message(FATAL_ERROR "moekit's Python package needs Python 3.10 or later with its headers. "
    "On Debian or Ubuntu: sudo apt-get install python3-dev")
endif()
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
find_package(nanobind CONFIG QUIET)
if(NOT nanobind_FOUND)
  message(FATAL_ERROR "moekit's Python package needs nanobind: ${Python_EXECUTABLE} -m pip install nanobind")
endif()

set(package_dir ${CMAKE_CURRENT_BINARY_DIR}/moekit)

file(GLOB binding_sources CONFIGURE_DEPENDS binding/*.cpp)
# STABLE_ABI takes effect only in a wheel that asks for it, with `-C wheel.py-api=cp312`.
nanobind_add_module(moekit_python STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS ${binding_sources})
set_target_properties(moekit_python PROPERTIES OUTPUT_NAME _core LIBRARY_OUTPUT_DIRECTORY ${package_dir})
target_link_libraries(moekit_python PRIVATE moekit_internal OpenMP::OpenMP_CXX)
target_compile_definitions(moekit_python PRIVATE MOEKIT_VERSION="${PROJECT_VERSION}")
# Keeps our static CUDA runtime apart from the one that PyTorch loads.
target_link_options(moekit_python PRIVATE $<$<PLATFORM_ID:Linux>:LINKER:--exclude-libs,ALL>)
# nanobind's own sources are not held to this project's warnings.
if(TARGET nanobind-static)
  target_compile_options(nanobind-static PRIVATE -w)
endif()

if(SKBUILD)
  return()
endif()

file(GLOB_RECURSE package_files CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/moekit
  moekit/*.py moekit/*.pyi moekit/*.typed)
foreach(file IN LISTS package_files)
  add_custom_command(OUTPUT ${package_dir}/${file} DEPENDS moekit/${file} VERBATIM
    COMMAND ${CMAKE_COMMAND} -E copy ${CMAKE_CURRENT_SOURCE_DIR}/moekit/${file} ${package_dir}/${file})
endforeach()
file(GLOB_RECURSE recipe_files CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/recipes/*)
foreach(file IN LISTS recipe_files)
  add_custom_command(OUTPUT ${package_dir}/train_bench/${file} DEPENDS ${PROJECT_SOURCE_DIR}/${file} VERBATIM
    COMMAND ${CMAKE_COMMAND} -E copy ${PROJECT_SOURCE_DIR}/${file} ${package_dir}/train_bench/${file})
  list(APPEND package_files train_bench/${file})
endforeach()
list(TRANSFORM package_files PREPEND ${package_dir}/)
add_custom_target(moekit_python_files DEPENDS ${package_files})
add_dependencies(moekit_python moekit_python_files)
