#pragma once

#include <functional>
#include <string>
#include <vector>

#include "support/layer_case.h"

// Property tests of layers. Draws are RapidCheck's, so they can be made only within `check_property`.
namespace moekit::test {

// Fails the test with the smallest case that it finds whose fault is not empty.
void check_property(const std::function<std::string()>& fault_of_a_drawn_case);

int pick(int lowest, int highest);
inline bool one_in(int odds) { return pick(1, odds) == odds; }

template <typename Choice>
Choice pick(const std::vector<Choice>& choices) {
  return choices[pick(0, static_cast<int>(choices.size()) - 1)];
}

template <typename Enum>
Enum pick_up_to(Enum last) {
  return static_cast<Enum>(pick(0, static_cast<int>(last)));
}

// Both are small enough for the reference.
LayerCase draw_layer_case();
LayerCase draw_quantized_case();

}  // namespace moekit::test
