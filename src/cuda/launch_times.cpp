#include "cuda/launch_times.h"

#include <cxxabi.h>

#include <cstdlib>
#include <map>
#include <string_view>

#include "cuda/capture.h"
#include "moekit/error.h"

namespace moekit::cuda {
namespace {

// Only the forms that take edge data can see a programmatic dependent launch.
#if CUDART_VERSION >= 13000
constexpr auto kGetEdges = cudaGraphGetEdges;
constexpr auto kAddEdges = cudaGraphAddDependencies;
constexpr auto kRemoveEdges = cudaGraphRemoveDependencies;
#else
constexpr auto kGetEdges = cudaGraphGetEdges_v2;
constexpr auto kAddEdges = cudaGraphAddDependencies_v2;
constexpr auto kRemoveEdges = cudaGraphRemoveDependencies_v2;
#endif

// Removes the edges of a graph that one stream made, and returns its nodes in their order.
std::vector<cudaGraphNode_t> unchain(cudaGraph_t graph) {
  constexpr std::string_view kAction = "reading a graph";
  std::size_t roots = 0;
  std::size_t edges = 0;
  check(cudaGraphGetRootNodes(graph, nullptr, &roots), kAction);
  if (roots != 1) throw DeviceError("the launches do not start with one kernel");
  std::vector<cudaGraphNode_t> nodes(1);
  check(cudaGraphGetRootNodes(graph, nodes.data(), &roots), kAction);
  check(kGetEdges(graph, nullptr, nullptr, nullptr, &edges), kAction);
  if (edges == 0) return nodes;

  std::vector<cudaGraphNode_t> from(edges);
  std::vector<cudaGraphNode_t> to(edges);
  std::vector<cudaGraphEdgeData> kinds(edges);
  check(kGetEdges(graph, from.data(), to.data(), kinds.data(), &edges), kAction);
  std::map<cudaGraphNode_t, cudaGraphNode_t> next;
  for (std::size_t edge = 0; edge < edges; ++edge) next[from[edge]] = to[edge];
  while (next.contains(nodes.back())) nodes.push_back(next[nodes.back()]);
  if (nodes.size() != edges + 1) throw DeviceError("the launches do not form one chain");
  check(kRemoveEdges(graph, from.data(), to.data(), kinds.data(), edges), "separating a graph's launches");
  return nodes;
}

// Drops the return type, the namespaces, the template's and the function's parameters, and "_kernel".
std::string short_name(const char* symbol) {
  const std::unique_ptr<char, decltype(&std::free)> demangled(
      abi::__cxa_demangle(symbol, nullptr, nullptr, nullptr), std::free);
  std::string_view name = demangled ? demangled.get() : symbol;
  constexpr std::string_view kAnonymous = "(anonymous namespace)";
  std::size_t end = name.find_first_of("<(");
  while (end != std::string_view::npos && name.substr(end).starts_with(kAnonymous)) {
    end = name.find_first_of("<(", end + 1);
  }
  name = name.substr(0, end);
  name = name.substr(name.find_last_of(": ") + 1);
  return std::string(name.substr(0, name.rfind("_kernel")));
}

std::string name_of(cudaGraphNode_t node) {
  cudaGraphNodeType type{};
  check(cudaGraphNodeGetType(node, &type), "reading a graph");
  if (type != cudaGraphNodeTypeKernel) return type == cudaGraphNodeTypeMemset ? "fill" : "copy";
  cudaKernelNodeParams parameters{};
  const char* symbol = nullptr;
  if (cudaGraphKernelNodeGetParams(node, &parameters) == cudaSuccess &&
      cudaFuncGetName(&symbol, parameters.func) == cudaSuccess) {
    return short_name(symbol);
  }
  cudaGetLastError();
  return "kernel";
}

}  // namespace

LaunchTimes time_launches(int index, const std::function<void(void*)>& enqueue, int replays) {
  const DeviceGuard guard(index);
  const Stream stream = make_stream();
  std::vector<Event> marks;
  const Graph graph = capture(stream.get(), enqueue);
  const auto mark_after = [&](const cudaGraphNode_t* node) {
    cudaGraphNode_t mark = nullptr;
    check(cudaGraphAddEventRecordNode(&mark, graph.get(), node, node != nullptr ? 1 : 0,
                                      marks.emplace_back(make_event()).get()),
          "adding an event to a graph");
    return mark;
  };

  LaunchTimes times;
  const std::vector<cudaGraphNode_t> nodes = unchain(graph.get());
  cudaGraphNode_t mark = mark_after(nullptr);
  for (const cudaGraphNode_t& node : nodes) {
    times.names.push_back(name_of(node));
    check(kAddEdges(graph.get(), &mark, &node, nullptr, 1), "adding an event to a graph");
    mark = mark_after(&node);
  }
  const GraphExec executable = instantiate(graph, stream.get());
  for (int replay = 0; replay < replays; ++replay) {
    check(cudaGraphLaunch(executable.get(), stream.get()), "launching a graph");
    check(cudaStreamSynchronize(stream.get()), "timing the launches");
    times.microseconds.push_back(intervals(marks));
  }
  return times;
}

}  // namespace moekit::cuda
