#include "cpu/experts.h"

#include <algorithm>
#include <array>
#include <optional>

#include "cpu/experts_hooks.h"
#include "cpu/inputs.h"
#include "cpu/integer/product.h"
#include "cpu/quantized_product.h"
#include "cpu/sort.h"
#include "cpu/task_queue.h"
#include "layer/arena.h"
#include "layer/integer.h"
#include "layer/scalar.h"
#include "layer/stage_marks.h"

namespace moekit::cpu {
namespace {

// The gate and the up projection each get half of a task's sums: of every row, or of the rows.
constexpr int kMaxInterWidth = kMaxProductOutputs / 2;
constexpr int kHalfOfRows = kMaxProductTokens / 2;
constexpr int kCombineWidth = 1024;

struct Workspace {
  std::int32_t* offsets;
  std::int32_t* slots;
  std::int32_t* positions;
  RowGroup* groups;
  MutableTensorView activations;  // [sorted rows, inter]
  MutableTensorView results;      // [sorted rows, hidden]

  Workspace(Arena& arena, const LayerSpec& spec, std::int64_t tokens) {
    const std::int64_t rows = tokens * spec->top_k;
    const DType type = spec.io_type();
    offsets = arena.take<std::int32_t>(spec->experts + 1);
    slots = arena.take<std::int32_t>(rows);
    positions = arena.take<std::int32_t>(rows);
    groups = arena.take<RowGroup>(spec->experts + rows / kMaxProductTokens);
    activations = {arena.take(rows * spec->inter * size_of(type)), type, {rows, spec->inter}};
    results = {arena.take(rows * spec->hidden * size_of(type)), type, {rows, spec->hidden}};
  }
};

bool is_quantized(const ExpertWeights& weights) { return !is_float(weights.up.weight.dtype); }

// Plain gate and up as one [experts, 2·inter, hidden] tensor, if their rows alternate in memory.
std::optional<TensorView> interleaved_gate_up(const ExpertWeights& weights) {
  const TensorView& gate = weights.gate.weight;
  const TensorView& up = weights.up.weight;
  if (is_quantized(weights) || !gate.given() || gate.strides != up.strides || gate.strides[1] % 2 != 0)
    return std::nullopt;
  TensorView both = gate;
  both.shape[1] *= 2;
  both.strides[1] /= 2;
  return address(both, 0, 1) == up.data ? std::optional(both) : std::nullopt;
}

class ExpertsRun {
 public:
  ExpertsRun(Method method, const LayerSpec& spec, const ExpertWeights& weights, const Batch& batch,
             const Workspace& workspace, const ExpertsHooks* hooks)
      : target_(method.target),
        uses_integers_(method.integer),
        kernels_(row_kernels(target_)),
        spec_(spec),
        weights_(weights),
        interleaved_(interleaved_gate_up(weights)),
        batch_(batch),
        workspace_(workspace),
        hooks_(hooks) {}

  void run(int threads) {
    const std::int64_t groups = sort_into_groups();
    end_stage("sort");
    // [in, out] weights stream faster in wider tasks, for which small groups leave room in the sums.
    const Layout up_layout = Matrix::of(interleaved_.value_or(weights_.up.weight)).layout;
    const bool wide = up_layout == Layout::outputs_adjacent && !interleaved_ &&
                      std::all_of(workspace_.groups, workspace_.groups + groups,
                                  [](const RowGroup& group) { return group.rows <= kHalfOfRows; });
    up_offset_ = wide ? kHalfOfRows * kSumsStride : kMaxInterWidth;
    TaskQueue up_tasks(groups, spec_->inter, up_layout, wide ? kMaxProductOutputs : kMaxInterWidth, threads);
    TaskQueue down_tasks(groups, spec_->hidden, Matrix::of(weights_.down.weight).layout, kMaxProductOutputs,
                         threads);
    const std::int64_t stripes = ceil_div(spec_->hidden, kCombineWidth);
#pragma omp parallel num_threads(threads)
    {
      run_gemm(up_tasks, &ExpertsRun::project_up);
      end_stage("gemm 1");
      if (hooks_ != nullptr) hooks_->between_gemms(workspace_.activations);
      run_gemm(down_tasks, &ExpertsRun::project_down);
      end_stage("gemm 2");
#pragma omp for schedule(static) nowait
      for (std::int64_t index = 0; index < batch_.tokens() * stripes; ++index) {
        combine(index / stripes, static_cast<int>(index % stripes) * kCombineWidth);
      }
    }
    end_stage("combine");
  }

 private:
  // The multiplier is null unless the run uses it.
  using Project = void (ExpertsRun::*)(const Task& task, integer::Multiplier* multiplier) const;

