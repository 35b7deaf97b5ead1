#pragma once

#include <string>

#include "bench/run.h"

namespace moekit::bench {

// One line for each row, which repeats what it needs of the run to stand alone.
std::string csv_text(const Run& run);

}  // namespace moekit::bench
