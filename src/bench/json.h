#pragma once

#include <string>

#include "bench/run.h"
#include "models/json.h"

namespace moekit::bench {

inline constexpr std::size_t kMaxResultsBytes = 64 << 20;
inline constexpr std::size_t kMaxResultsRows = 20'000;

// It rises when a key changes its meaning or goes away. With an exchange, `time_us` is no longer one shard's,
// so readers that know only of shards must refuse the file.
constexpr int format_version(bool exchanges_tokens) { return exchanges_tokens ? 2 : 1; }

Json::Value to_json(const Ceilings& ceilings);
// Without what takes the whole run to know: the roofline and the rank.
Json::Value to_json(const Row& row);
Json::Value to_json(const Run& run);
std::string json_text(const Json::Value& json);

// These throw InvalidInput, which names the document and the field.
Ceilings parse_ceilings(const models::JsonField& json);
Row parse_row(const models::JsonField& json);
Run parse_run(const models::JsonField& json);
Run read_run(const std::string& path);

}  // namespace moekit::bench
