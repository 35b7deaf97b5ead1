# Compiles presets/*.json into the library, so that it needs no files at run time.
file(GLOB preset_files CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/presets/*.json)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${preset_files})

set(shipped_presets "")
foreach(preset_file IN LISTS preset_files)
  get_filename_component(preset_name ${preset_file} NAME_WLE)
  file(READ ${preset_file} preset_json)
  string(APPEND shipped_presets "ShippedPreset{\"${preset_name}\", R\"json(${preset_json})json\"},\n")
endforeach()

file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/presets/shipped_presets.inc CONTENT "@shipped_presets@" @ONLY)
set_source_files_properties(src/models/preset.cpp PROPERTIES INCLUDE_DIRECTORIES ${PROJECT_BINARY_DIR}/presets)
