#pragma once

#include <functional>
#include <string_view>

// Lets a benchmark see where a run on the CPU spends its time.
namespace moekit {

using StageListener = std::function<void(std::string_view stage)>;

// Null unless stages are being timed. Only the thread that calls Plan::run has one.
inline thread_local const StageListener* stage_listener = nullptr;

// Within a parallel region, call it after a barrier.
inline void end_stage(std::string_view stage) {
  if (stage_listener != nullptr) (*stage_listener)(stage);
}

}  // namespace moekit
