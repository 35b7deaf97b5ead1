#include "cpu/backend.h"

#include "cpu/experts.h"
#include "cpu/integer/product.h"
#include "cpu/target.h"

namespace moekit::cpu {
namespace {

struct Tactic {
  std::string_view name;
  Method method;
  bool takes_any_strides;

  [[nodiscard]] Refusal refusal(const LayerSpec& spec) const {
    if (!method.integer) return why_unavailable(method.target);
    const Refusal unavailable = integer::why_unavailable(method.target);
    return unavailable ? unavailable : integer::refusal(spec);
  }
};

// Fastest first, with few tokens.
const std::vector<Tactic>& all_tactics() {
  static const std::vector<Tactic> tactics = [] {
    std::vector<Tactic> list;
    for (const Target target : all_targets()) {
      if (target == Target::avx512) list.push_back({"avx512_vnni", {target, true}, false});
      if (target == Target::avx2) list.push_back({"avx2_int8", {target, true}, false});
      list.push_back({name_of(target), {target}, false});
    }
    list.push_back({"strided", {best_target()}, true});
    return list;
  }();
  return tactics;
}

class CpuExecutor final : public Executor {
 public:
  explicit CpuExecutor(const LayerSpec& spec) : spec_(spec) {}

  [[nodiscard]] std::size_t workspace_bytes(std::int64_t tokens) const override {
    return experts_workspace_bytes(spec_, tokens);
  }

  [[nodiscard]] Refusal refusal(int tactic, const ExpertWeights& weights,
                                const Batch& /*batch*/) const override {
    for (const Projection* projection : {&weights.gate, &weights.up, &weights.down}) {
      if (projection->packing != Packing::plain) return "the CPU reads weights in Packing::plain only";
    }
    if (tactics_[tactic].method.integer) {
      if (const Refusal reason = integer::refusal(weights, spec_->format)) return reason;
    }
    if (tactics_[tactic].takes_any_strides || !has_strided_matrix(weights)) return std::nullopt;
    if (is_quantized(spec_->format)) {
      return "quantised weights need a stride of 1 along their inputs; cpu.strided takes any strides";
    }
    return "each weight needs a stride of 1 along its inputs or its outputs; cpu.strided takes any strides";
  }

  [[nodiscard]] int preferred_tactic(const ExpertWeights& weights, const Batch& batch) const override {
    int tactic = 0;
    while (!tactics_[tactic].takes_any_strides &&
           (tactics_[tactic].refusal(spec_) || refusal(tactic, weights, batch) ||
            is_slower_than_next(tactics_[tactic].method, batch.tokens()))) {
      ++tactic;
    }
    return tactic;
  }

  [[nodiscard]] DType product_type(int tactic, const ExpertWeights& /*weights*/) const override {
    return tactics_[tactic].method.integer ? DType::int8 : DType::fp32;
  }

  void run(int tactic, const ExpertWeights& weights, const Batch& batch,
           const Execution& execution) const override {
    run(tactic, weights, batch, execution, nullptr);
  }

  void run(int tactic, const ExpertWeights& weights, const Batch& batch, const Execution& execution,
           const ExpertsHooks* hooks) const {
    run_experts(tactics_[tactic].method, spec_, weights, batch, execution, hooks);
  }

 private:
  // AVX2's integers save on decoding the weights, but cost more than fp32 for each further token. int4 has
  // the most to save. These are the mean rows of an expert at which the two draw level on a Zen 3.
  [[nodiscard]] bool is_slower_than_next(Method method, std::int64_t tokens) const {
    const std::int64_t most_rows = spec_->format == Format::int4 ? 6 : 2;
    return method.integer && method.target == Target::avx2 &&
           tokens * spec_->top_k > most_rows * routed_ids(spec_);
  }

  LayerSpec spec_;
  const std::vector<Tactic>& tactics_ = all_tactics();
};

class CpuBackend final : public Backend {
 public:
  [[nodiscard]] std::string_view name() const override { return "cpu"; }

  [[nodiscard]] std::vector<std::string> tactics() const override {
    std::vector<std::string> names;
    for (const Tactic& tactic : all_tactics()) names.emplace_back(tactic.name);
    return names;
  }

  [[nodiscard]] std::optional<std::string> refusal(int tactic, const LayerSpec& spec,
                                                   Device /*device*/) const override {
    return std::optional<std::string>(all_tactics()[tactic].refusal(spec));
  }

  // Each sums in its own order, which its vectors' width decides.
  [[nodiscard]] std::string_view invariant_arithmetic(int tactic) const override {
    return all_tactics()[tactic].name;
  }

  [[nodiscard]] std::unique_ptr<Executor> prepare(const LayerSpec& spec, Device /*device*/,
                                                  std::int64_t /*chunk_tokens*/) const override {
    return std::make_unique<CpuExecutor>(spec);
  }
};

}  // namespace

const Backend& backend() {
  static const CpuBackend instance;
  return instance;
}

void run_with_hooks(const Executor& executor, int tactic, const ExpertWeights& weights, const Batch& batch,
                    const Execution& execution, const ExpertsHooks& hooks) {
  static_cast<const CpuExecutor&>(executor).run(tactic, weights, batch, execution, &hooks);
}

}  // namespace moekit::cpu
