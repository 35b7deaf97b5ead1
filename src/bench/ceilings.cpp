#include "bench/ceilings.h"

#include <fmt/format.h>

#include <algorithm>
#include <atomic>
#include <limits>

#include "bench/timing.h"
#include "bench/vector_loops.h"
#include "bench/workload.h"
#include "cuda/read_through.h"
#include "cuda/vendor_gemm.h"
#include "layer/integer.h"
#include "moekit/error.h"

namespace moekit::bench {
namespace {

constexpr double kReadMs = 40;
constexpr double kMultiplyMs = 100;

// Other work on the machine can only add to a time.
double fastest_us(const Replay& replay, double duration_ms) {
  constexpr int kFewestReplays = 3;
  double fastest = std::numeric_limits<double>::infinity();
  double spent_us = 0;
  for (int done = 0; done < kFewestReplays || spent_us < 1e3 * duration_ms; ++done) {
    const double time_us = replay(1).front();
    fastest = std::min(fastest, time_us);
    spent_us += time_us;
  }
  return fastest;
}

DeviceTensor random_floats(Device device, std::size_t bytes) {
  DeviceTensor floats(device, DType::fp32, {static_cast<std::int64_t>(bytes / sizeof(float))});
  fill_normal(device, floats.view, 0, 1);
  return floats;
}

double cpu_read_gb_per_s(const Hardware& hardware) {
  // Not a power of two, so that the streams fall in different cache sets.
  constexpr std::size_t kPieceFloats = 8 * 64 * 1031;
  constexpr std::size_t kPieceBytes = kPieceFloats * sizeof(float);
  const std::size_t bytes =
      std::min(std::max<std::size_t>(4 * hardware.cache_bytes, 256 << 20), hardware.memory_bytes / 4);
  const std::size_t pieces = ceil_div(bytes, kPieceBytes);
  const DeviceTensor floats = random_floats(hardware.device, pieces * kPieceBytes);
  const auto* data = static_cast<const float*>(floats.view.data);
  std::atomic<float> sink;
  double fastest = std::numeric_limits<double>::infinity();
  // Processors differ in how many runs they prefetch best.
  for (const int streams : {1, 4, 8}) {
    const Work work = [&](void* /*stream*/) {
#pragma omp parallel for num_threads(hardware.units) schedule(guided)
      for (std::size_t piece = 0; piece < pieces; ++piece)
        sink = read_floats(data + piece * kPieceFloats, kPieceFloats, streams);
    };
    fastest = std::min(fastest, fastest_us(record(hardware.device, work), kReadMs));
  }
  return static_cast<double>(floats.buffer.size()) / fastest / 1e3;
}

double cpu_tflops(const Hardware& hardware) {
  constexpr int kRounds = 300'000;
  double flops = 0;
  const Work work = [&](void* /*stream*/) {
    double sum = 0;
#pragma omp parallel num_threads(hardware.units) reduction(+ : sum)
    sum += multiply_add(kRounds);
    flops = sum;
  };
  const double time_us = fastest_us(record(hardware.device, work), kMultiplyMs);
  return flops / time_us / 1e6;
}

#if MOEKIT_WITH_CUDA
// As a row is timed, so that the power limit acts on both alike.
double median_us(const Replay& replay, double duration_ms) {
  replay(1);  // Loads the kernel.
  return time_replays(replay, replay(1).front(), duration_ms).median_us;
}

double gpu_read_gb_per_s(const Hardware& hardware) {
  const std::size_t bytes =
      round_up(std::min(std::size_t{2} << 30, hardware.memory_bytes / 8), cuda::kReadBlockBytes);
  const DeviceTensor floats = random_floats(hardware.device, bytes);
  const Work work = [&](void* stream) { cuda::read_through(floats.view.data, bytes, stream); };
  return static_cast<double>(bytes) / median_us(record(hardware.device, work), kReadMs) / 1e3;
}

double gpu_tflops(Device device, DType type) {
  constexpr std::int64_t kWorkspaceBytes = 32 << 20;
  const std::int64_t size = type == DType::fp32 ? 4096 : 8192;
  const DType wide = is_float(type) ? type : DType::bf16;
  DeviceTensor operands(device, wide, {2, size, size});
  fill_normal(device, operands.view, 0, 1);
  if (type != wide) {
    DeviceTensor codes(device, type, {2, size, size});
    const DeviceTensor scales(device, DType::fp32, {2, 1, 1});
    quantize(device, Format::fp8_tensor, operands.view,
             {.weight = codes.view, .scales = scales.view, .grid = {ScaleGrid::kWhole, ScaleGrid::kWhole}});
    operands = std::move(codes);
  }
  const auto operand = [&](int index) {
    return TensorView(operands.view.slice(0, index, 1).data, type, {size, size});
  };
  const DeviceTensor product(device, wide, {size, size});
  const DeviceTensor workspace(device, DType::uint8, {kWorkspaceBytes});
  const Work work =
      cuda::prepare_vendor_gemm(device.index, {operand(0), operand(1), product.view, workspace.view});
  return 2 * static_cast<double>(size * size * size) / median_us(record(device, work, true), kMultiplyMs) /
         1e6;
}
#endif

double read_gb_per_s(const Hardware& hardware) {
#if MOEKIT_WITH_CUDA
  if (hardware.device.kind == Device::Kind::cuda) return gpu_read_gb_per_s(hardware);
#endif
  return cpu_read_gb_per_s(hardware);
}

double tflops(const Hardware& hardware, [[maybe_unused]] DType type) {
#if MOEKIT_WITH_CUDA
  if (hardware.device.kind == Device::Kind::cuda) return gpu_tflops(hardware.device, type);
#endif
  return cpu_tflops(hardware);
}

}  // namespace

std::string Ceilings::describe() const {
  std::vector<std::string> parts;
  if (read_gb_per_s) parts.push_back(fmt::format("reads {:.1f} GB/s", *read_gb_per_s));
  for (const auto& [type, rate] : tflops) parts.push_back(fmt::format("{:.4g} TFLOP/s in {}", rate, type));
  if (!missing.empty()) parts.push_back(missing);
  return fmt::format("{}", fmt::join(parts, ", "));
}

DType gemm_type_for(const LayerSpec& spec, const Hardware& hardware) {
  if (hardware.device.kind == Device::Kind::cpu) return DType::fp32;
  constexpr int kFirstWithFp8 = 89;
  const bool has_fp8 = std::stoi(hardware.architecture.substr(2)) >= kFirstWithFp8;
  return has_fp8 && spec->input_format != InputFormat::plain ? DType::fp8_e4m3 : spec.io_type();
}

Ceilings measure_ceilings(const Hardware& hardware, std::span<const DType> types, Ceilings known) {
  known.missing.clear();
  if (!known.read_gb_per_s) known.read_gb_per_s = read_gb_per_s(hardware);
  for (const DType type : types) {
    const std::string name(name_of(type));
    try {
      if (!known.tflops.contains(name)) known.tflops.emplace(name, tflops(hardware, type));
    } catch (const Unsupported& refusal) {
      known.missing = fmt::format("no GEMM rate in {}: {}", name, refusal.what());
    }
  }
  return known;
}

}  // namespace moekit::bench
