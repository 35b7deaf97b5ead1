# Compiles presets/*.json and tables/*.csv into the library, so that it needs no files at run time.

# Writes shipped_<folder>.inc, a list of `type{name, text}`, for `source` to include.
function(moekit_ship folder extension type source)
  file(GLOB paths CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/${folder}/*.${extension})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${paths})
  set(entries "")
  foreach(path IN LISTS paths)
    get_filename_component(name ${path} NAME_WLE)
    file(READ ${path} text)
    string(APPEND entries "${type}{\"${name}\", R\"${extension}(${text})${extension}\"},\n")
  endforeach()
  file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/${folder}/shipped_${folder}.inc CONTENT "@entries@" @ONLY)
  set_source_files_properties(${source} PROPERTIES INCLUDE_DIRECTORIES ${PROJECT_BINARY_DIR}/${folder})
endfunction()

moekit_ship(presets json ShippedPreset src/models/preset.cpp)
moekit_ship(tables csv ShippedTable src/plan/table_lookup.cpp)
