"""The options of vLLM's MoE layer, and those that are refused."""

import operator
import re
from functools import partial
from unittest.mock import Mock

import pytest
import torch

import moekit
from plain_torch import assert_rows_close, plain_experts
from quantized_layouts import mxfp4, nvfp4
from vllm_support import (
    EXPERTS,
    HIDDEN,
    INTER,
    engine,
    expected,
    load,
    logged,
    make_layer,
    plain_matrix,
    random_batch,
    random_checkpoint,
    routing,
    run,
    through,
)


@pytest.fixture(autouse=True)
def config():
    with engine() as config:
        yield config


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("tokens", [0, 1, 200])
def test_plain_weights(dtype, tokens):
    tensors, weights = random_checkpoint(lambda shape: plain_matrix(shape, dtype))
    x, logits = random_batch(tokens, dtype=dtype)
    experts = load(make_layer(dtype=dtype), tensors).routed_experts
    ids, scores = routing(logits)
    assert_rows_close(experts.forward_modular(x, scores, ids.int()), expected(x, weights, logits))


# The layer's options, and the class of vLLM's own that computes the same.
GATED = [
    ({}, "SiluAndMul", ()),
    ({"swiglu_limit": 2.0}, "SiluAndMulWithClamp", (2.0,)),
    ({"activation": "gelu"}, "GeluAndMul", ()),
    ({"activation": "gelu_tanh"}, "GeluAndMul", ("tanh",)),
    ({"activation": "swigluoai"}, "SwigluOAIAndMul", ()),
    ({"activation": "swigluoai", "swiglu_alpha": 0.5, "swiglu_limit": 3.0}, "SwigluOAIAndMul", (0.5, 3.0)),
    (
        {
            "activation": "swigluoai_uninterleave",
            "swiglu_limit": 3.0,
            "swiglu_alpha": 1.702,
            "swiglu_beta": 1.0,
        },
        "SiluAndMulWithClamp",
        (3.0, 1.702, 1.0),
    ),
    ({"activation": "swiglustep"}, "SwigluStepAndMul", ()),
    ({"activation": "swiglustep", "swiglu_limit": 2.0}, "SwigluStepAndMul", (2.0,)),
    ({"activation": "situ", "activation_situ_beta": 2.0}, "SituAndMul", (2.0,)),
    (
        {"activation": "situ", "activation_situ_beta": 2.0, "activation_situ_linear_beta": 3.0},
        "SituAndMul",
        (2.0, 3.0),
    ),
]


@pytest.mark.parametrize(("options", "name", "arguments"), GATED)
def test_gated_activations_match_vllms_own(options, name, arguments, config, monkeypatch):
    from vllm.model_executor.layers import activation

    # fp32 tells the two forms of GELU apart, and sums of about 5 pass every limit.
    tensors, (w_gate_up, w_down) = random_checkpoint(lambda shape: plain_matrix(shape, torch.float32))
    x, logits = random_batch(dtype=torch.float32)
    x *= 5
    y = run(load(make_layer(dtype=torch.float32, **options), tensors), x, logits)

    config.compilation_config.custom_ops = ["none"]
    monkeypatch.setattr(torch.ops, "_C", Mock())
    function = getattr(activation, name)(*arguments).forward_native
    ids, scores = routing(logits.cpu())
    inner = function(torch.einsum("th,tkih->tki", x.cpu(), w_gate_up[ids]))
    assert_rows_close(y, torch.einsum("tk,tki,tkhi->th", scores, inner, w_down[ids]))


@pytest.mark.parametrize("name", ["relu2", "silu", "gelu", "gelu_tanh"])
def test_activations_without_a_gate(name, monkeypatch):
    from vllm.model_executor.layers.fused_moe import config

    # vLLM refuses these on a CPU, for want of a kernel of its own.
    monkeypatch.setattr(config, "current_platform", Mock())
    tensors, weights = random_checkpoint(lambda shape: plain_matrix(shape, torch.float32), gated=False)
    layer = make_layer(
        dtype=torch.float32, activation=f"{name}_no_mul", ckpt_names=("up_proj", "down_proj", None)
    )
    x, logits = random_batch(dtype=torch.float32)
    assert_rows_close(run(load(layer, tensors), x, logits), expected(x, weights, logits, name))


