# Defines libcsv::libcsv, since libcsv has no CMake package.

# It is tiny, so a static build takes its archive, and the program needs no copy of it. A shared build, such as a
# wheel, leaves it replaceable, as its licence (LGPL) asks of binaries that are handed on.
if(BUILD_SHARED_LIBS)
  find_library(MOEKIT_LIBCSV NAMES csv)
else()
  find_library(MOEKIT_LIBCSV NAMES libcsv.a csv)
endif()
find_path(MOEKIT_LIBCSV_HEADERS csv.h)

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(libcsv REQUIRED_VARS MOEKIT_LIBCSV MOEKIT_LIBCSV_HEADERS)
if(libcsv_FOUND AND NOT TARGET libcsv::libcsv)
  add_library(libcsv::libcsv UNKNOWN IMPORTED)
  set_target_properties(libcsv::libcsv PROPERTIES
    IMPORTED_LOCATION ${MOEKIT_LIBCSV} INTERFACE_INCLUDE_DIRECTORIES ${MOEKIT_LIBCSV_HEADERS})
endif()
