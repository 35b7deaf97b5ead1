#pragma once

#include <sys/types.h>

#include <chrono>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

namespace moekit::bench {

// A forked process that sends messages to this one, and dies with it.
class ChildProcess {
 public:
  // Returns once the parent has dealt with the message, so that the parent is idle while the child works.
  using Send = std::function<void(std::string_view message)>;

  explicit ChildProcess(const std::function<void(const Send&)>& body);
  ChildProcess(const ChildProcess&) = delete;
  ChildProcess& operator=(const ChildProcess&) = delete;
  ~ChildProcess();

  // Lets the child go on, and returns its next message. Nothing if none came in time, or if it has `ended`.
  std::optional<std::string> receive(std::chrono::milliseconds patience);
  [[nodiscard]] bool ended() const { return ended_; }
  // Kills it unless it has ended, and says how it did, as "was ended by signal 11 (Segmentation fault)".
  std::string finish();

 private:
  pid_t id_ = 0;
  int socket_ = -1;
  std::string received_;
  bool owes_answer_ = false;
  bool ended_ = false;
};

}  // namespace moekit::bench
