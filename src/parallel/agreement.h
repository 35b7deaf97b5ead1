#pragma once

#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "parallel/transport.h"

// What ranks tell each other on the host, outside the exchanges. Every rank makes each call, and waits.
namespace moekit::parallel {

// Each rank's text, which may be of any length.
std::vector<std::string> share(Transport& transport, const std::string& own);

template <typename T>
std::vector<std::vector<T>> share_values(Transport& transport, const std::vector<T>& own) {
  std::vector<std::vector<T>> all;
  for (const std::string& bytes :
       share(transport, {reinterpret_cast<const char*>(own.data()), own.size() * sizeof(T)})) {
    std::vector<T>& values = all.emplace_back(bytes.size() / sizeof(T));
    bytes.copy(reinterpret_cast<char*>(values.data()), bytes.size());
  }
  return all;
}

// Names and values of settings.
using Facts = std::vector<std::pair<std::string, std::string>>;

// If any value differs, every rank throws the same InvalidInput.
void require_agreement(Transport& transport, const Facts& facts);

// If `step`, which involves no other rank, throws on any, every rank throws the first such error.
void together(Transport& transport, const std::function<void()>& step);

}  // namespace moekit::parallel
