#include "bench/compare.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <map>

#include "layer/fail.h"

namespace moekit::bench {
namespace {

// The rows of one run that timed the same thing, as a repeated token count does.
struct Repeats {
  std::vector<const Row*> rows;

  [[nodiscard]] const Row* without_time() const {
    const auto found = std::ranges::find_if(rows, [](const Row* row) { return !row->timing; });
    return found == rows.end() ? nullptr : *found;
  }

  // Its spread is that within the rows or that between them, whichever is larger.
  [[nodiscard]] std::optional<Timing> timing() const {
    if (rows.empty() || without_time() != nullptr) return std::nullopt;
    std::vector<double> times;
    std::vector<double> spreads;
    for (const Row* row : rows) {
      times.push_back(row->timing->median_us);
      if (row->timing->spread) spreads.push_back(*row->timing->spread);
    }
    Timing pooled = summarize(times);
    if (!spreads.empty()) pooled.spread = std::max(pooled.spread.value_or(0), summarize(spreads).median_us);
    return pooled;
  }
};

struct Pair {
  Repeats before;
  Repeats after;
};

std::string key_of(const Run& run, const Row& row) {
  const LayerLabel& layer = row.layer;
  std::string key =
      fmt::format("{}\n{}\n{}\n{}\n{}\n{}\n{}\n{}\n{} {} {} {}", row.tokens, row.tactic, layer.format,
                  layer.input_format, layer.io_type, layer.activation, layer.group_size, layer.zero_points,
                  layer.experts, layer.inter, layer.tp, layer.ep);
  key += fmt::format("\n{} {}", layer.comm, row.estimate);
  for (const char* name : {"top_k", "hidden", "layout", "bias", "workload"})
    key += '\n' + printable(run.shape[name]);
  return key;
}

// In the order of the old run, then of the new.
std::vector<Pair> pair_up(const Run& before, const Run& after) {
  std::vector<Pair> pairs;
  std::map<std::string, std::size_t> places;
  for (const auto& [run, side] : {std::pair{&before, &Pair::before}, {&after, &Pair::after}}) {
    for (const Row& row : run->rows) {
      const auto [place, is_new] = places.try_emplace(key_of(*run, row), pairs.size());
      if (is_new) pairs.emplace_back();
      (pairs[place->second].*side).rows.push_back(&row);
    }
  }
  return pairs;
}

void judge_times(const Timing& before, const Timing& after, double threshold, Change& change) {
  // Beyond it, the middle halves of the two runs' replays no longer overlap.
  if (before.spread && after.spread) change.noise = (*before.spread + *after.spread) / 2;
  const double ratio = after.median_us / before.median_us;
  const double size = std::max(ratio, 1 / ratio) - 1;
  if (size <= threshold) return;
  if (size <= change.noise.value_or(0)) {
    change.verdict = Verdict::noisy;
  } else {
    change.verdict = ratio > 1 ? Verdict::slower : Verdict::faster;
  }
}

void judge(const Pair& pair, bool cut_short, double threshold, Change& change) {
  const std::optional<Timing> before = pair.before.timing();
  const std::optional<Timing> after = pair.after.timing();
  if (before) change.old_us = before->median_us;
  if (after) change.new_us = after->median_us;
  if (const Row* row = pair.after.without_time())
    change.note = fmt::format("{}: {}", name_of(row->status), row->reason);
  if (before && after) {
    judge_times(*before, *after, threshold, change);
    const std::string& was = pair.before.rows.front()->kernel;
    const std::string& is = pair.after.rows.front()->kernel;
    if (was != is) change.note = fmt::format("{} became {}", was, is);
  } else if (pair.before.rows.empty()) {
    change.verdict = Verdict::added;
  } else if (pair.after.rows.empty()) {
    change.verdict = before && cut_short ? Verdict::broken : Verdict::dropped;
    if (cut_short) change.note = "the new run was cut short";
  } else if (before || after) {
    change.verdict = before ? Verdict::broken : Verdict::fixed;
  }
}

void warn_of_differences(std::string_view what, const Json::Value& before, const Json::Value& after,
                         std::initializer_list<const char*> keys, std::vector<std::string>& warnings) {
  std::vector<std::string> differences;
  for (const char* key : keys) {
    const auto text = [&](const Json::Value& section) {
      return section[key].isNull() ? "none" : printable(section[key]);
    };
    if (text(before) != text(after))
      differences.push_back(fmt::format("{} was {}, and is {}", key, text(before), text(after)));
  }
  if (!differences.empty())
    warnings.push_back(fmt::format("the {} differ: {}", what, fmt::join(differences, "; ")));
}

std::vector<std::string> warnings_for(const Run& before, const Run& after, const std::vector<Change>& changes,
                                      double threshold) {
  std::vector<std::string> warnings;
  warn_of_differences("devices", before.environment, after.environment,
                      {"device_name", "architecture", "threads", "multiprocessors"}, warnings);
  warn_of_differences("methods", before.method, after.method,
                      {"launch", "routing", "hot", "zipf", "trace", "trace_layer", "busiest_shard", "seed",
                       "time_ms", "batch_invariant", "transport", "link_gb_per_s", "link_latency_us"},
                      warnings);
  warn_of_differences(
      "training settings", before.method, after.method,
      {"devices", "parallelism", "local_batch", "attention", "checkpointing", "fp32_loss", "optimizer"},
      warnings);
  if (before.has_estimates())
    warnings.emplace_back("both runs hold estimates, in which only a shard's time was measured");
  if (!before.complete) warnings.emplace_back("the old run was cut short");
  const auto warn_of = [&](std::string_view text, const auto& applies) {
    const auto count = std::ranges::count_if(changes, applies);
    if (count > 0) warnings.push_back(fmt::format("{} of the {} rows {}", count, changes.size(), text));
  };
  warn_of("had more noise than the threshold, which can hide a slowdown",
          [&](const Change& change) { return change.noise > threshold; });
  warn_of("had a single replay, so the threshold alone decides: raise --time-ms",
          [](const Change& change) { return change.old_us && change.new_us && !change.noise; });
  warn_of("are not in the new run", [](const Change& change) { return change.verdict == Verdict::dropped; });
  return warnings;
}

}  // namespace

std::string_view name_of(Verdict verdict) {
  constexpr std::array kNames = {"same", "faster", "noisy", "SLOWER", "BROKEN", "fixed", "dropped", "added"};
  return kNames.at(static_cast<std::size_t>(verdict));
}

Comparison compare(const Run& before, const Run& after, double threshold) {
  if (before.has_estimates() != after.has_estimates()) {
    fail("the {} run holds estimates and the {} one measurements, which cannot be compared",
         before.has_estimates() ? "old" : "new", before.has_estimates() ? "new" : "old");
  }
  Comparison comparison;
  bool any_shared = false;
  for (const Pair& pair : pair_up(before, after)) {
    const bool is_old = !pair.before.rows.empty();
    const Row& row = *(is_old ? pair.before : pair.after).rows.front();
    const std::string variant = (is_old ? before : after).variant_of(row);
    Change change{.tokens = row.tokens, .label = variant.empty() ? row.tactic : variant + ", " + row.tactic};
    judge(pair, !after.complete, threshold, change);
    any_shared = any_shared || (change.old_us && change.verdict != Verdict::dropped);
    comparison.changes.push_back(std::move(change));
  }
  if (!any_shared) {
    fail(
        "no timed row of the old run has the layer, tactic and token count of a new one; the old run is of "
        "{}, and the new one of {}",
        printable(before.shape["description"]), printable(after.shape["description"]));
  }
  comparison.warnings = warnings_for(before, after, comparison.changes, threshold);
  return comparison;
}

}  // namespace moekit::bench
