#include "parallel/exchange.h"

#include <algorithm>

#include "layer/check.h"
#include "layer/fail.h"

namespace moekit::parallel {
namespace {

constexpr std::int64_t kMaxRankTokens = 1 << 22;
// An expanded row is written this many elements at a time.
constexpr int kExpandStep = 8;

std::int64_t max_tokens_of(const PlanOptions& options) {
  check_range("max_tokens", options.max_tokens, 1, kMaxRankTokens);
  return options.max_tokens;
}

Routes routes_for(const LayerSpec& whole, const ExchangeSettings& settings, const ParallelOptions& options,
                  int ranks) {
  const int in_group = settings.gathers ? ranks : options.tp;
  return {.first_id = whole->first_expert,
          .experts = {whole->experts, ranks / in_group},
          .ranks_in_group = in_group,
          .room = ceil_div(settings.capacity.value_or(options.plan.max_tokens), settings.chunks)};
}

PlanOptions shard_options(PlanOptions options, const LayerSpec& whole, std::int64_t rows) {
  if (options.batch_invariant) fail<Unsupported>("a parallel plan cannot be batch-invariant");
  options.max_tokens = rows;
  if (options.total_experts == 0) options.total_experts = whole->experts + whole->identity_ids.count;
  return options;
}

}  // namespace

ExchangeSettings::ExchangeSettings(const Exchange& exchange, DType io_type) : term_type(io_type) {
  if (const auto* all_gather = std::get_if<AllGather>(&exchange)) {
    gathers = true;
    capacity = all_gather->capacity;
    if (const auto type = all_gather->reduce_type) {
      if (type != DType::fp32 && type != DType::bf16)
        fail("reduce_type must be fp32 or bf16, got {}", name_of(*type));
      term_type = *type;
    }
  } else {
    const auto& all_to_all = std::get<AllToAll>(exchange);
    capacity = all_to_all.capacity;
    chunks = all_to_all.chunks;
    fp8 = all_to_all.fp8;
  }
  if (capacity) check_range("the capacity", *capacity, 1, kMaxRankTokens);
  check_range("chunks", chunks, 1, kMaxChunks);
}

// One run of the exchange.
class TokenExchange::Call {
 public:
  Call(TokenExchange& exchange, const ExpertWeights& weights, const Batch& batch, const Execution& execution)
      : exchange_(exchange),
        settings_(exchange.settings_),
        transport_(exchange.transport_),
        ops_(row_ops(exchange.device_)),
        site_{exchange.device_, execution.stream},
        weights_(weights),
        batch_(batch),
        execution_(execution),
        chunks_{batch.tokens(), settings_.chunks},
        buffers_(lay_out(exchange, execution)),
        room_(buffers_.routes.room),
        message_bytes_(exchange.message_.bytes),
        term_bytes_(term_bytes(exchange.whole_->hidden, settings_.term_type)) {}

  std::string_view run() {
    const Transport::Call call(transport_, site_);
    ops_.assign(site_.device, {buffers_.routes, batch_.topk_ids, chunks_, exchange_.number_}, execution_);
    if (!settings_.capacity) share_counts();
    if (settings_.gathers) {
      gather_and_reduce();
    } else {
      dispatch_and_combine();
    }
    return tactic_;
  }

 private:
  static Buffers lay_out(const TokenExchange& exchange, const Execution& execution) {
    Arena arena(execution.workspace);
    return exchange.lay_out(arena);
  }

  [[nodiscard]] int ranks() const { return exchange_.ranks(); }

  [[nodiscard]] std::int64_t rows_to(int rank, int chunk) const {
    return settings_.capacity ? room_ : exchange_.headers_[rank].rows[chunk];
  }

  [[nodiscard]] std::int64_t rows_from(int rank, int chunk) const { return rows_to(ranks() + rank, chunk); }

  // The one point at which the host waits for the device.
  void share_counts() {
    std::vector<Extent>& extents = exchange_.out_;
    for (int rank = 0; rank < ranks(); ++rank) extents[rank] = {rank * sizeof(Header), sizeof(Header)};
    Header* headers = buffers_.routes.headers;
    transport_.all_to_all(site_, {reinterpret_cast<std::byte*>(headers), extents},
                          {reinterpret_cast<std::byte*>(headers + ranks()), extents});
    ops_.copy(site_, exchange_.headers_.data(), headers, 2 * ranks() * sizeof(Header));
    const Header* received = &exchange_.headers_[ranks()];
    for (int rank = 1; rank < ranks(); ++rank) {
      if (received[rank].plan == received[0].plan) continue;
      fail(
          "the ranks disagree on the plan to run: in the order of their making, rank 0 has plan {}, and rank "
          "{} has plan {}",
          received[0].plan, rank, received[rank].plan);
    }
  }

