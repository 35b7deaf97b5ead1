# Compiles tables/*.csv into the library, so that it needs no files at run time.
file(GLOB table_files CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/tables/*.csv)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${table_files})

set(shipped_tables "")
foreach(table_file IN LISTS table_files)
  get_filename_component(table_name ${table_file} NAME)
  file(READ ${table_file} table_csv)
  string(APPEND shipped_tables "ShippedTable{\"${table_name}\", R\"csv(${table_csv})csv\"},\n")
endforeach()

file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/tables/shipped_tables.inc CONTENT "@shipped_tables@" @ONLY)
set_source_files_properties(src/plan/table_lookup.cpp PROPERTIES INCLUDE_DIRECTORIES ${PROJECT_BINARY_DIR}/tables)
