#include <gmock/gmock.h>

#include "moekit/activation.h"
#include "moekit/error.h"

namespace moekit {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

TEST(ActivationName, ReadsBackWhatItWrites) {
  for (const char* name : {"swiglu", "clamped_swiglu:alpha=1.702,beta=1,limit=7", "step_swiglu:limit=7",
                           "situ:gate_cap=4,up_cap=25", "situ:gate_cap=4", "relu2"}) {
    EXPECT_EQ(Activation::parse(name).name(), name);
  }
}

TEST(ActivationName, RefusalsNameTheCause) {
  for (const auto& [text, cause] : {std::pair{"swish", "unknown activation 'swish'"},
                                    {"swiglu:limit=7", "no parameter 'limit'"},
                                    {"situ", "needs gate_cap"},
                                    {"step_swiglu:limit=-1", "limit must be positive"},
                                    {"step_swiglu:limit=seven", "must be a number, got 'seven'"}}) {
    EXPECT_THAT([name = text] { Activation::parse(name); }, ThrowsMessage<InvalidInput>(HasSubstr(cause)));
  }
}

}  // namespace
}  // namespace moekit
