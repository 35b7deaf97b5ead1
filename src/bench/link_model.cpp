#include "bench/link_model.h"

#include <algorithm>

#include "layer/fail.h"
#include "parallel/row_ops.h"

namespace moekit::bench {
namespace {

using parallel::EvenRuns;

// With no capacity: a token goes once to each rank of each EP rank that it chose.
std::int64_t busiest_rows(const Shape& shape, const RandomRouting& routing, std::int64_t tokens) {
  const EvenRuns experts{shape.whole_experts(), shape.ep};
  const EvenRuns senders{tokens, shape.tp * shape.ep};
  std::vector<std::int64_t> sent(senders.parts);
  std::vector<std::int64_t> kept(senders.parts);
  std::vector<std::int64_t> wanting(shape.ep);
  std::vector<std::int64_t> last_token(shape.ep, -1);
  for (std::int64_t slot = 0; slot < std::ssize(routing.ids); ++slot) {
    const std::int64_t token = slot / shape.spec->top_k;
    const int group = experts.part_of(routing.ids[slot]);
    if (group < 0 || std::exchange(last_token[group], token) == token) continue;
    const int rank = senders.part_of(token);
    ++wanting[group];
    sent[rank] += shape.tp;
    kept[rank] += rank / shape.tp == group ? 1 : 0;
  }
  std::int64_t rows = 0;
  for (int rank = 0; rank < senders.parts; ++rank) {
    rows = std::max(rows, std::max(sent[rank], wanting[rank / shape.tp]) - kept[rank]);
  }
  return rows;
}

}  // namespace

double exchange_bytes(const Comm& comm, const Shape& shape, const Schedule& schedule) {
  const int ranks = shape.tp * shape.ep;
  auto rows = static_cast<double>((ranks - 1) * round_up(ceil_div(schedule.tokens, ranks), comm.chunks));
  if (!comm.gathers && !comm.fixed) {
    rows = 0;
    for (const RandomRouting& routing : schedule.routings) {
      rows += static_cast<double>(busiest_rows(shape, routing, schedule.tokens));
    }
    rows /= static_cast<double>(schedule.routings.size());
  }
  return rows * static_cast<double>(parallel::MessageRow(shape.spec, comm.fp8).bytes +
                                    parallel::term_bytes(shape.spec->hidden, shape.spec.io_type()));
}

Link Link::of(const CommRequest& request) {
  Link link;
  link.gb_per_s = request.link_gb_per_s.value_or(link.gb_per_s);
  link.latency_us = request.link_latency_us.value_or(link.latency_us);
  if (!(link.gb_per_s >= 1e-3 && link.gb_per_s <= 1e6)) {
    fail("--link-gb-per-s must be from 0.001 to 1e6, got {}", link.gb_per_s);
  }
  if (!(link.latency_us >= 0 && link.latency_us <= 1e6)) {
    fail("--link-latency-us must be from 0 to 1e6, got {}", link.latency_us);
  }
  return link;
}

void Link::add_exchange(const Comm& comm, Row& row) const {
  if (!row.timing) return;
  // Out and back, and before them the counts.
  const int transfers = comm.fixed ? 2 : 3;
  const double link_us = transfers * latency_us + row.exchange_bytes.value() / gb_per_s / 1e3;
  Timing& timing = *row.timing;
  row.stages = {{"measured shard", timing.median_us}, {"modelled link", link_us}};
  row.no_stages.clear();
  if (timing.spread) *timing.spread *= timing.median_us / (timing.median_us + link_us);
  timing.median_us += link_us;
}

}  // namespace moekit::bench