def test_quantised_experts_without_a_gate(monkeypatch):
    from vllm.model_executor.layers.fused_moe import config

    monkeypatch.setattr(config, "current_platform", Mock())
    tensors, weights = random_checkpoint(nvfp4, gated=False)
    fields = {
        "quant_algo": "W4A16_NVFP4",
        "kv_cache_quant_algo": None,
        "exclude_modules": [],
        "group_size": 16,
    }
    layer = make_layer(
        {"quant_method": "modelopt_fp4", "quantization": fields},
        activation="relu2_no_mul",
        ckpt_names=("up_proj", "down_proj", None),
    )
    x, logits = random_batch()
    assert_rows_close(run(load(layer, tensors), x, logits), expected(x, weights, logits, "relu2"))


@pytest.mark.parametrize(("ranks", "by_expert"), [(1, False), (2, False), (2, True)])
def test_the_second_bias_counts_once(ranks, by_expert, config):
    config.parallel_config.enable_expert_parallel = by_expert
    tensors, weights = random_checkpoint(plain_matrix)
    biases = {
        "gate": torch.randn(EXPERTS, INTER),
        "up": torch.randn(EXPERTS, INTER),
        "down": torch.randn(EXPERTS, HIDDEN),
    }
    biases = {name: bias.bfloat16() for name, bias in biases.items()}
    tensors |= {f"{e}.{name}_proj.bias": bias[e] for name, bias in biases.items() for e in range(EXPERTS)}
    layers = [load(make_layer(rank=rank, ranks=ranks, has_bias=True), tensors) for rank in range(ranks)]
    x, logits = random_batch()
    b_gate_up = torch.cat((biases["gate"], biases["up"]), 1)
    assert_rows_close(
        through(layers, x, logits), expected(x, weights, logits, b_gate_up=b_gate_up, b_down=biases["down"])
    )


def test_the_routing_weight_can_go_on_the_input():
    tensors, weights = random_checkpoint(plain_matrix)
    layer = load(make_layer(top_k=1, renormalize=False, apply_router_weight_on_input=True), tensors)
    x, logits = random_batch()
    scores, ids = logits.softmax(-1).topk(1)
    assert_rows_close(run(layer, x, logits), plain_experts(x, *weights, ids, scores, weight_on_input=True))


def test_a_shared_expert_and_the_routed_scale_count_once():
    from vllm.model_executor.layers.fused_moe.config import RoutedScaleMode

    tensors, weights = random_checkpoint(plain_matrix)
    layer = make_layer(
        shared_experts=torch.nn.Tanh(), routed_scaling_factor=2.5, routed_scale_mode=RoutedScaleMode.OUTPUT
    )
    x, logits = random_batch()
    assert_rows_close(
        run(load(layer, tensors), x, logits), 2.5 * expected(x, weights, logits) + x.tanh().cpu()
    )


@pytest.mark.parametrize("placement", ["linear", "round_robin"])
def test_an_expert_map_skips_other_ranks_and_padding(placement, config):
    config.parallel_config.enable_expert_parallel = True
    config.parallel_config.expert_placement_strategy = placement
    tensors, weights = random_checkpoint(plain_matrix)
    x, logits = random_batch(20)
    ids, scores = routing(logits)
    ids[-3:] = -1
    for rank in range(2):
        experts = load(make_layer(rank=rank, ranks=2, num_expert_group=2), tensors).routed_experts
        held = ids % 2 == rank if placement == "round_robin" else ids // 3 == rank
        y = experts.forward_modular(x, scores, ids.int())
        assert_rows_close(y, plain_experts(x, *weights, ids.where(held, -1), scores))