  void run_gemm(TaskQueue& tasks, Project project) const {
    if (uses_integers_) {
      drain_with_integers(tasks, project);
    } else {
      tasks.drain([&](const Task& task) { (this->*project)(task, nullptr); });
    }
#pragma omp barrier
  }

  // Kept apart, so that other runs need no stack for a multiplier.
  [[gnu::noinline]] void drain_with_integers(TaskQueue& tasks, Project project) const {
    integer::Multiplier multiplier(target_);
    tasks.drain([&](const Task& task) { (this->*project)(task, &multiplier); });
  }

  // Returns the number of groups. A busy expert gets several, of nearly equal size.
  [[nodiscard]] std::int64_t sort_into_groups() const {
    const std::int64_t slots = batch_.tokens() * spec_->top_k;
    sort_by_expert({spec_->first_expert, spec_->experts},
                   {.topk_ids = batch_.topk_ids,
                    .offsets = {workspace_.offsets, DType::int32, {spec_->experts + 1}},
                    .slots = {workspace_.slots, DType::int32, {slots}},
                    .positions = {workspace_.positions, DType::int32, {slots}}});
    std::int64_t groups = 0;
    for (std::int32_t expert = 0; expert < spec_->experts; ++expert) {
      const std::int32_t end = workspace_.offsets[expert + 1];
      for (std::int32_t row = workspace_.offsets[expert]; row < end;) {
        const std::int32_t rows = ceil_div(end - row, ceil_div(end - row, kMaxProductTokens));
        workspace_.groups[groups++] = {expert, row, rows};
        row += rows;
      }
    }
    return groups;
  }

  [[nodiscard]] float routing_weight(std::int64_t token, int choice) const {
    return load_float(address(batch_.topk_weights, token), batch_.topk_weights.dtype, choice);
  }

  void project_up(const Task& task, integer::Multiplier* multiplier) const {
    const RowGroup& group = workspace_.groups[task.group];
    const std::int32_t* slots = workspace_.slots + group.first_row;
    const bool gated = spec_->activation.gated();
    TokenRows tokens{.dtype = batch_.x.dtype, .count = group.rows};
    for (int row = 0; row < group.rows; ++row)
      tokens.rows[row] = address(batch_.x, slots[row] / spec_->top_k);

    std::optional<InputReader> reader;
    read_through(reader, {spec_->input_format, weights_.gate_up_input, group.expert, spec_->hidden}, tokens);

    Sums sums;
    if (interleaved_) {
      multiply(target_,
               Matrix::of(*interleaved_, group.expert)
                   .slice(2 * task.first_output, std::int64_t{2} * task.outputs),
               tokens, sums.row(0));
    } else {
      if (gated) multiply_part(multiplier, weights_.gate, spec_->hidden, task, tokens, sums.row(0));
      multiply_part(multiplier, weights_.up, spec_->hidden, task, tokens, sums.row(0) + up_offset_);
    }
    if (hooks_ != nullptr) {
      const int step = interleaved_ ? 2 : 1;
      hooks_->add_to_gate_up(group, task, sums, {0, step}, {interleaved_ ? 1 : up_offset_, step});
    }

    const Bias gate_bias(weights_.gate.bias, group.expert, task);
    const Bias up_bias(weights_.up.bias, group.expert, task);
    alignas(64) std::array<float, kMaxInterWidth> odd_sums;
    for (int row = 0; row < group.rows; ++row) {
      float* gate = sums.row(row);
      float* up = interleaved_ ? odd_sums.data() : gate + up_offset_;
      if (interleaved_) kernels_.split_pairs(gate, task.outputs, gate, up);
      if (spec_->weight_on_input) {
        const float weight = routing_weight(slots[row] / spec_->top_k, slots[row] % spec_->top_k);
        if (gated) kernels_.scale(gate, task.outputs, weight);
        kernels_.scale(up, task.outputs, weight);
      }
      gate_bias.add_to(kernels_, gate);
      up_bias.add_to(kernels_, up);
      if (hooks_ != nullptr) hooks_->save(group.first_row + row, task, gate, up);
      kernels_.activate(spec_->activation, gate, up, task.outputs);
      kernels_.store(up, task.outputs,
                     address(workspace_.activations, group.first_row + row, task.first_output),
                     workspace_.activations.dtype);
    }
  }

