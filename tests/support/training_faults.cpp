#include "support/training_faults.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "moekit/reference.h"
#include "support/faults.h"

namespace moekit::test {
namespace {

// Judges `groups` equal runs of elements, each by its own norm. A run that should be zero must be exactly so.
std::string fault_in_groups(const std::vector<double>& actual, const std::vector<double>& expected,
                            std::size_t groups, double limit, const std::vector<double>& slack = {}) {
  if (expected.empty()) return "";
  const std::size_t size = expected.size() / groups;
  std::string first_fault;
  int wrong = 0;
  for (std::size_t group = 0; group < groups; ++group) {
    double difference = 0;
    double norm = 0;
    std::size_t worst = group * size;
    const auto miss = [&](std::size_t index) {
      return std::isnan(actual[index]) ? INFINITY : std::abs(actual[index] - expected[index]);
    };
    for (std::size_t index = group * size; index < (group + 1) * size; ++index) {
      difference += miss(index) * miss(index);
      norm += expected[index] * expected[index];
      if (miss(index) > miss(worst)) worst = index;
    }
    const double allowed = limit * std::sqrt(norm) + (slack.empty() ? 0 : slack[group]);
    if (std::sqrt(difference) <= allowed || wrong++ > 0) continue;
    first_fault =
        fmt::format("number {} has error {:.3g}, and its element {} of {} is {:.6g}, not {:.6g}", group,
                    std::sqrt(difference / norm), worst % size, size, actual[worst], expected[worst]);
  }
  return wrong == 0 ? "" : fmt::format("{} of {} exceed {}; {}", wrong, groups, limit, first_fault);
}

// A gradient is judged token by token, or expert by expert. One routing weight's is a sum that may cancel to
// nearly nothing, so those are judged together.
std::string fault_in_gradient(int part, const TensorView& view, const std::vector<double>& expected,
                              const TrainingData& host) {
  const std::vector<double> actual = elements_of(view);
  const double limit = reference::error_limit(host.layer.spec());
  if (part != kTopkWeights) return fault_in_groups(actual, expected, view.shape[0], limit);
  const std::vector<double> weights = elements_of(host.layer.topk_weights.view);
  for (std::size_t slot = 0; slot < actual.size(); ++slot) {
    if (std::isnan(weights[slot]) && actual[slot] != 0)
      return fmt::format("slot {} is not held here, but got {}", slot, actual[slot]);
  }
  const LayerSpec of_its_type(
      {.experts = 1, .top_k = 1, .hidden = 1, .inter = 1, .format = format_of(view.dtype)});
  return fault_in_groups(actual, expected, 1, std::max(limit, reference::error_limit(of_its_type)));
}

// Appends the bytes of a view on the host to `taken`, and leaves poison in their place.
void take_bytes(const MutableTensorView& view, std::uint8_t poison, std::vector<std::uint8_t>& taken) {
  const std::int64_t columns = view.rank == 3 ? view.shape[2] : 1;
  const int size = size_of(view.dtype);
  for (std::int64_t index = 0; index < view.elements(); ++index) {
    const std::int64_t row = index / columns;
    auto* const element = static_cast<std::uint8_t*>(view.data) +
                          size * (row / view.shape[1] * view.strides[0] +
                                  row % view.shape[1] * view.strides[1] + index % columns * view.strides[2]);
    taken.insert(taken.end(), element, element + size);
    std::memset(element, poison, size);
  }
}

class Judge {
 public:
  Judge(const TrainingPlan& plan, const TrainingData& host, const Expectation& expected)
      : plan_(plan),
        host_(host),
        expected_(expected),
        data_(host.copy_on(plan.device())),
        gradients_(host.setup, plan.device()),
        saved_(region(tokens() * saved_bytes_per_token(plan.spec()))) {}

