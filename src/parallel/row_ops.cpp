#include "parallel/row_ops.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "cpu/tasks.h"
#include "layer/scalar.h"
#include "parallel/cpu_sums.h"

namespace moekit::parallel {
namespace {

static_assert(CpuSums::kWidth == kFp8Block);
constexpr std::int64_t kElementsWorthThreads = 1 << 16;

template <typename Void>
Void* row_of(const BasicTensorView<Void>& matrix, std::int64_t row) {
  return matrix.slice(0, row, 1).data;
}

void encode_fp8(const Pack& job, const void* x, std::byte* message) {
  const std::int64_t hidden = job.batch.x.shape[1];
  auto* scales = reinterpret_cast<float*>(message + job.row.scales);
  for (std::int64_t first = 0; first < hidden; first += kFp8Block) {
    CpuSums block(first, hidden);
    block.add(x, job.batch.x.dtype);
    float largest = 0;
    for (const float value : block.values()) largest = std::max(largest, std::abs(value));
    const float scale = scales[first / kFp8Block] = fp8_scale(largest);
    std::ranges::transform(block.values(), message + first,
                           [&](float value) { return std::byte{E4M3::encode(value / scale)}; });
  }
}

void write_message(const Pack& job, std::int64_t token, std::byte* message) {
  const Batch& batch = job.batch;
  if (job.row.fp8) {
    encode_fp8(job, row_of(batch.x, token), message);
  } else {
    std::memcpy(message, row_of(batch.x, token), batch.x.shape[1] * size_of(batch.x.dtype));
  }
  for (int slot = 0; slot < batch.topk_ids.shape[1]; ++slot) {
    const std::int64_t id = load_integer(row_of(batch.topk_ids, token), batch.topk_ids.dtype, slot);
    store_integer(message + job.row.ids, DType::int32, slot, job.routes.group_of(id) < 0 ? -1 : id);
    store_float(message + job.row.weights, DType::fp32, slot,
                load_float(row_of(batch.topk_weights, token), batch.topk_weights.dtype, slot));
  }
}

// The sum of the weights of a token's identity slots.
float identity_share(const Sum& job, std::int64_t token) {
  const Batch& batch = job.batch;
  const IdRange ids = job.identity_ids;
  float share = 0;
  for (int slot = 0; ids.count > 0 && slot < batch.topk_ids.shape[1]; ++slot) {
    const std::int64_t id = load_integer(row_of(batch.topk_ids, token), batch.topk_ids.dtype, slot);
    if (id < ids.first || id >= ids.first + ids.count) continue;
    share += load_float(row_of(batch.topk_weights, token), batch.topk_weights.dtype, slot);
  }
  return share;
}

void sum_row(const Sum& job, std::int64_t token) {
  const Routes& routes = job.routes;
  const Batch& batch = job.batch;
  // A token wants at most one group for each slot.
  std::array<const std::byte*, kMaxTopK> firsts{};
  int count = 0;
  bool lost = false;
  for (int group = 0; group < routes.groups(); ++group) {
    const std::int64_t place =
        routes.places == nullptr ? token : routes.places[token * routes.groups() + group];
    lost = lost || place == Routes::kNoRoom;
    if (place < 0) continue;
    firsts.at(count++) =
        static_cast<const std::byte*>(row_of(job.terms, group * job.terms_in_group * routes.room + place));
  }
  const std::int64_t between_terms = routes.room * job.terms.strides[0] * size_of(job.terms.dtype);
  const float share = identity_share(job, token);
  const void* addend = batch.addend.given() ? row_of(batch.addend, token) : nullptr;
  void* y = row_of(batch.y, token);
  for (std::int64_t first = 0; first < batch.y.shape[1]; first += CpuSums::kWidth) {
    CpuSums piece(first, batch.y.shape[1]);
    if (addend != nullptr) piece.add(addend, batch.addend.dtype);
    for (const std::byte* terms : std::span(firsts).first(count)) {
      for (int term = 0; term < job.terms_in_group; ++term)
        piece.add(terms + term * between_terms, job.terms.dtype);
    }
    if (share != 0) piece.add(row_of(batch.x, token), batch.x.dtype, share);
    if (lost) std::ranges::fill(piece.values(), std::numeric_limits<float>::quiet_NaN());
    piece.store(y, batch.y.dtype);
  }
}

class CpuRowOps final : public RowOps {
 public:
  void assign(Device /*device*/, const Assign& job, const Execution& /*execution*/) const override {
    const Routes& routes = job.routes;
    const int groups = routes.groups();
    std::fill_n(routes.places, job.chunks.count * groups, Routes::kNotWanted);
    std::fill_n(routes.headers, groups * routes.ranks_in_group, Header{.plan = job.plan, .rows = {}});
    for (std::int64_t token = 0; token < job.chunks.count; ++token) {
      const int chunk = job.chunks.part_of(token);
      const void* ids = row_of(job.topk_ids, token);
      for (int slot = 0; slot < job.topk_ids.shape[1]; ++slot) {
        const int group = routes.group_of(load_integer(ids, job.topk_ids.dtype, slot));
        if (group < 0 || routes.places[token * groups + group] != Routes::kNotWanted) continue;
        std::int32_t& rows = routes.headers[group * routes.ranks_in_group].rows[chunk];
        routes.places[token * groups + group] = rows < routes.room ? rows++ : Routes::kNoRoom;
      }
    }
    for (int rank = 0; rank < groups * routes.ranks_in_group; ++rank) {
      routes.headers[rank] = routes.headers[rank - rank % routes.ranks_in_group];
    }
  }