  void project_down(const Task& task, integer::Multiplier* multiplier) const {
    const RowGroup& group = workspace_.groups[task.group];
    TokenRows tokens{.dtype = workspace_.activations.dtype, .count = group.rows};
    for (int row = 0; row < group.rows; ++row)
      tokens.rows[row] = address(workspace_.activations, group.first_row + row);

    std::optional<InputReader> reader;
    read_through(reader, {spec_->input_format, weights_.down_input, group.expert, spec_->inter}, tokens);

    Sums sums;
    multiply_part(multiplier, weights_.down, spec_->inter, task, tokens, sums.row(0));
    if (hooks_ != nullptr) hooks_->add_to_down(group, task, sums);

    const Bias bias(weights_.down.bias, group.expert, task);
    for (int row = 0; row < group.rows; ++row) {
      bias.add_to(kernels_, sums.row(row));
      kernels_.store(sums.row(row), task.outputs,
                     address(workspace_.results, group.first_row + row, task.first_output),
                     workspace_.results.dtype);
    }
  }

  // Gives `tokens` a reader, kept in `reader`, if the rule changes them.
  void read_through(std::optional<InputReader>& reader, const InputReader::Rule& rule,
                    TokenRows& tokens) const {
    if (InputReader::is_needed(rule.format, rule.transform))
      tokens.reader = &reader.emplace(target_, rule, tokens);
  }

  void multiply_part(integer::Multiplier* multiplier, const Projection& projection, int inputs,
                     const Task& task, const TokenRows& tokens, float* sums) const {
    const std::int64_t expert = workspace_.groups[task.group].expert;
    if (is_quantized(weights_)) {
      const QuantizedMatrix matrix{spec_->format,     projection,   expert,
                                   task.first_output, task.outputs, inputs};
      if constexpr (integer::kIsBuilt) {
        if (multiplier != nullptr) return multiplier->multiply(matrix, tokens, sums);
      }
      multiply(target_, matrix, tokens, sums);
    } else {
      multiply(target_, Matrix::of(projection.weight, expert).slice(task.first_output, task.outputs), tokens,
               sums);
    }
  }

  [[nodiscard]] bool is_identity(std::int64_t token, int choice) const {
    const std::int64_t id = load_integer(address(batch_.topk_ids, token), batch_.topk_ids.dtype, choice);
    return id >= spec_->identity_ids.first && id - spec_->identity_ids.first < spec_->identity_ids.count;
  }

  // Reads its part of x and of the addend before it writes y, which may be either.
  void combine(std::int64_t token, int first) const {
    const int count = std::min(kCombineWidth, spec_->hidden - first);
    const DType type = batch_.y.dtype;
    alignas(64) std::array<float, kCombineWidth> sums{};
    for (int choice = 0; choice < spec_->top_k; ++choice) {
      const std::int32_t row = workspace_.positions[token * spec_->top_k + choice];
      if (row >= 0) {
        const float weight = spec_->weight_on_input ? 1 : routing_weight(token, choice);
        kernels_.add(sums.data(), count, weight, address(workspace_.results, row, first), type);
      } else if (is_identity(token, choice)) {
        kernels_.add(sums.data(), count, routing_weight(token, choice), address(batch_.x, token, first),
                     type);
      }
    }
    if (batch_.addend.given())
      kernels_.add(sums.data(), count, 1, address(batch_.addend, token, first), type);
    kernels_.store(sums.data(), count, address(batch_.y, token, first), type);
  }

  Target target_;
  bool uses_integers_;
  const RowKernels& kernels_;
  const LayerSpec& spec_;
  const ExpertWeights& weights_;
  std::optional<TensorView> interleaved_;
  const Batch& batch_;
  const Workspace& workspace_;
  const ExpertsHooks* hooks_;
  // From a sum of the gate to that of the up projection, unless they are interleaved.
  int up_offset_ = 0;
};

bool is_strided(const TensorView& weight) {
  if (!weight.given()) return false;
  const Layout layout = Matrix::of(weight).layout;
  return is_float(weight.dtype) ? layout == Layout::strided : layout != Layout::inputs_adjacent;
}

}  // namespace

std::size_t experts_workspace_bytes(const LayerSpec& spec, std::int64_t tokens) {
  Arena arena;
  const Workspace measured(arena, spec, tokens);
  return arena.bytes();
}

bool has_strided_matrix(const ExpertWeights& weights) {
  if (is_strided(weights.down.weight)) return true;
  if (const auto both = interleaved_gate_up(weights)) return is_strided(*both);
  return is_strided(weights.gate.weight) || is_strided(weights.up.weight);
}

void run_experts(Method method, const LayerSpec& spec, const ExpertWeights& weights, const Batch& batch,
                 const Execution& execution, const ExpertsHooks* hooks) {
  Arena arena(execution.workspace);
  const Workspace workspace(arena, spec, batch.tokens());
  ExpertsRun(method, spec, weights, batch, workspace, hooks).run(thread_count(execution));
}

}  // namespace moekit::cpu
