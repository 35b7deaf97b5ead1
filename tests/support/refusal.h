#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <string_view>

#include "moekit/error.h"

namespace moekit::test {

// Succeeds if `action` throws InvalidInput with `cause` in its message.
inline testing::AssertionResult refuses(const std::function<void()>& action, std::string_view cause) {
  try {
    action();
  } catch (const InvalidInput& error) {
    if (std::string_view(error.what()).find(cause) != std::string_view::npos)
      return testing::AssertionSuccess();
    return testing::AssertionFailure() << "the message '" << error.what() << "' lacks '" << cause << "'";
  }
  return testing::AssertionFailure() << "nothing was refused; expected '" << cause << "'";
}

}  // namespace moekit::test
