# A project of its own, which uses an installed moekit:
#   cmake -S examples -B /tmp/example -DCMAKE_PREFIX_PATH=PREFIX && cmake --build /tmp/example

cmake_minimum_required(VERSION 3.22)
project(moekit_example LANGUAGES CXX)

find_package(moekit 0.1 REQUIRED)

foreach(example layer parallel_layer)
  add_executable(${example} ${example}.cpp)
  target_link_libraries(${example} PRIVATE moekit::moekit)
endforeach()
