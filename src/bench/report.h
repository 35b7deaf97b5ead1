#pragma once

#include <string>

#include "bench/run.h"

namespace moekit::bench {

// One page that has no script, and loads nothing.
std::string report_html(const Run& run);

}  // namespace moekit::bench