  void pack(Device /*device*/, const Pack& job, const Execution& execution) const override {
    const Routes& routes = job.routes;
    const auto message = [&](int group, std::int64_t row) {
      return job.messages + (group * routes.room + row) * job.row.bytes;
    };
#pragma omp parallel for num_threads(cpu::thread_count(execution)) if (job.batch.x.elements() > \
                                                                       kElementsWorthThreads)
    for (std::int64_t token = 0; token < job.batch.tokens(); ++token) {
      std::byte* written = nullptr;
      for (int group = 0; group < routes.groups(); ++group) {
        const std::int32_t place = routes.places[token * routes.groups() + group];
        if (place < 0) continue;
        if (written == nullptr) {
          write_message(job, token, written = message(group, place));
        } else {
          std::memcpy(message(group, place), written, job.row.bytes);
        }
      }
    }
    for (int group = 0; group < routes.groups(); ++group) {
      const std::int64_t taken = routes.headers[group * routes.ranks_in_group].rows[job.chunk];
      for (std::int64_t row = taken; row < job.padded_rows; ++row) {
        std::memset(message(group, row) + job.row.ids, -1, job.row.weights - job.row.ids);
      }
    }
  }

  void expand(Device /*device*/, const Expand& job, const Execution& execution) const override {
    const std::int64_t hidden = job.x.shape[1];
#pragma omp parallel for num_threads(cpu::thread_count(execution)) if (job.x.elements() > \
                                                                       kElementsWorthThreads)
    for (std::int64_t row = 0; row < job.x.shape[0]; ++row) {
      const std::byte* message = job.messages + row * job.row.bytes;
      for (std::int64_t first = 0; first < hidden; first += kFp8Block) {
        const float scale = load_float(message + job.row.scales, DType::fp32, first / kFp8Block);
        CpuSums block(first, hidden);
        const std::byte* code = message + first;
        for (float& value : block.values())
          value = E4M3::decode(std::to_integer<std::uint8_t>(*code++)) * scale;
        block.store(row_of(job.x, row), job.x.dtype);
      }
    }
  }

  void sum(Device /*device*/, const Sum& job, const Execution& execution) const override {
#pragma omp parallel for num_threads(cpu::thread_count(execution)) if (job.batch.y.elements() > \
                                                                       kElementsWorthThreads)
    for (std::int64_t token = 0; token < job.batch.y.shape[0]; ++token) sum_row(job, token);
  }

  void copy(const Site& /*site*/, void* destination, const void* source, std::size_t bytes) const override {
    std::memcpy(destination, source, bytes);
  }
};

}  // namespace

const RowOps& row_ops([[maybe_unused]] Device device) {
#if MOEKIT_WITH_CUDA
  if (device.kind == Device::Kind::cuda) return cuda_row_ops();
#endif
  static const CpuRowOps cpu;
  return cpu;
}

}  // namespace moekit::parallel