  TrainingRun run(const Plan& inference) {
    const std::vector<double> y = forward(kNanPoison, saved_.data());
    const PerPart<std::vector<std::uint8_t>> first = backward(kNanPoison);
    const Passes& expected = expected_(result_.kernels);
    note("y",
         fault_in_groups(y, expected.y, tokens(), reference::error_limit(plan_.spec()), expected.y_slack));
    if (forward(kNumberPoison, nullptr) != y) note("y", "has other bits when nothing is saved");
    if (forward(kNumberPoison, saved_.data()) != y) note("y", "has other bits in a second run");
    const PerPart<std::vector<std::uint8_t>> second = backward(kNumberPoison);
    for (int part = 0; part < kParts; ++part) {
      if (first[part] != second[part]) note(kPartNames[part], "has other bits under another poison");
    }
    if (!data_.adapters().given()) {
      const Region workspace = region(inference.workspace_bytes());
      data_.layer.reset_output(kNanPoison);
      inference.run(data_.layer.weights(), data_.layer.batch(), {.workspace = workspace.data()});
      if (data_.layer.y.values() != y) note("y", "has other bits than inference gives it");
    }
    note("the plan", fault_in_inputs(data_.layer, host_.layer));
    for (std::size_t index = 0; index < data_.tensors().size(); ++index) {
      if (data_.tensors()[index]->memory.read() != host_.tensors()[index]->memory.read())
        note("the plan", "wrote into an input");
    }
    return result_;
  }

 private:
  [[nodiscard]] std::int64_t tokens() const { return host_.setup.call.tokens; }
  [[nodiscard]] Region region(std::size_t bytes) const {
    return {plan_.device(), bytes, host_.setup.call.fence};
  }

  void note(std::string_view subject, const std::string& fault) {
    if (!fault.empty()) result_.faults += fmt::format("    {}: {}\n", subject, fault);
  }

  void note_guards(std::string_view name, const Region& memory) {
    if (!memory.guards_intact()) note(name, "its guard bytes were written");
  }

  std::vector<double> forward(std::uint8_t poison, void* saved) {
    Region workspace = region(plan_.forward_workspace_bytes(tokens()));
    workspace.poison(poison);
    saved_.poison(poison);
    data_.layer.reset_output(poison);
    result_.kernels = plan_.forward(data_.layer.weights(), data_.adapters(), data_.layer.batch(), saved,
                                    {.workspace = workspace.data(), .threads = threads_for(poison)});
    note_guards("the forward workspace", workspace);
    note_guards("saved", saved_);
    note_guards("y", data_.layer.y.memory);
    return data_.layer.y.values();
  }

  // Judges the values under kNanPoison, and returns the bits.
  PerPart<std::vector<std::uint8_t>> backward(std::uint8_t poison) {
    Region workspace = region(plan_.backward_workspace_bytes(tokens()));
    workspace.poison(poison);
    for (Tensor* tensor : gradients_.tensors()) tensor->memory.poison(poison);
    const std::vector<std::uint8_t> saved = saved_.read();
    result_.kernels += " + ";
    result_.kernels += plan_.backward(data_.layer.weights(), data_.adapters(),
                                      data_.backward_batch(saved_.data()), gradients_.as_gradients(),
                                      {.workspace = workspace.data(), .threads = threads_for(poison)});
    note_guards("the backward workspace", workspace);
    if (saved_.read() != saved) note("saved", "the backward pass wrote into it");

    TrainingData written(host_.setup, Device::cpu());
    for (std::size_t index = 0; index < written.tensors().size(); ++index) {
      note_guards("a gradient", gradients_.tensors()[index]->memory);
      written.tensors()[index]->memory.copy_from(gradients_.tensors()[index]->memory);
    }
    const PerPart<MutableTensorView> views = written.wanted_parts();
    const Values& expected = expected_(result_.kernels).gradients;
    PerPart<std::vector<std::uint8_t>> bits;
    for (int part = 0; part < kParts; ++part) {
      if (views[part].given() && poison == kNanPoison)
        note(kPartNames[part], fault_in_gradient(part, views[part], expected[part], host_));
      take_bytes(views[part], poison, bits[part]);
    }
    for (const Tensor* tensor : written.tensors()) {
      if (std::ranges::count(tensor->memory.read(), poison) != std::ssize(tensor->memory))
        note("the plan", "wrote outside the wanted gradients, in the tensor " + tensor->view.shape_text());
    }
    return bits;
  }

  // The bits must not depend on this either.
  static int threads_for(std::uint8_t poison) { return poison == kNanPoison ? 1 : 2; }

  const TrainingPlan& plan_;
  const TrainingData& host_;
  const Expectation& expected_;
  TrainingData data_;
  TrainingData gradients_;
  Region saved_;
  TrainingRun result_;
};

}  // namespace

TrainingRun run_training(const TrainingPlan& plan, const Plan& inference, const TrainingData& host,
                         const Expectation& expected) {
  return Judge(plan, host, expected).run(inference);
}

}  // namespace moekit::test
