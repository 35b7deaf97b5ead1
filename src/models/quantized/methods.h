#pragma once

#include "models/quantized/scheme.h"

// Each is in the file of its name, with any layout that is its own.
namespace moekit::models::methods {

// As Quantization::scheme_of.
using Reader = std::optional<Scheme>(const JsonField& settings, const JsonField& config,
                                     const std::string& module, CompiledPatterns& patterns);

Reader awq;
Reader compressed_tensors;
Reader fp8;
Reader gptq;
Reader modelopt;
Reader mxfp4;
Reader quark;

}  // namespace moekit::models::methods
