#include "bench/trace.h"

#include <algorithm>

#include "fuzz/input.h"
#include "fuzz/targets.h"

namespace moekit::fuzz {

bool trace(std::string_view input) {
  const std::string path = write_file(fresh_folder(), "trace.safetensors", safetensors_of(input));
  const auto layers = unless_refused([&] { return bench::read_trace(path); });
  if (!layers) return false;

  require(!layers->empty(), "a trace has a layer");
  for (const bench::TracedLayer& layer : *layers) {
    require(layer.top_k > 0 && layer.tokens() > 0 && layer.tokens() * layer.top_k == std::ssize(layer.ids),
            "a layer holds whole tokens");
    require(std::ranges::all_of(layer.ids, [&](int id) { return id >= 0 && id < layer.experts; }),
            "every id names an expert");
  }
  return true;
}

}  // namespace moekit::fuzz
