#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <mutex>
#include <string>

#include "models/json.h"

namespace moekit::models {

inline constexpr std::size_t kMaxPatternBytes = 4096;

// Picks modules by name, as the lists in quantisation configs do.
class ModulePattern {
 public:
  // It must match whole dotted parts of a name, anywhere in it. A '*' stands for anything.
  static ModulePattern wildcards(std::string text);
  // It must match from the start of a name. Errors name `source`.
  static ModulePattern regular(const std::string& expression, const std::string& source);
  // How often this process has called `regular`, which is slow.
  static std::size_t compilations();

  [[nodiscard]] bool matches(const std::string& module) const { return matches_(module); }

 private:
  explicit ModulePattern(std::function<bool(const std::string&)> matches) : matches_(std::move(matches)) {}

  std::function<bool(const std::string&)> matches_;
};

// A config's patterns are asked about every module, and compiling one takes far longer than matching it.
class CompiledPatterns {
 public:
  // A regular expression after "re:", or else wildcards.
  ModulePattern read(const JsonField& field);
  ModulePattern regular(const std::string& expression, const std::string& source);

 private:
  std::mutex mutex_;
  std::map<std::string, ModulePattern> regular_;
};

}  // namespace moekit::models