  void gather_and_reduce() {
    std::int64_t rows = 0;
    for (int rank = 0; rank < ranks(); ++rank) rows = std::max(rows, rows_from(rank, 0));
    if (rows > 0) {
      pack(0, buffers_.sent, rows);
      transport_.all_gather(site_, buffers_.sent, buffers_.received, rows * message_bytes_);
      const MutableTensorView terms = terms_at(buffers_.terms, rows * ranks());
      if (terms.dtype == exchange_.whole_.io_type()) {
        compute(buffers_.received, terms);
      } else {
        const MutableTensorView unconverted = converted(terms.shape[0]);
        compute(buffers_.received, unconverted);
        ops_.sum(site_.device, {{}, unconverted, 1, {.y = terms}, {}}, execution_);
      }
      transport_.reduce_scatter(site_, terms.data, buffers_.returned, rows * terms.strides[0], terms.dtype);
    }
    sum(0, buffers_.returned, 1);
  }

  // A chunk's way out starts before the one before it computes, and no way back is awaited until all have.
  void dispatch_and_combine() {
    const int count = settings_.chunks;
    dispatch(0);
    for (int chunk = 0; chunk < count; ++chunk) {
      if (chunk + 1 < count) dispatch(chunk + 1);
      finish(2 * chunk);
      std::int64_t rows = 0;
      for (int rank = 0; rank < ranks(); ++rank) rows += rows_from(rank, chunk);
      std::byte* terms = part_of(buffers_.terms, chunk, term_bytes_);
      compute(part_of(buffers_.received, chunk, message_bytes_), terms_at(terms, rows));
      start(2 * chunk + 1, {terms, foreign_rows(chunk, term_bytes_)},
            {part_of(buffers_.returned, chunk, term_bytes_), own_rows(chunk, term_bytes_, 1)});
    }
    for (int chunk = 0; chunk < count; ++chunk) {
      finish(2 * chunk + 1);
      sum(chunk, part_of(buffers_.returned, chunk, term_bytes_), buffers_.routes.ranks_in_group);
    }
  }

  void dispatch(int chunk) {
    const Routes& routes = buffers_.routes;
    std::byte* sent = buffers_.sent + chunk * routes.groups() * room_ * message_bytes_;
    pack(chunk, sent, settings_.capacity ? room_ : 0);
    start(2 * chunk, {sent, own_rows(chunk, message_bytes_, routes.ranks_in_group)},
          {part_of(buffers_.received, chunk, message_bytes_), foreign_rows(chunk, message_bytes_)});
  }

  // A lone chunk has nothing to overlap with.
  void start(int ticket, const Parcels& sent, const Parcels& received) {
    if (settings_.chunks == 1) return transport_.all_to_all(site_, sent, received);
    transport_.start_all_to_all(site_, ticket, sent, received);
  }

  void finish(int ticket) {
    if (settings_.chunks > 1) transport_.finish_all_to_all(site_, ticket);
  }

  [[nodiscard]] std::byte* part_of(std::byte* buffer, int chunk, std::size_t row_bytes) const {
    return buffer + chunk * ranks() * room_ * row_bytes;
  }

  // The rows of this rank's tokens. Each `sharing` ranks have one room between them.
  std::span<const Extent> own_rows(int chunk, std::size_t row_bytes, int sharing) {
    for (int rank = 0; rank < ranks(); ++rank) {
      exchange_.out_[rank] = {rank / sharing * room_ * row_bytes, rows_to(rank, chunk) * row_bytes};
    }
    return exchange_.out_;
  }

  // The rows that this rank serves, with no gaps.
  std::span<const Extent> foreign_rows(int chunk, std::size_t row_bytes) {
    std::size_t offset = 0;
    for (int rank = 0; rank < ranks(); ++rank) {
      exchange_.in_[rank] = {offset, rows_from(rank, chunk) * row_bytes};
      offset += exchange_.in_[rank].bytes;
    }
    return exchange_.in_;
  }

  [[nodiscard]] static MutableTensorView matrix(void* data, DType type, std::int64_t rows,
                                                std::int64_t columns, std::size_t row_bytes) {
    return {data, type, {rows, columns}, {static_cast<std::int64_t>(row_bytes) / size_of(type), 1}};
  }

  [[nodiscard]] MutableTensorView terms_at(std::byte* data, std::int64_t rows) const {
    return matrix(data, settings_.term_type, rows, exchange_.whole_->hidden, term_bytes_);
  }

  [[nodiscard]] MutableTensorView converted(std::int64_t rows) const {
    const LayerSpec& spec = exchange_.whole_;
    return matrix(buffers_.converted, spec.io_type(), rows, spec->hidden, exchange_.converted_bytes());
  }

  [[nodiscard]] Batch tokens_of(int chunk) const {
    return batch_.slice(chunks_.start(chunk), chunks_.length(chunk));
  }
  [[nodiscard]] Routes routes_of(int chunk) const { return buffers_.routes.from_token(chunks_.start(chunk)); }

