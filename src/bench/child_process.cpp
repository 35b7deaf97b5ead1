#include "bench/child_process.h"

#include <poll.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <utility>

#include "layer/fail.h"

namespace moekit::bench {
namespace {

constexpr char kEndOfMessage = '\0';

void send_and_wait(int socket, std::string_view message) {
  const std::string bytes = std::string(message) + kEndOfMessage;
  for (std::size_t sent = 0; sent < bytes.size();) {
    const ssize_t count = TEMP_FAILURE_RETRY(send(socket, &bytes[sent], bytes.size() - sent, MSG_NOSIGNAL));
    if (count < 0) _exit(1);
    sent += count;
  }
  char answer = 0;
  if (TEMP_FAILURE_RETRY(read(socket, &answer, 1)) != 1) _exit(1);
}

// An exception must not unwind into the child's copy of the parent's stack.
[[noreturn]] void be_child(pid_t parent, int socket,
                           const std::function<void(const ChildProcess::Send&)>& body) noexcept {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() == parent) body([socket](std::string_view message) { send_and_wait(socket, message); });
  _exit(0);
}

}  // namespace

ChildProcess::ChildProcess(const std::function<void(const Send&)>& body) {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    fail<Error>("cannot connect to a worker process: {}", std::strerror(errno));
  }
  std::fflush(nullptr);
  const pid_t parent = getpid();
  id_ = fork();
  const int fork_error = errno;
  close(ends[id_ == 0 ? 0 : 1]);
  if (id_ == 0) be_child(parent, ends[1], body);
  socket_ = ends[0];
  if (id_ > 0) return;
  close(socket_);
  fail<Error>("cannot start a worker process: {}", std::strerror(fork_error));
}

ChildProcess::~ChildProcess() {
  if (id_ > 0) finish();
  close(socket_);
}

std::optional<std::string> ChildProcess::receive(std::chrono::milliseconds patience) {
  if (std::exchange(owes_answer_, false)) send(socket_, &kEndOfMessage, 1, MSG_NOSIGNAL);
  while (received_.empty() || received_.back() != kEndOfMessage) {
    pollfd readable{.fd = socket_, .events = POLLIN, .revents = 0};
    if (poll(&readable, 1, static_cast<int>(patience.count())) <= 0) return std::nullopt;
    std::array<char, 1 << 14> block{};
    const ssize_t count = TEMP_FAILURE_RETRY(read(socket_, block.data(), block.size()));
    ended_ = count <= 0;
    if (ended_) return std::nullopt;
    received_.append(block.data(), count);
  }
  owes_answer_ = true;
  received_.pop_back();
  return std::exchange(received_, {});
}

std::string ChildProcess::finish() {
  if (!ended_) kill(id_, SIGKILL);
  int status = 0;
  TEMP_FAILURE_RETRY(waitpid(id_, &status, 0));
  id_ = 0;
  if (!WIFSIGNALED(status)) return fmt::format("exited with code {}", WEXITSTATUS(status));
  return fmt::format("was ended by signal {} ({})", WTERMSIG(status), strsignal(WTERMSIG(status)));
}

}  // namespace moekit::bench
