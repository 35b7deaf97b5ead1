# Builds everything with the sanitizers that MOEKIT_SANITIZE lists. See docs/testing.md.

set(MOEKIT_SANITIZE "" CACHE STRING "Sanitizers to build with, as for -fsanitize: address,undefined or thread")
if(MOEKIT_SANITIZE)
  set(CMAKE_CXX_FLAGS_RELEASE "-O1 -g1")
  add_compile_options(-fsanitize=${MOEKIT_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  # An index past the end of a string_view or a vector's size can still be inside its allocation.
  add_compile_definitions(_GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=${MOEKIT_SANITIZE})
  if(CMAKE_CXX_COMPILER_ID STREQUAL Clang)
    # libgcc lacks the conversions of fp16 and the checked 128-bit products that Clang calls.
    add_link_options(--rtlib=compiler-rt --unwindlib=libgcc)
  endif()
endif()
