#pragma once

#include <cfloat>
#include <cstddef>
#include <cstdint>

#include "layer/codecs.h"
#include "layer/integer.h"
#include "parallel/even_runs.h"
#include "parallel/transport.h"

// The work on a rank's own memory around the transfers: tokens into messages, and terms into outputs.
//
// A group is the ranks that get the same rows: those of one EP rank in an all-to-all, and all ranks in an
// all-gather.
namespace moekit::parallel {

inline constexpr int kFp8Block = 128;

MOEKIT_HOST_DEVICE inline float fp8_scale(float largest) {
  const float scale = largest / E4M3::kLargest;
  return scale < FLT_MIN ? FLT_MIN : scale;
}

// A token as it travels: x, then any scales, its int32 ids and its fp32 weights. A plan reads it in place.
struct MessageRow {
  // A GPU reads rows fastest if they start with a cache line.
  static constexpr std::size_t kAlignment = 128;

  MessageRow() = default;
  MessageRow(const LayerSpec& spec, bool as_fp8)
      : fp8(as_fp8),
        scales(round_up(std::size_t{1} * spec->hidden * (fp8 ? 1 : size_of(spec.io_type())), kTransferUnit)),
        ids(scales + (fp8 ? sizeof(float) * ceil_div(spec->hidden, kFp8Block) : 0)),
        weights(ids + sizeof(std::int32_t) * spec->top_k),
        bytes(round_up(weights + sizeof(float) * spec->top_k, kAlignment)) {}

  bool fp8 = false;
  // Offsets in bytes.
  std::size_t scales = 0;
  std::size_t ids = 0;
  std::size_t weights = 0;
  std::size_t bytes = 0;
};

// The bytes of a row of terms.
inline std::size_t term_bytes(int hidden, DType type) {
  return round_up(std::size_t{1} * hidden * size_of(type), kTransferUnit);
}

// What one rank tells another before a call with no capacity. It is the same size for every plan, so that
// ranks that run different ones find out.
struct alignas(kTransferUnit) Header {
  std::int32_t plan;
  std::int32_t rows[kMaxChunks];
};

// Which row of which group's message each token takes.
struct Routes {
  // A token's place, if it has no row.
  static constexpr std::int32_t kNotWanted = -1;
  static constexpr std::int32_t kNoRoom = -2;

  int first_id = 0;
  // The experts, by group.
  EvenRuns experts{};
  int ranks_in_group = 1;
  // The rows that a chunk may send to a group.
  std::int64_t room = 0;
  // [tokens, groups]: the row within the chunk's message.
  std::int32_t* places = nullptr;
  // One for each rank.
  Header* headers = nullptr;

  [[nodiscard]] MOEKIT_HOST_DEVICE int groups() const { return experts.parts; }
  // -1 for an id that is no expert's.
  [[nodiscard]] MOEKIT_HOST_DEVICE int group_of(std::int64_t id) const {
    return id < first_id ? -1 : experts.part_of(id - first_id);
  }
  [[nodiscard]] Routes from_token(std::int64_t first) const {
    Routes rest = *this;
    rest.places += first * groups();
    return rest;
  }
};

// Fills in the places and the headers of all chunks.
struct Assign {
  Routes routes;
  TensorView topk_ids;
  EvenRuns chunks;
  int plan;
};

// Writes one chunk's messages.
struct Pack {
  Routes routes;
  Batch batch;
  int chunk;
  MessageRow row;
  // [groups, room]
  std::byte* messages;
  // Rows that no token took, up to this many, get ids of no expert.
  std::int64_t padded_rows;
};

// Turns rows that came as FP8 into x.
struct Expand {
  MessageRow row;
  const std::byte* messages;
  MutableTensorView x;
};

// y = addend + the token's terms, in the order of the ranks, + its identity slots.
struct Sum {
  // With no places there is one group, and a token's row is its index.
  Routes routes;
  // [groups·terms_in_group·room, hidden]
  TensorView terms;
  int terms_in_group;
  Batch batch;
  IdRange identity_ids;
};

class RowOps {
 public:
  virtual ~RowOps() = default;

  virtual void assign(Device device, const Assign& job, const Execution& execution) const = 0;
  virtual void pack(Device device, const Pack& job, const Execution& execution) const = 0;
  virtual void expand(Device device, const Expand& job, const Execution& execution) const = 0;
  virtual void sum(Device device, const Sum& job, const Execution& execution) const = 0;
  // To or from the host, after the stream's earlier work. It waits for that stream alone.
  virtual void copy(const Site& site, void* destination, const void* source, std::size_t bytes) const = 0;
};

const RowOps& row_ops(Device device);
const RowOps& cuda_row_ops();

}  // namespace moekit::parallel
