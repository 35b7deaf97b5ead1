"""Each kind of checkpoint, through vLLM's own quantisation config, layer and weight loader."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import pytest
import torch

import moekit
import quantized_layouts as layouts
from plain_torch import ERROR_LIMITS, row_errors
from quantized_torch import quantized_experts
from vllm_support import (
    DEVICE,
    EXPERTS,
    HIDDEN,
    INTER,
    engine,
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

# Of gate and up, and of down. They are so small that the inputs saturate, and so cannot go unused.
STATIC_SCALES = (1 / 256, 1 / 128)


class Case(NamedTuple):
    config: dict | None
    matrix: Callable
    method: str
    format: str
    input_format: str = "plain"


def compressed(format, weights, inputs=None):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"group_0": group}}


def numbers(bits, type, strategy, **others):
    return {"num_bits": bits, "type": type, "strategy": strategy, "symmetric": True} | others


def modelopt(method, algorithm, **others):
    fields = {"quant_algo": algorithm, "kv_cache_quant_algo": None, "exclude_modules": []}
    return {"quant_method": method, "quantization": fields | others}


def gptq(bits, group, symmetric=True, method="gptq"):
    return {"quant_method": method, "bits": bits, "group_size": group, "sym": symmetric, "desc_act": False}


def awq(group):
    return {"quant_method": "awq", "bits": 4, "group_size": group, "zero_point": True}


def with_input_scale(matrix, name="input_scale"):
    def stored(shape):
        tensors, weight = matrix(shape)
        return tensors | {name: torch.tensor(0.0)}, weight

    return stored


def without(matrix, *names):
    def stored(shape):
        tensors, weight = matrix(shape)
        return {name: tensor for name, tensor in tensors.items() if name not in names}, weight

    return stored


def gptq_matrix(**options):
    # A model's loader drops these before they reach the layer.
    return without(partial(layouts.gptq, **options), "g_idx", "bias")


FP8 = partial(numbers, 8, "float")
FP8_BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
MX = {"group_size": 32, "scale_dtype": "torch.uint8"}
NVFP4 = numbers(4, "float", "tensor_group", group_size=16)
fp8_blocks = partial(layouts.fp8, block=(128, 128), name="weight_scale_inv")
fp8_tensor = partial(layouts.fp8, scale_shape=lambda *_: ())
mxfp8 = partial(layouts.fp8, block=(1, 32), scale_type=torch.uint8)
CASES = {
    "bf16": Case(None, plain_matrix, "UnquantizedFusedMoEMethod", "bf16"),
    "fp8 blocks": Case(FP8_BLOCKS, fp8_blocks, "Fp8MoEMethod", "fp8", "fp8_block"),
    "fp8 tensor": Case(
        {"quant_method": "fp8", "activation_scheme": "dynamic"},
        fp8_tensor,
        "Fp8MoEMethod",
        "fp8_tensor",
        "fp8_token",
    ),
    "fp8 static": Case(
        {"quant_method": "fp8", "activation_scheme": "static"},
        with_input_scale(fp8_tensor),
        "Fp8MoEMethod",
        "fp8_tensor",
        "fp8_static",
    ),
    "compressed fp8 blocks": Case(
        compressed(
            "float-quantized",
            FP8("block", block_structure=[128, 128]),
            FP8("group", group_size=128, dynamic=True),
        ),
        partial(layouts.fp8, block=(128, 128)),
        "CompressedTensorsW8A8Fp8MoEMethod",
        "fp8",
        "fp8_block",
    ),
    "compressed fp8 channel": Case(
        compressed("float-quantized", FP8("channel"), FP8("token", dynamic=True)),
        partial(layouts.fp8, block=(1, 0)),
        "CompressedTensorsW8A8Fp8MoEMethod",
        "fp8_channel",
        "fp8_token",
    ),
    "compressed fp8 static": Case(
        compressed("float-quantized", FP8("tensor"), FP8("tensor")),
        with_input_scale(fp8_tensor),
        "CompressedTensorsW8A8Fp8MoEMethod",
        "fp8_tensor",
        "fp8_static",
    ),
    "modelopt fp8": Case(
        modelopt("modelopt", "FP8"),
        with_input_scale(fp8_tensor),
        "ModelOptFp8MoEMethod",
        "fp8_tensor",
        "fp8_static",
    ),
    "compressed mxfp8": Case(
        compressed("mxfp8-quantized", FP8("group", **MX), FP8("group", dynamic=True, **MX)),
        mxfp8,
        "CompressedTensorsW8A8Mxfp8MoEMethod",
        "mxfp8",
    ),
    "modelopt mxfp8": Case(modelopt("modelopt_mxfp8", "MXFP8"), mxfp8, "ModelOptMxFp8FusedMoE", "mxfp8"),
    "mxfp4": Case(
        {"quant_method": "mxfp4"},
        partial(layouts.mxfp4, names=("weight", "weight_scale")),
        "Mxfp4MoEMethod",
        "mxfp4",
    ),
    "compressed mxfp4": Case(
        compressed("mxfp4-pack-quantized", numbers(4, "float", "group", **MX)),
        layouts.mxfp4,
        "CompressedTensorsW4A4Mxfp4MoEMethod",
        "mxfp4",
    ),
    "compressed nvfp4": Case(
        compressed("nvfp4-pack-quantized", NVFP4, NVFP4 | {"dynamic": "local"}),
        with_input_scale(partial(layouts.nvfp4, divides=True), "input_global_scale"),
        "CompressedTensorsW4A4Nvfp4MoEMethod",
        "nvfp4",
    ),
    "modelopt nvfp4": Case(
        modelopt("modelopt_fp4", "NVFP4", group_size=16),
        with_input_scale(layouts.nvfp4),
        "ModelOptNvFp4FusedMoE",
        "nvfp4",
    ),
    "compressed int4": Case(
        compressed("pack-quantized", numbers(4, "int", "group", group_size=32)),
        partial(layouts.pack_quantized, group=32),
        "CompressedTensorsWNA16MoEMethod",
        "int4",
    ),
    "compressed int4 zero points": Case(
        compressed("pack-quantized", numbers(4, "int", "group", group_size=64, symmetric=False)),
        partial(layouts.pack_quantized, group=64, symmetric=False),
        "CompressedTensorsWNA16MoEMethod",
        "int4",
    ),
    "compressed int4 channel": Case(
        compressed("pack-quantized", numbers(4, "int", "channel")),
        layouts.pack_quantized,
        "CompressedTensorsWNA16MoEMethod",
        "int4",
    ),
    "compressed int8": Case(
        compressed("pack-quantized", numbers(8, "int", "group", group_size=128)),
        partial(layouts.pack_quantized, bits=8, group=128),
        "CompressedTensorsWNA16MoEMethod",
        "int8",
    ),
    "gptq": Case(gptq(4, 128), gptq_matrix(group=128), "AutoGPTQMoEMethod", "int4"),
    "gptq int8": Case(gptq(8, 64), gptq_matrix(bits=8, group=64), "AutoGPTQMoEMethod", "int8"),
    # Marlin has no such groups, so vLLM turns to another method. Shards of 128 halve them.
    "gptq wide groups": Case(gptq(4, 256), gptq_matrix(group=256), "MoeWNA16Method", "int4"),
    "awq": Case(awq(64), layouts.awq, "AutoAWQMoEMethod", "int4"),
}
each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


@pytest.fixture(autouse=True)
def config():
    with engine() as config:
        yield config


def checkpoint_of(case, **sizes):
    tensors, weights = random_checkpoint(case.matrix, **sizes)
    for name in tensors:
        if ".input_" in name:
            tensors[name] = torch.tensor(STATIC_SCALES["down_proj" in name])
    return tensors, weights


def assert_right(case, y, x, logits, weights, shards=1):
    """Inputs are quantised within a shard, so the reference is cut in the same way."""
    transforms = [moekit.InputTransform(scale=scale) for scale in STATIC_SCALES]
    gates, ups = (half.chunk(shards, 1) for half in weights[0].chunk(2, 1))
    expected = sum(
        quantized_experts(x, torch.cat((gate, up), 1), down, *routing(logits), case.input_format, transforms)
        for gate, up, down in zip(gates, ups, weights[1].chunk(shards, 2), strict=True)
    )
    errors = row_errors(y, expected)
    if case.input_format == "plain":
        assert errors.max() <= ERROR_LIMITS[x.dtype]
    else:
        # A sum on the other side of a rounding boundary moves its row, by up to a tenth (formats.md).
        assert errors.median() <= ERROR_LIMITS[x.dtype]
        assert errors.max() <= 0.1


@each_case
def test_a_layer_gives_what_its_checkpoint_stands_for(case):
    tensors, weights = checkpoint_of(case)
    x, logits = random_batch()
    with logged() as messages:
        layer = load(make_layer(case.config), tensors)
        y = run(layer, x, logits)
    assert_right(case, y, x, logits, weights)
    assert type(layer.routed_experts.quant_method).__name__ == case.method
    planned, ran = (message for message in messages if message.startswith("moekit"))
    assert f"{EXPERTS} experts, top-2, hidden {HIDDEN}, inter {INTER}, swiglu, {case.format}" in planned
    assert ran == f"moekit ran {moekit.last_kernel()}"
    assert "simt" not in planned + ran


@each_case
def test_the_weights_are_held_once(case):
    tensors, _ = checkpoint_of(case)
    layer = make_layer(case.config)
    loaded = sum(parameter.nbytes for parameter in layer.parameters())
    held = sum(parameter.untyped_storage().nbytes() for parameter in load(layer, tensors).parameters())
    assert 0.9 * loaded <= held <= 1.1 * loaded


@each_case
def test_tensor_parallel_shards_sum_to_the_layer(case):
    tensors, weights = checkpoint_of(case)
    layers = [load(make_layer(case.config, rank=rank, ranks=2), tensors) for rank in range(2)]
    x, logits = random_batch()
    assert_right(case, through(layers, x, logits), x, logits, weights, shards=2)


@each_case
def test_ranks_with_unequal_numbers_of_experts_sum_to_the_layer(case, config):
    config.parallel_config.enable_expert_parallel = True
    tensors, weights = checkpoint_of(case)
    layers = [load(make_layer(case.config, rank=rank, ranks=4), tensors) for rank in range(4)]
    assert [layer.routed_experts.local_num_experts for layer in layers] == [2, 2, 1, 1]
    x, logits = random_batch()
    assert_right(case, through(layers, x, logits), x, logits, weights)


@pytest.mark.parametrize("ranks", [2, 4])
def test_shards_that_cut_fp8_blocks_sum_to_the_layer(ranks):
    case = CASES["fp8 blocks"]._replace(input_format="plain")
    tensors, weights = checkpoint_of(case, inter=384)
    layers = [make_layer(case.config, rank=rank, ranks=ranks, intermediate_size=384) for rank in range(ranks)]
    x, logits = random_batch()
    assert_right(case, through([load(layer, tensors) for layer in layers], x, logits), x, logits, weights)


def test_asymmetric_gptq_loads_through_moe_wna16():
    from vllm.model_executor.layers.quantization.moe_wna16 import MoeWNA16Config

    def matrix(shape):
        """vLLM adds 1 to each stored zero point by itself, so none here is 0."""
        codes, zeros, scales, _ = layouts.integers(shape, 4, 64, symmetric=False)
        zeros = zeros.clamp(min=1)
        tensors = {
            "qweight": layouts.words(codes, 4).T,
            "qzeros": layouts.words(zeros.T - 1, 4),
            "scales": scales.T,
        }
        spread = partial(layouts.spread, shape=shape, block=(1, 64))
        return tensors, (codes - spread(zeros)) * spread(scales)

    case = Case(MoeWNA16Config.from_config(gptq(4, 64, symmetric=False)), matrix, "MoeWNA16Method", "int4")
    tensors, weights = checkpoint_of(case)
    x, logits = random_batch()
    assert_right(case, run(load(make_layer(case.config), tensors), x, logits), x, logits, weights)


@pytest.mark.parametrize("name", ["fp8 blocks", "mxfp4", "gptq", "awq"])
def test_fp16_inputs(name):
    case = CASES[name]
    tensors, weights = checkpoint_of(case)
    x, logits = random_batch(dtype=torch.float16)
    y = run(load(make_layer(case.config, dtype=torch.float16), tensors), x, logits)
    assert y.dtype == torch.float16
    assert_right(case, y, x, logits, weights)


@each_case
def test_the_load_balancer_can_move_experts(case):
    tensors, weights = checkpoint_of(case)
    layer = load(make_layer(case.config), tensors)
    for rows in layer.get_expert_weights():
        rows.view(torch.uint8).copy_(rows.view(torch.uint8).roll(1, 0))
    x, logits = random_batch()
    assert_right(case, run(layer, x, logits), x, logits, [weight.roll(1, 0) for weight in weights])


@pytest.mark.parametrize("name", ["bf16", "fp8 blocks", "modelopt nvfp4", "compressed int4", "gptq"])
def test_a_reload_puts_new_weights_at_the_old_addresses(name):
    from vllm.model_executor.model_loader import reload

    case = CASES[name]
    layer = make_layer(case.config)
    with torch.device(DEVICE):
        reload.record_metadata_for_reloading(layer)
    load(layer, checkpoint_of(case)[0])
    addresses = [parameter.data_ptr() for parameter in layer.parameters()]

    tensors, weights = checkpoint_of(case)
    reload.initialize_layerwise_reload(layer)
    list(layer.load_weights(tensors.items()))
    reload.finalize_layerwise_processing(layer, None)
    assert [parameter.data_ptr() for parameter in layer.parameters()] == addresses
    x, logits = random_batch()
    assert_right(case, run(layer, x, logits), x, logits, weights)


@each_case
def test_dummy_weights_run(case):
    from vllm.model_executor.model_loader.weight_utils import initialize_single_dummy_weight

    layer = make_layer(case.config)
    for name, parameter in layer.named_parameters():
        initialize_single_dummy_weight(parameter, name=name)
    x, logits = random_batch()
    assert run(load(layer, {}), x, logits).isfinite().all()


@pytest.mark.gpu
@pytest.mark.parametrize("placement", ["linear", "round_robin"])
@each_case
def test_cuda_graphs_replay_with_an_expert_map(case, placement, config):
    config.parallel_config.enable_expert_parallel = True
    config.parallel_config.expert_placement_strategy = placement
    tensors, weights = checkpoint_of(case)
    layers = [
        load(make_layer(case.config, rank=rank, ranks=2, num_expert_group=2), tensors) for rank in range(2)
    ]
    assert layers[1].expert_map[1].item() == (0 if placement == "round_robin" else -1)
    # As in vLLM, the graphs share one pool, and the largest is captured first.
    pool, captured = torch.cuda.graph_pool_handle(), []
    for tokens in (300, 3):
        graph, (x, logits) = torch.cuda.CUDAGraph(), random_batch(tokens)
        with torch.cuda.graph(graph, pool):
            captured.append((graph, x, logits, through(layers, x, logits)))
    for graph, x, logits, y in captured * 2:
        x.normal_()
        logits.normal_()
        graph.replay()
        assert_right(case, y, x, logits, weights)


@pytest.mark.gpu
@each_case
def test_a_call_never_waits_for_the_gpu(case):
    layer = load(make_layer(case.config), checkpoint_of(case)[0])
    x, logits = random_batch(100)
    run(layer, x, logits)
    torch.cuda._sleep(200_000_000)
    busy = torch.cuda.current_stream().record_event()
    run(layer, x, logits)
    assert not busy.query()
