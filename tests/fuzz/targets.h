#pragma once

#include <string_view>

// Each gives any bytes to a parser, and returns whether it accepted them. They throw if a property fails, or
// if the parser throws anything but a moekit::Error.
namespace moekit::fuzz {

// The sections are a config.json, a safetensors file and, optionally, an index.
bool checkpoint(std::string_view input);
// The sections are a config.json or a preset and, optionally, an hf_quant_config.json.
bool config(std::string_view input);
// A tuning table or a list of shapes.
bool table(std::string_view input);
// A safetensors file.
bool trace(std::string_view input);

}  // namespace moekit::fuzz
