# `cmake --install`: the headers, the library, the program, and the package that find_package(moekit) reads.
# No installed file names the prefix, so it can be moved.

include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

# Until 1.0, a minor release may change the layout of the public structs.
set_target_properties(moekit PROPERTIES
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
install(TARGETS moekit EXPORT moekit INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/moekit TYPE INCLUDE)
install(FILES LICENSE TYPE DOC)

if(MOEKIT_PROGRAM)
  if(BUILD_SHARED_LIBS)
    file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
    set_property(TARGET moekit_program APPEND PROPERTY INSTALL_RPATH $ORIGIN/${bin_to_lib})
  endif()
  install(TARGETS moekit_program)
endif()

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/moekit)
set(generated_dir ${PROJECT_BINARY_DIR}/package)
configure_file(cmake/moekitConfig.cmake.in ${generated_dir}/moekitConfig.cmake @ONLY)
write_basic_package_version_file(${generated_dir}/moekitConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(EXPORT moekit NAMESPACE moekit:: FILE moekitTargets.cmake DESTINATION ${package_dir})
install(FILES ${generated_dir}/moekitConfig.cmake ${generated_dir}/moekitConfigVersion.cmake cmake/Findlibcsv.cmake
  DESTINATION ${package_dir})
