#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>

#include "layer/check.h"
#include "layer/fail.h"
#include "layer/integer.h"
#include "moekit/plan.h"

namespace moekit {

// How a plan cuts its calls into chunks.
class Chunks {
 public:
  explicit Chunks(const PlanOptions& options) : max_tokens_(options.max_tokens) {
    check_range("max_tokens", options.max_tokens, 0, std::numeric_limits<std::int32_t>::max());
    check_range("chunk_tokens", options.chunk_tokens, 1, kMaxChunkTokens);
    longest_ = std::clamp<std::int64_t>(options.max_tokens, 1, options.chunk_tokens);
  }

  [[nodiscard]] std::int64_t max_tokens() const { return max_tokens_; }
  [[nodiscard]] std::int64_t longest() const { return longest_; }

  // Chunks are of equal length, so that a short last one does not reread the weights for a few tokens.
  // Throws if the call is too long.
  [[nodiscard]] std::int64_t length_for(std::int64_t tokens) const {
    if (tokens > max_tokens_)
      fail("x has {} tokens, but the plan was made for at most {}", tokens, max_tokens_);
    return tokens == 0 ? 0 : ceil_div(tokens, ceil_div(tokens, longest_));
  }

 private:
  std::int64_t max_tokens_;
  std::int64_t longest_ = 0;
};

}  // namespace moekit