  void pack(int chunk, std::byte* messages, std::int64_t padded_rows) const {
    ops_.pack(site_.device,
              {routes_of(chunk), tokens_of(chunk), chunk, exchange_.message_, messages, padded_rows},
              execution_);
  }

  void compute(std::byte* messages, const MutableTensorView& terms) {
    const std::int64_t rows = terms.shape[0];
    if (rows == 0) return;
    const LayerSpec& spec = exchange_.whole_;
    const MessageRow& row = exchange_.message_;
    const MutableTensorView x =
        row.fp8 ? converted(rows) : matrix(messages, spec.io_type(), rows, spec->hidden, row.bytes);
    if (row.fp8) ops_.expand(site_.device, {row, messages, x}, execution_);
    Execution within = execution_;
    within.workspace = buffers_.shard_workspace;
    tactic_ = exchange_.plan_.run(
        weights_,
        {.x = x,
         .topk_ids = matrix(messages + row.ids, DType::int32, rows, spec->top_k, row.bytes),
         .topk_weights = matrix(messages + row.weights, DType::fp32, rows, spec->top_k, row.bytes),
         .y = terms},
        within);
  }

  void sum(int chunk, std::byte* returned, int terms_in_group) const {
    const TensorView terms = terms_at(returned, buffers_.routes.groups() * terms_in_group * room_);
    ops_.sum(site_.device,
             {routes_of(chunk), terms, terms_in_group, tokens_of(chunk), exchange_.whole_->identity_ids},
             execution_);
  }

  TokenExchange& exchange_;
  const ExchangeSettings& settings_;
  Transport& transport_;
  const RowOps& ops_;
  Site site_;
  const ExpertWeights& weights_;
  const Batch& batch_;
  const Execution& execution_;
  EvenRuns chunks_;
  Buffers buffers_;
  std::int64_t room_;
  std::size_t message_bytes_;
  std::size_t term_bytes_;
  std::string_view tactic_;
};

TokenExchange::TokenExchange(const LayerSpec& whole, const Shard& shard, Transport& transport, Device device,
                             const ParallelOptions& options)
    : whole_(whole),
      transport_(transport),
      device_(device),
      settings_(options.exchange, whole.io_type()),
      number_(transport.plans_made),
      max_tokens_(max_tokens_of(options.plan)),
      routes_(routes_for(whole, settings_, options, ranks())),
      message_(whole, settings_.fp8),
      plan_(shard.spec(), device, shard_options(options.plan, whole, ranks() * routes_.room)),
      headers_(2 * ranks()),
      out_(ranks()),
      in_(ranks()) {}

std::size_t TokenExchange::converted_bytes() const {
  return term_bytes(round_up(whole_->hidden, kExpandStep), whole_.io_type());
}

TokenExchange::Buffers TokenExchange::lay_out(Arena& arena) const {
  const std::size_t rooms = settings_.chunks * routes_.room;
  const std::size_t term = term_bytes(whole_->hidden, settings_.term_type);
  const bool converts = settings_.fp8 || settings_.term_type != whole_.io_type();
  Buffers buffers{.sent = arena.take(routes_.groups() * rooms * message_.bytes),
                  .received = arena.take(ranks() * rooms * message_.bytes),
                  .terms = arena.take(ranks() * rooms * term),
                  .returned = arena.take((settings_.gathers ? 1 : ranks()) * rooms * term),
                  .converted = arena.take(converts ? ranks() * routes_.room * converted_bytes() : 0),
                  .shard_workspace = arena.take(plan_.workspace_bytes()),
                  .routes = routes_};
  buffers.routes.places = arena.take<std::int32_t>(max_tokens_ * routes_.groups());
  buffers.routes.headers = arena.take<Header>(headers_.size());
  return buffers;
}

std::size_t TokenExchange::workspace_bytes() const {
  Arena arena;
  static_cast<void>(lay_out(arena));
  return arena.bytes();
}

std::string_view TokenExchange::run(const ExpertWeights& weights, const Batch& batch,
                                    const Execution& execution) {
  check_weights(plan_.spec(), weights);
  check_batch(whole_, batch);
  const std::int64_t tokens = batch.tokens();
  if (tokens > max_tokens_)
    fail("x has {} tokens, but the plan was made for at most {}", tokens, max_tokens_);
  if (settings_.gathers && tokens > routes_.room) {
    fail("this rank has {} tokens, and the all-gather's capacity is {}", tokens, routes_.room);
  }
  if (execution.workspace == nullptr) {
    fail("the run needs a workspace of {} bytes, even with no tokens, got a null pointer", workspace_bytes());
  }
  return Call(*this, weights, batch, execution).run();
}

}  // namespace moekit::parallel
