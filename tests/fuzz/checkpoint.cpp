#include "moekit/checkpoint.h"

#include "fuzz/input.h"
#include "fuzz/targets.h"
#include "models/safetensors.h"

namespace moekit::fuzz {
namespace {

void check(const models::SafetensorsFile& file) {
  for (const auto& [name, tensor] : file.tensors()) {
    const std::span<const std::byte> mapped = std::as_bytes(std::span(tensor.mapping->contents()));
    require(tensor.bytes.data() >= mapped.data() &&
                tensor.bytes.data() + tensor.bytes.size() <= mapped.data() + mapped.size(),
            "a tensor lies inside its file");
  }
}

}  // namespace

bool checkpoint(std::string_view input) {
  const std::vector<std::string_view> sections = sections_of(input);
  if (sections.size() < 2) return false;
  const bool sharded = sections.size() > 2;
  const std::string folder = fresh_folder();
  const std::string weights =
      write_file(folder, sharded ? "shard" : "model.safetensors", safetensors_of(sections[1]));
  if (const auto file = unless_refused([&] { return models::SafetensorsFile(weights); })) check(*file);

  write_file(folder, "config.json", sections[0]);
  if (sharded) write_file(folder, "model.safetensors.index.json", sections[2]);
  const auto block = unless_refused([&] {
    const Checkpoint opened(folder);
    return opened.load_block(opened.model().moe_layers().front());
  });
  if (block) block->spec.validate();
  return block.has_value();
}

}  // namespace moekit::fuzz