def test_vllms_batch_invariance_reaches_the_kernels(monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    experts = load(make_layer(), random_checkpoint(plain_matrix)[0]).routed_experts
    x, logits = random_batch(300)
    ids, scores = routing(logits)
    y = experts.forward_modular(x, scores, ids)
    assert torch.equal(experts.forward_modular(x[:1], scores[:1], ids[:1]), y[:1])
    arguments = (x[:1], experts.w13_weight, experts.w2_weight, ids[:1], scores[:1])
    assert moekit.last_kernel() == moekit.explain(*arguments, batch_invariant=True).kernel


@pytest.mark.parametrize("quantized", [False, True])
def test_a_layer_compiles_whole(quantized):
    from vllm.config import get_current_vllm_config
    from vllm.forward_context import set_forward_context

    matrix = partial(mxfp4, names=("weight", "weight_scale")) if quantized else plain_matrix
    tensors, weights = random_checkpoint(matrix)
    layer = load(make_layer({"quant_method": "mxfp4"} if quantized else None), tensors)
    x, logits = random_batch()
    with set_forward_context(None, get_current_vllm_config()):
        y = torch.compile(layer, fullgraph=True, backend="eager")(x, logits)
    assert_rows_close(y, expected(x, weights, logits))


@pytest.mark.gpu
def test_the_slow_kernel_is_warned_of():
    tensors, _ = random_checkpoint(plain_matrix, inter=36)
    with logged() as messages:
        load(make_layer(intermediate_size=36), tensors)
    assert "tens of times slower" in messages[-1]


@pytest.mark.gpu
def test_no_batch_needs_more_memory_than_the_largest():
    """vLLM sizes its cache by one run with the most tokens."""
    layer = load(make_layer(), random_checkpoint(plain_matrix)[0])

    def peak(tokens):
        x, logits = random_batch(tokens)
        torch.cuda.reset_peak_memory_stats()
        run(layer, x, logits)
        return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()

    assert max(map(peak, (1, 8, 64, 128, 500, 1000, 2047))) <= peak(2048)


def refused(reason):
    pattern = (
        rf"moekit cannot run model\.layers\.\d+\.mlp\.experts: .*{re.escape(reason)}.*Unset VLLM_USE_MOEKIT"
    )
    return pytest.raises((NotImplementedError, ValueError), match=pattern)


@pytest.mark.parametrize(
    ("setting", "value", "reason"),
    [
        ("kernel_config.moe_backend", "triton", "--moe-backend triton asks for other kernels"),
        ("kernel_config.monokernel", True, "--monokernel asks for other kernels"),
        (
            "parallel_config.all2all_backend",
            "passthrough",
            "must be allgather_reducescatter, got passthrough",
        ),
        ("parallel_config.enable_elastic_ep", True, "--enable-elastic-ep"),
        ("offload_config.uva.cpu_offload_gb", 1, "offloading"),
        ("offload_config.prefetch.offload_group_size", 2, "offloading"),
    ],
)
def test_settings_that_are_refused(setting, value, reason, config):
    owner, name = setting.rsplit(".", 1)
    setattr(operator.attrgetter(owner)(config), name, value)
    with refused(reason):
        make_layer()


def test_lora_is_refused(config):
    from vllm.config import LoRAConfig

    config.lora_config = LoRAConfig()
    with refused("--enable-lora"):
        make_layer()


def test_an_exchange_of_deepep_is_refused_only_where_it_would_run(config):
    config.parallel_config.enable_expert_parallel = True
    config.parallel_config.all2all_backend = "deepep_low_latency"
    make_layer(ranks=2)
    with refused("got deepep_low_latency"):
        make_layer(ranks=2, is_sequence_parallel=True)


def test_other_quantisation_methods_are_refused():
    numbers = {"num_bits": 8, "type": "int", "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": numbers | {"strategy": "channel"},
        "input_activations": numbers | {"strategy": "token", "dynamic": True},
    }
    with refused("CompressedTensorsW8A8Int8MoEMethod"):
        make_layer(
            {"quant_method": "compressed-tensors", "format": "int-quantized", "config_groups": {"0": group}}
        )


def test_a_models_own_method_is_refused():
    from vllm.model_executor.layers.fused_moe import RoutedExperts, UnquantizedFusedMoEMethod

    class NormedMethod(UnquantizedFusedMoEMethod):
        def __init__(self, moe):
            super(UnquantizedFusedMoEMethod, self).__init__(moe)
            self.unquantized_backend = None

    class NormedExperts(RoutedExperts):
        def _get_quant_method(self, prefix, quant_config, moe_config):
            return NormedMethod(moe_config)

    with refused("its own way, NormedMethod"):
        make_layer(routed_experts_cls=NormedExperts)


def test_an_unknown_activation_is_refused():
    with refused("no activation relu2"):
        make_layer(activation="relu2")


def test_a_shard_that_cuts_four_bit_blocks_is_refused():
    with refused("a shard of width 48 cuts the mxfp4 blocks of 32"):
        make_layer({"quant_method": "mxfp4"}, ranks=2, intermediate_size=96)


def test_direct_reloads_of_quantised_experts_are_refused(monkeypatch):
    monkeypatch.setenv("VLLM_RELOAD_MODE", "direct")
    make_layer()
    with refused("VLLM_RELOAD_MODE=layerwise"):
        make_layer({"quant_method": "mxfp4"})


def test_a_layer_past_moekits_limits_is_refused_as_it_loads():
    layer = make_layer(num_experts=40, top_k=33)
    with refused("32"):
        load(layer, {})
