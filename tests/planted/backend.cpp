// Linked into moekit_planted, a copy of the program that has one more back end, whose tactics misbehave.
#include <fmt/core.h>
#include <unistd.h>

#include <cstdlib>

#include "plan/backends.h"

// The linker's --wrap sends the library's calls of `backends_for` to the second of these.
std::vector<const moekit::Backend*> real_backends(moekit::Device::Kind kind) asm(
    "__real_" MOEKIT_BACKENDS_FOR);
std::vector<const moekit::Backend*> all_backends(moekit::Device::Kind kind) asm(
    "__wrap_" MOEKIT_BACKENDS_FOR);

namespace moekit {
namespace {

enum Tactic : std::uint8_t { kRight, kWrong, kCrashes, kAborts, kHangs, kScribbles };

class PlantedExecutor final : public Executor {
 public:
  PlantedExecutor(const LayerSpec& spec, Device device, std::int64_t chunk_tokens)
      : plan_(
            spec, device,
            {.max_tokens = chunk_tokens, .tactic = std::string(real_backends(device.kind).front()->name())}) {
    if (const char* share = std::getenv("PLANTED_SLOWDOWN")) slowdown_ = std::stod(share);
    fmt::print(stderr, "planted in process {}\n", getpid());
  }

  [[nodiscard]] std::size_t workspace_bytes(std::int64_t tokens) const override {
    return plan_.workspace_bytes(tokens);
  }
  [[nodiscard]] Refusal refusal(int /*tactic*/, const ExpertWeights& /*weights*/,
                                const Batch& /*batch*/) const override {
    return std::nullopt;
  }
  [[nodiscard]] int preferred_tactic(const ExpertWeights& /*weights*/,
                                     const Batch& /*batch*/) const override {
    return kRight;
  }

  void run(int tactic, const ExpertWeights& given, const Batch& asked,
           const Execution& execution) const override {
    ExpertWeights weights = given;
    Batch batch = asked;
    if (tactic == kWrong) std::swap(weights.gate, weights.up);
    if (tactic == kCrashes) batch.y.data = reinterpret_cast<void*>(0x100);
    if (tactic == kAborts) std::abort();
    if (tactic == kHangs) pause();
    if (tactic == kScribbles) batch.y.data = const_cast<void*>(batch.x.data);
    plan_.run(weights, batch, execution);
    // A slowdown that is real work: that share of the tokens is computed twice.
    const auto again = static_cast<std::int64_t>(slowdown_ * static_cast<double>(batch.tokens()));
    if (again > 0) plan_.run(weights, batch.slice(0, again), execution);
  }

 private:
  Plan plan_;
  double slowdown_ = 0;
};

class PlantedBackend final : public Backend {
 public:
  [[nodiscard]] std::string_view name() const override { return "planted"; }
  [[nodiscard]] std::vector<std::string> tactics() const override {
    return {"right", "wrong", "crashes", "aborts", "hangs", "scribbles"};
  }
  [[nodiscard]] std::optional<std::string> refusal(int /*tactic*/, const LayerSpec& /*spec*/,
                                                   Device /*device*/) const override {
    return std::nullopt;
  }
  [[nodiscard]] std::unique_ptr<Executor> prepare(const LayerSpec& spec, Device device,
                                                  std::int64_t chunk_tokens) const override {
    return std::make_unique<PlantedExecutor>(spec, device, chunk_tokens);
  }
};

}  // namespace
}  // namespace moekit

std::vector<const moekit::Backend*> all_backends(moekit::Device::Kind kind) {
  static const moekit::PlantedBackend planted;
  std::vector<const moekit::Backend*> backends = real_backends(kind);
  backends.push_back(&planted);
  return backends;
}
