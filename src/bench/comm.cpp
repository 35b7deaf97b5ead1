#include "bench/comm.h"

#include <algorithm>
#include <charconv>
#include <sstream>

#include "layer/fail.h"
#include "parallel/transport.h"

namespace moekit::bench {
namespace {

constexpr std::string_view kChunks = "chunks=";

int parse_chunks(std::string_view text) {
  int chunks = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), chunks);
  if (error == std::errc{} && end == text.end() && chunks >= 1 && chunks <= parallel::kMaxChunks)
    return chunks;
  fail("--comm takes from 1 to {} chunks, got '{}'", parallel::kMaxChunks, text);
}

}  // namespace

Comm Comm::parse(const std::string& text) {
  std::istringstream parts(text + ':');
  std::string part;
  std::getline(parts, part, ':');
  Comm comm{.gathers = part == "all_gather"};
  if (!comm.gathers && part != "all_to_all") fail("--comm takes all_gather and all_to_all, got '{}'", part);
  while (std::getline(parts, part, ':')) {
    if (part == "fixed") {
      comm.fixed = true;
    } else if (!comm.gathers && part == "fp8") {
      comm.fp8 = true;
    } else if (!comm.gathers && part.starts_with(kChunks)) {
      comm.chunks = parse_chunks(std::string_view(part).substr(kChunks.size()));
    } else {
      fail("in --comm, {}, got '{}'",
           comm.gathers ? "all_gather takes only :fixed" : "all_to_all takes :fp8, :chunks=N and :fixed",
           part);
    }
  }
  return comm;
}

std::string Comm::name() const {
  return fmt::format("{}{}{}{}", gathers ? "all_gather" : "all_to_all", fp8 ? ":fp8" : "",
                     chunks > 1 ? fmt::format(":{}{}", kChunks, chunks) : "", fixed ? ":fixed" : "");
}

Exchange Comm::exchange(std::int64_t most_tokens) const {
  const auto capacity = fixed ? std::optional(most_tokens) : std::nullopt;
  if (gathers) return AllGather{.capacity = capacity};
  return AllToAll{.capacity = capacity, .chunks = chunks, .fp8 = fp8};
}

std::vector<Comm> comms_of(const CommRequest& request, bool searched, bool estimated) {
  std::vector<Comm> comms;
  for (const std::string& name : request.names) {
    const Comm comm = Comm::parse(name);
    if (estimated && comm.chunks > 1)
      fail("the link model knows no overlap, so {} needs real ranks, from mpirun", name);
    if (std::ranges::count(comms, comm) == 0) comms.push_back(comm);
  }
  if (!comms.empty()) return comms;
  if (!searched) return {Comm{}};
  for (const bool fixed : {false, true}) {
    comms.push_back({.gathers = true, .fixed = fixed});
    for (const bool fp8 : {false, true}) {
      comms.push_back({.fp8 = fp8, .fixed = fixed});
      if (!estimated) comms.push_back({.fp8 = fp8, .chunks = 2, .fixed = fixed});
    }
  }
  return comms;
}

}  // namespace moekit::bench
