#include "models/quantized/module_pattern.h"

#include <fnmatch.h>

#include <atomic>

// By default, "(a{300}){300}" may become 100,000 states and 5 MB.
#define _GLIBCXX_REGEX_STATE_LIMIT 10000  // NOLINT(readability-identifier-naming)
#include <regex>

#include "layer/fail.h"

namespace moekit::models {
namespace {

std::atomic<std::size_t> compilation_count;

}  // namespace

std::size_t ModulePattern::compilations() { return compilation_count; }

ModulePattern ModulePattern::wildcards(std::string text) {
  if (text.ends_with('.')) text.pop_back();
  return ModulePattern([glob = "*." + text + ".*"](const std::string& module) {
    return fnmatch(glob.c_str(), ("." + module + ".").c_str(), 0) == 0;
  });
}

ModulePattern ModulePattern::regular(const std::string& expression, const std::string& source) {
  if (expression.size() > kMaxPatternBytes) {
    fail("{}: has a regular expression of {} bytes, and the limit is {}", source, expression.size(),
         kMaxPatternBytes);
  }
  ++compilation_count;
  try {
    // Without backtracking, no expression takes exponential time.
    const std::regex compiled(expression, std::regex::ECMAScript | std::regex_constants::__polynomial);
    return ModulePattern([compiled](const std::string& module) {
      return std::regex_search(module, compiled, std::regex_constants::match_continuous);
    });
  } catch (const std::regex_error& error) {
    fail("{}: cannot read the regular expression '{}': {}", source, expression, error.what());
  }
}

ModulePattern CompiledPatterns::read(const JsonField& field) {
  const std::string text = field.text();
  return text.starts_with("re:") ? regular(text.substr(3), field.source()) : ModulePattern::wildcards(text);
}

ModulePattern CompiledPatterns::regular(const std::string& expression, const std::string& source) {
  // Each may hold half a megabyte.
  constexpr std::size_t kMostKept = 512;
  const std::scoped_lock lock(mutex_);
  if (const auto kept = regular_.find(expression); kept != regular_.end()) return kept->second;
  ModulePattern pattern = ModulePattern::regular(expression, source);
  if (regular_.size() < kMostKept) regular_.emplace(expression, pattern);
  return pattern;
}

}  // namespace moekit::models
