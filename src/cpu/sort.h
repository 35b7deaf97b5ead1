#pragma once

#include "moekit/sort.h"

namespace moekit::cpu {

// A counting sort. It needs no workspace.
void sort_by_expert(IdRange experts, const SortTensors& tensors);

}  // namespace moekit::cpu
