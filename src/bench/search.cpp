#include "bench/search.h"

#include <fmt/format.h>

#include <algorithm>
#include <sstream>

#include "layer/check.h"
#include "layer/fail.h"
#include "moekit/plan.h"

namespace moekit::bench {
namespace {

constexpr std::int64_t kMaxSearchedRanks = 1024;

template <typename T>
void add_once(std::vector<T>& list, const T& entry) {
  if (std::ranges::count(list, entry) == 0) list.push_back(entry);
}

// The requests along the format axis. Options for the groups of int8 and int4 go to those alone.
std::vector<ShapeRequest> by_format(const ShapeRequest& request, bool all) {
  std::vector<Format> formats = all && !request.format ? all_formats() : std::vector<Format>();
  std::istringstream names(request.format ? *request.format + ',' : "");
  for (std::string name; std::getline(names, name, ',');) add_once(formats, parse_format(name));
  if (formats.empty()) return {request};

  const bool has_int4 = std::ranges::count(formats, Format::int4) > 0;
  const bool has_groups = has_int4 || std::ranges::count(formats, Format::int8) > 0;
  std::vector<ShapeRequest> requests;
  for (const Format format : formats) {
    ShapeRequest& one = requests.emplace_back(request);
    one.format = name_of(format);
    if (has_int4 && format != Format::int4) one.zero_points = false;
    if (has_groups && format != Format::int4 && format != Format::int8) one.group_size.reset();
  }
  return requests;
}

// Every way to split as many ranks between TP and EP.
std::vector<ShapeRequest> by_split(const ShapeRequest& request) {
  check_range("--tp", request.tp, 1, kMaxSearchedRanks);
  check_range("--ep", request.ep, 1, kMaxSearchedRanks);
  const std::int64_t ranks = request.tp * request.ep;
  if (ranks == 1) fail("--search parallel needs the number of ranks: give it as --tp or --ep");
  check_range("the number of ranks to search", ranks, 2, kMaxSearchedRanks);
  std::vector<ShapeRequest> requests;
  for (std::int64_t ep = 1; ep <= ranks; ++ep) {
    if (ranks % ep != 0) continue;
    ShapeRequest& one = requests.emplace_back(request);
    one.tp = ranks / ep;
    one.ep = ep;
  }
  return requests;
}

LayerLabel label_of(const Shape& shape) {
  const LayerSpec& spec = shape.spec;
  const int group = shape.groups.group_size;
  return {.format = std::string(name_of(spec->format)),
          .input_format = std::string(name_of(spec->input_format)),
          .io_type = std::string(name_of(spec.io_type())),
          .activation = spec->activation.name(),
          .group_size = group == 0 ? "" : (group == ScaleGrid::kWhole ? "row" : std::to_string(group)),
          .zero_points = shape.groups.zero_points,
          .experts = spec->experts,
          .inter = spec->inter,
          .tp = shape.tp,
          .ep = shape.ep};
}

Variant variant_of(const ShapeRequest& request) {
  try {
    Shape shape = resolve(request);
    auto label = label_of(shape);
    return {.label = std::move(label), .shape = std::move(shape)};
  } catch (const InvalidInput& refusal) {
    return {.label = {.format = request.format.value_or(""),
                      .tp = static_cast<int>(request.tp),
                      .ep = static_cast<int>(request.ep)},
            .refusal = refusal.what()};
  }
}

std::string backend_of(const std::string& tactic) { return tactic.substr(0, tactic.find('.')); }

}  // namespace

Search Search::parse(const std::vector<std::string>& axes) {
  Search search;
  for (const std::string& axis : axes) {
    if (axis != "backend" && axis != "tactic" && axis != "format" && axis != "parallel" && axis != "comm") {
      fail("--search takes backend, tactic, format, parallel and comm, got '{}'", axis);
    }
    search.backend |= axis == "backend";
    search.tactic |= axis == "tactic";
    search.format |= axis == "format";
    search.parallel |= axis == "parallel";
    search.comm |= axis == "comm";
  }
  return search;
}

std::vector<Variant> variants_of(const ShapeRequest& request, const Search& search) {
  std::vector<Variant> variants;
  for (const ShapeRequest& formatted : by_format(request, search.format)) {
    for (const ShapeRequest& split : search.parallel ? by_split(formatted) : std::vector{formatted}) {
      variants.push_back(variant_of(split));
    }
  }
  const auto valid =
      std::ranges::find_if(variants, [](const Variant& variant) { return variant.shape.has_value(); });
  if (valid == variants.end()) throw InvalidInput(variants.front().refusal);
  for (Variant& variant : variants) {
    if (variant.label.format.empty()) variant.label.format = valid->label.format;
  }
  return variants;
}

std::vector<std::string> tactics_of(const std::vector<std::string>& asked, const Search& search,
                                    const LayerSpec& spec, Device device) {
  std::vector<std::string> known;
  for (const TacticInfo& info : list_tactics(spec, device)) known.push_back(info.name);
  std::vector<std::string> tactics;
  for (const std::string& name : asked) {
    const bool any_backend = name == kAutoTactic || name == kAllTactics;
    if (name != kAllTactics) add_once(tactics, name);
    bool found = any_backend;
    for (const std::string& tactic : known) {
      found = found || tactic == name || backend_of(tactic) == name;
      if (!any_backend && backend_of(tactic) != name) continue;
      if (search.backend) add_once(tactics, backend_of(tactic));
      if (search.tactic || name == kAllTactics) add_once(tactics, tactic);
    }
    if (!found) fail("unknown tactic '{}'; those for {} are {}", name, device.name(), fmt::join(known, ", "));
  }
  return tactics;
}

}  // namespace moekit::bench
