#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "moekit/error.h"

// Turns a fuzzer's bytes into files.
namespace moekit::fuzz {

// The parts between lines of "---". There is at least one.
std::vector<std::string_view> sections_of(std::string_view input);

// Most changes to a safetensors file only break its sizes and offsets, so there are three ways to give one:
//   "{...}\nDATA"  a header, whose length is filled in, and the data
//   "tensors\n"    then lines of "NAME TYPE SIZE... = VALUE...", whose integer values repeat to fill the
//   shape anything else  the file itself
std::string safetensors_of(std::string_view input);

// An empty folder of this process's own. Each call empties it again.
std::string fresh_folder();
// Returns the path.
std::string write_file(const std::string& folder, std::string_view name, std::string_view contents);

// Throws std::logic_error unless it holds.
void require(bool holds, const char* property);

// The result of `read`, or nothing if moekit refuses.
template <typename Read>
auto unless_refused(Read read) -> std::optional<decltype(read())> {
  try {
    return read();
  } catch (const Error& error) {
    require(*error.what() != '\0', "a refusal has a message");
    return std::nullopt;
  }
}

}  // namespace moekit::fuzz
