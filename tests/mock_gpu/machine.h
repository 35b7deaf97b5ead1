#pragma once

#include <array>
#include <string_view>
#include <vector>

// A mock machine with one card of each kind. Its CUDA runtime holds every call to the card's documented
// limits, and throws std::logic_error past one. Kernels do not run, and the GPUs' addresses have no memory.
// It serves one thread at a time.
namespace moekit::test::mock {

struct Card {
  std::string_view name;
  int capability;
  int multiprocessors;
  // The most that a block can ask for.
  int shared_kib;
  int l2_mib;
};

// From NVIDIA's architecture white papers, and the table of compute capabilities in its programming guide.
inline constexpr std::array<Card, 7> kCards = {{
    {"NVIDIA H100 80GB HBM3", 90, 132, 227, 50},
    {"NVIDIA H100 PCIe", 90, 114, 227, 50},
    {"NVIDIA H100 80GB HBM3 MIG 1g.10gb", 90, 16, 227, 6},
    {"NVIDIA A100-SXM4-80GB", 80, 108, 163, 40},
    {"NVIDIA L40S", 89, 142, 99, 96},
    {"NVIDIA GeForce RTX 5090", 120, 170, 99, 96},
    {"Tesla T4", 75, 40, 64, 4},
}};
inline constexpr int kH100 = 0;
inline constexpr int kTooOld = kCards.size() - 1;

struct Launch {
  int device;
  // Mangled.
  std::string_view kernel;
};

// What this thread has asked of the runtime.
struct Calls {
  std::vector<Launch> launches;
  // Those that allocate, free or wait.
  int slow = 0;
};

// Returns the calls since the last time.
Calls take_calls();

int current_device();

}  // namespace moekit::test::mock
