# Finds the libraries that the build needs, and names the packages of all the missing ones at once.

set(missing_packages)
set(wrong_versions)
macro(moekit_find name debian_package)
  find_package(${name} ${ARGN} QUIET)
  if(NOT ${name}_FOUND)
    string(APPEND missing_packages " ${debian_package}")
    if(${name}_CONSIDERED_VERSIONS)
      list(GET ${name}_CONSIDERED_VERSIONS 0 found_version)
      string(APPEND wrong_versions "${name} ${found_version} is installed, but moekit needs ${ARGV2}.\n")
    endif()
  endif()
endmacro()

moekit_find(fmt libfmt-dev 9)
moekit_find(hwy libhwy-dev 1.0.3)
moekit_find(jsoncpp libjsoncpp-dev 1.9.5)
list(APPEND CMAKE_MODULE_PATH ${CMAKE_CURRENT_LIST_DIR})
moekit_find(libcsv libcsv-dev)
# GCC brings its own OpenMP; Clang's is a separate package.
moekit_find(OpenMP libomp-dev COMPONENTS CXX)
if(MOEKIT_PROGRAM)
  moekit_find(CLI11 libcli11-dev 2.1)
endif()

if(missing_packages)
  message(FATAL_ERROR "${wrong_versions}"
    "moekit needs C++ libraries that are missing. On Debian 12, Ubuntu 24.04 or later, run:\n"
    "  sudo apt-get install${missing_packages}")
endif()
