#pragma once

#include <fmt/core.h>

#include <utility>

#include "moekit/error.h"

namespace moekit {

template <typename Exception = InvalidInput, typename... Args>
[[noreturn]] void fail(fmt::format_string<Args...> message, Args&&... args) {
  throw Exception(fmt::format(message, std::forward<Args>(args)...));
}

}  // namespace moekit
