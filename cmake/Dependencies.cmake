# Finds the libraries that the build needs, and names the packages of all the missing ones at once.

set(missing_packages)
macro(moekit_find name debian_package)
  find_package(${name} QUIET ${ARGN})
  if(NOT ${name}_FOUND)
    string(APPEND missing_packages " ${debian_package}")
  endif()
endmacro()

moekit_find(fmt libfmt-dev)
moekit_find(hwy libhwy-dev)
moekit_find(jsoncpp libjsoncpp-dev)
# libcsv has no CMake package. It is tiny, so its archive is preferred, and a built program needs no copy of it.
find_library(MOEKIT_LIBCSV NAMES libcsv.a csv)
find_path(MOEKIT_LIBCSV_HEADERS csv.h)
if(MOEKIT_LIBCSV AND MOEKIT_LIBCSV_HEADERS)
  add_library(libcsv::libcsv UNKNOWN IMPORTED)
  set_target_properties(libcsv::libcsv PROPERTIES
    IMPORTED_LOCATION ${MOEKIT_LIBCSV} INTERFACE_INCLUDE_DIRECTORIES ${MOEKIT_LIBCSV_HEADERS})
else()
  string(APPEND missing_packages " libcsv-dev")
endif()
# GCC brings its own OpenMP; Clang's is a separate package.
moekit_find(OpenMP libomp-dev COMPONENTS CXX)
if(MOEKIT_PROGRAM)
  moekit_find(CLI11 libcli11-dev)
endif()

if(missing_packages)
  message(FATAL_ERROR "moekit needs C++ libraries that are missing. On Debian or Ubuntu, run:\n"
    "  sudo apt-get install${missing_packages}")
endif()
