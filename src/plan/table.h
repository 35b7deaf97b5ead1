#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "moekit/spec.h"

// Tuning tables: which kernel was the fastest for a layer, on a device, at a token count.
namespace moekit {

// Rises when a column changes its meaning or goes away.
inline constexpr int kTableFormatVersion = 1;

// Token counts round up to a power of two, and the last bucket takes all that are larger.
inline constexpr int kBucketCount = 16;
constexpr int bucket_tokens(int index) { return 1 << index; }
constexpr int bucket_index(std::int64_t tokens) {
  const auto below = static_cast<std::uint64_t>(std::max<std::int64_t>(tokens, 1) - 1);
  return std::min(static_cast<int>(std::bit_width(below)), kBucketCount - 1);
}

// Names stay text, so that a row of another program or version can be kept.
struct LayerKey {
  int experts = 0;
  // The ids that tokens choose among: more than `experts` for a shard of them.
  int total_experts = 0;
  int top_k = 0;
  int hidden = 0;
  int inter = 0;
  std::string format{};
  std::string input_format{};
  std::string io_type{};
  std::string activation{};
  bool weight_on_input = false;

  static LayerKey of(const LayerSpec& spec, int total_experts);
  // Throws InvalidInput if this build knows no such layer.
  [[nodiscard]] LayerSpec spec() const;
  auto operator<=>(const LayerKey&) const = default;
};

struct TableKey {
  // See device_model.
  std::string device{};
  LayerKey layer{};
  int tokens = 0;

  auto operator<=>(const TableKey&) const = default;
};

// One of the two GEMMs. It has a time and an error only if it was measured by itself.
struct TableStage {
  std::string kernel{};
  std::optional<double> time_us{};
  std::optional<double> error{};

  bool operator==(const TableStage&) const = default;
};

struct TableRow {
  TableKey key{};
  TableStage first{};
  TableStage second{};
  // Of the whole layer.
  double time_us = 0;
  std::optional<double> error{};
  std::optional<double> tflops{};
  std::optional<double> gb_per_s{};
  // Columns that mean nothing to this build, with their names. They are written back.
  std::vector<std::pair<std::string, std::string>> other_fields{};
  // As "FILE:7".
  std::string place{};
};

struct Table {
  std::vector<TableRow> rows;
  bool from_aiter = false;
};

// Reads a table of moekit's, or a tuned one of AITER's. Throws InvalidInput.
Table parse_table(const std::string& name, std::string_view text);
Table read_table(const std::string& path);
// Throws InvalidInput if the result would be too large to read.
std::string table_text(std::span<const TableRow> rows);

// The columns of a TableKey, for other files that name one.
std::vector<std::string> key_columns();
std::vector<std::string> key_fields(const TableKey& key);

// A row of a list of shapes.
struct ListedShape {
  LayerKey layer;
  // Nothing stands for every bucket.
  std::optional<int> tokens;
  std::string place;
};

// Reads the shape columns of any file of moekit's or of AITER's, tuned or not.
std::vector<ListedShape> read_shapes(const std::string& path);

}  // namespace moekit
