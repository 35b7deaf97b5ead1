"""`moekit run` on quantised checkpoints written from the layouts' descriptions."""

import json
import os
import resource
import subprocess
import zlib
from functools import partial

import pytest
import torch

import quantized_layouts as layouts
from quantized_support import BLOCK, Layer, formats_in, run
from run_support import PROGRAM, worst_row_error

E8M0 = torch.float8_e8m0fnu
FIRST = f"{BLOCK}experts.0.gate_proj"
LATER = f"{BLOCK}experts.2.down_proj"


def fp8(**settings):
    return {"quant_method": "fp8", "activation_scheme": "dynamic", **settings}


def group(kind, bits, strategy, **settings):
    return {"type": kind, "num_bits": bits, "strategy": strategy, "symmetric": True, **settings}


def compressed(storage, weights, inputs=None, **settings):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights, "input_activations": inputs}}
    return {"quant_method": "compressed-tensors", "format": storage, "config_groups": groups, **settings}


def packed(bits, size=None, **settings):
    weights = group("int", bits, "group" if size else "channel", group_size=size, **settings)
    return compressed("pack-quantized", weights)


def modelopt(algorithm, **settings):
    return {"quant_method": "modelopt", "quant_algo": algorithm, **settings}


def gptq(**settings):
    return {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": True, **settings}


def quark(**weight):
    return {"quant_method": "quark", "global_quant_config": {"weight": weight}}


BLOCKS = fp8(weight_block_size=[128, 128])
fp8_blocks = partial(layouts.fp8, block=(128, 128), name="weight_scale_inv")
fp8_rows = partial(layouts.fp8, block=(1, 0))
mxfp8 = partial(layouts.fp8, block=(1, 32), scale_type=torch.uint8)
mxfp4_weight = partial(layouts.mxfp4, names=("weight", "weight_scale"))
PER_TOKEN = group("float", 8, "token", dynamic=True)
NVFP4 = group("float", 4, "tensor_group", group_size=16)

# The layout, the config, and the formats of the weights and the inputs.
CASES = {
    "fp8-blocks": (fp8_blocks, BLOCKS, "fp8", "fp8_block"),
    "fp8-ue8m0": (
        partial(fp8_blocks, name="scale", scale_type=E8M0),
        BLOCKS | {"scale_fmt": "ue8m0"},
        "fp8",
        "fp8_block_e8m0",
    ),
    "fp8-tensor": (
        partial(layouts.fp8, scale_shape=lambda *_: (), scale_type=torch.bfloat16),
        fp8(),
        "fp8_tensor",
        "fp8_token",
    ),
    "fp8-channel": (fp8_rows, fp8(), "fp8_channel", "fp8_token"),
    "fp8-fp4-experts": (
        partial(layouts.mxfp4, names=("weight", "scale"), types=(torch.int8, E8M0)),
        BLOCKS | {"scale_fmt": "ue8m0"},
        "mxfp4",
        "fp8_block_e8m0",
    ),
    "mxfp8": (
        partial(mxfp8, name="weight_scale_inv"),
        fp8(quant_method="mxfp8", weight_block_size=[1, 32]),
        "mxfp8",
        "mxfp8",
    ),
    "ct-fp8-channel": (
        fp8_rows,
        compressed("float-quantized", group("float", 8, "channel"), PER_TOKEN),
        "fp8_channel",
        "fp8_token",
    ),
    "ct-fp8-blocks": (
        partial(layouts.fp8, block=(64, 32)),
        compressed("float-quantized", group("float", 8, "block", block_structure=[64, 32])),
        "fp8",
        "plain",
    ),
    "ct-mxfp8": (
        mxfp8,
        compressed("mxfp8-quantized", group("float", 8, "group", group_size=32)),
        "mxfp8",
        "plain",
    ),
    "ct-mxfp4": (
        layouts.mxfp4,
        compressed("mxfp4-pack-quantized", *[group("float", 4, "group", group_size=32)] * 2),
        "mxfp4",
        "mxfp4",
    ),
    "ct-nvfp4": (
        partial(layouts.nvfp4, divides=True),
        compressed("nvfp4-pack-quantized", NVFP4),
        "nvfp4",
        "plain",
    ),
    "ct-int8": (
        layouts.signed_bytes,
        compressed("int-quantized", group("int", 8, "channel")),
        "int8",
        "plain",
    ),
    "ct-int8-tensor": (
        partial(layouts.signed_bytes, per_tensor=True),
        compressed("int-quantized", group("int", 8, "tensor")),
        "int8",
        "plain",
    ),
    "ct-int4-in-bytes": (
        partial(layouts.signed_bytes, bits=4, group=32),
        compressed("int-quantized", group("int", 4, "group", group_size=32), PER_TOKEN),
        "int4",
        "fp8_token",
    ),
    "ct-int8-packed": (partial(layouts.pack_quantized, bits=8, group=64), packed(8, 64), "int8", "plain"),
    "ct-int4-channel": (layouts.pack_quantized, packed(4), "int4", "plain"),
    "ct-int4-zero-points": (
        partial(layouts.pack_quantized, group=32, symmetric=False),
        packed(4, 32, symmetric=False),
        "int4",
        "plain",
    ),
    "modelopt-channel": (
        partial(fp8_rows, scale_shape=lambda rows, _: (rows,)),
        modelopt("FP8_PER_CHANNEL_PER_TOKEN"),
        "fp8_channel",
        "fp8_token",
    ),
    "modelopt-blocks": (
        partial(layouts.fp8, block=(128, 128), scale_shape=lambda rows, columns: (rows, 1, columns, 1)),
        modelopt("FP8_PB_WO"),
        "fp8",
        "plain",
    ),
    "modelopt-nvfp4": (layouts.nvfp4, modelopt("W4A16_NVFP4"), "nvfp4", "plain"),
    "modelopt-int4": (layouts.modelopt_int4, modelopt("W4A16_AWQ", group_size=32), "int4", "plain"),
    "gptq": (partial(layouts.gptq, group=64), gptq(), "int4", "plain"),
    "gptq-channel": (layouts.gptq, gptq(group_size=-1), "int4", "plain"),
    "gptq-zero-points": (partial(layouts.gptq, group=64, symmetric=False), gptq(sym=False), "int4", "plain"),
    "gptq-v2": (
        partial(layouts.gptq, group=64, symmetric=False, version=2),
        gptq(sym=False, checkpoint_format="gptq_v2"),
        "int4",
        "plain",
    ),
    "gptq-8-bit": (partial(layouts.gptq, bits=8, group=64), gptq(bits=8), "int8", "plain"),
    "awq": (
        layouts.awq,
        {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM"},
        "int4",
        "plain",
    ),
    "quark-mxfp4": (mxfp4_weight, quark(dtype="fp4", qscheme="per_group", group_size=32), "mxfp4", "plain"),
    "quark-fp8": (layouts.fp8, quark(dtype="fp8_e4m3", qscheme="per_tensor"), "fp8_tensor", "plain"),
}


def stored_as(layout, part="", layer=None):
    """Replaces the MLPs' matrices whose names contain `part`."""
    layer = layer or Layer()
    for module, shape in layer.shapes.items():
        if part in module:
            layer.store(module, *layout(shape))
    return layer


def input_seed(module):
    """Gate and up have the same."""
    return zlib.crc32(module.replace("up_proj", "gate_proj").encode())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@pytest.mark.parametrize("case", CASES)
def test_each_layout_gives_its_weights(case, dtype, device, tmp_path):
    layout, settings, weights, inputs = CASES[case]
    layer = stored_as(layout, layer=Layer(dtype=dtype))
    layer.save(tmp_path, settings)
    printed = layer.check(tmp_path, "--input-format", "plain", device=device)
    assert formats_in(printed) == {"experts": (weights, "plain"), "shared": (weights, "plain")}
    printed, _ = run(tmp_path, 0, layer.x, device=device)
    assert formats_in(printed) == {"experts": (weights, inputs), "shared": (weights, inputs)}
    assert "note" not in printed.split()


def test_the_helpers_pack_the_known_words():
    assert layouts.words(torch.arange(8)[None], 4).item() == 0x76543210
    assert layouts.words(torch.arange(8)[None], 4, [0, 2, 4, 6, 1, 3, 5, 7]).item() == 0x75316420
    assert layouts.gptq((8, 8))[0]["qzeros"].item() == 0x77777777


@pytest.mark.parametrize("options", [(), ("--format", "fp32")], ids=["quantised", "dequantised"])
@pytest.mark.parametrize(
    ("layout", "settings"),
    [
        (partial(layouts.gptq, symmetric=False), gptq(sym=False, desc_act=True)),
        (partial(layouts.gptq, bits=8), gptq(bits=8, desc_act=True)),
        (partial(layouts.pack_quantized, symmetric=False), packed(4, 64, symmetric=False, actorder="group")),
    ],
    ids=["gptq", "gptq-8-bit", "ct"],
)
def test_activation_order(layout, settings, options, device, tmp_path):
    layer = Layer()
    for module, shape in layer.shapes.items():
        # The first expert's inputs happen to be in order.
        layer.store(
            module,
            *layout(
                shape, group=64, order_seed=None if ".0." in module[len(BLOCK) :] else input_seed(module)
            ),
        )
    layer.save(tmp_path, settings)
    layer.check(tmp_path, *options, device=device)


@pytest.mark.parametrize("algorithm", ["W4A16_AWQ", "W4A8_AWQ"])
def test_pre_quant_scale_from_modelopts_own_file(algorithm, device, tmp_path):
    layer = Layer()
    for module, shape in layer.shapes.items():
        tensors, weight = layouts.modelopt_int4(shape)
        factors = torch.ones(shape[1])
        if "experts.0." not in module:
            generator = torch.Generator().manual_seed(input_seed(module))
            factors = tensors["pre_quant_scale"] = factors.uniform_(0.3, 2, generator=generator)
        if algorithm == "W4A8_AWQ":
            tensors |= {"input_scale": torch.tensor(0.004), "weight_scale_2": torch.tensor(0.01)}
            layer.store(
                module, tensors, weight, lambda x, factors=factors: layouts.as_fp8(x * factors, 0.004)
            )
        else:
            layer.store(module, tensors, weight * factors)
    layer.save(tmp_path)
    settings = {"quantization": {"quant_algo": algorithm, "group_size": 32}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(settings))
    inputs = "fp8_static" if algorithm == "W4A8_AWQ" else "plain"
    assert formats_in(layer.check(tmp_path, device=device))["experts"] == ("int4", inputs)


@pytest.mark.parametrize(
    ("layout", "settings", "name", "inputs"),
    [
        (layouts.fp8, fp8(activation_scheme="static"), "activation_scale", "fp8_static"),
        (layouts.fp8, modelopt("FP8"), "input_scale", "fp8_static"),
        (layouts.nvfp4, modelopt("NVFP4"), "input_scale", "nvfp4"),
        (
            partial(layouts.nvfp4, divides=True),
            compressed("nvfp4-pack-quantized", NVFP4, NVFP4),
            "input_global_scale",
            "nvfp4",
        ),
    ],
    ids=["fp8", "modelopt-fp8", "modelopt-nvfp4", "ct-nvfp4"],
)
def test_each_expert_has_its_own_static_input_scales(layout, settings, name, inputs, device, tmp_path):
    layer = Layer()
    quantize, largest = (layouts.as_nvfp4, 448 * 6) if inputs == "nvfp4" else (layouts.as_fp8, 448)
    for module, shape in layer.shapes.items():
        tensors, weight = layout(shape)
        # Small enough to saturate, so that another scale gives another result.
        scale = torch.tensor((0.5 + input_seed(module) % 97 / 97) / largest)
        tensors[name] = 1 / scale if name == "input_global_scale" else scale
        layer.store(module, tensors, weight, partial(quantize, scale=scale))
    layer.save(tmp_path, settings)
    assert formats_in(layer.check(tmp_path, device=device))["experts"][1] == inputs


def test_gate_and_up_take_the_larger_input_scale(tmp_path):
    layer = Layer()
    for module, shape in layer.shapes.items():
        tensors, weight = layouts.fp8(shape)
        tensors["input_scale"] = torch.tensor(0.001 if "gate_proj" in module else 0.004)
        layer.store(module, tensors, weight, partial(layouts.as_fp8, scale=0.004))
    layer.save(tmp_path, modelopt("FP8"))
    assert "have different input scales, and take the larger" in layer.check(tmp_path)


def test_int8_activations_stay_plain_with_a_note(tmp_path):
    layer = stored_as(layouts.signed_bytes)
    inputs = group("int", 8, "token", dynamic=True)
    layer.save(tmp_path, compressed("int-quantized", group("int", 8, "channel"), inputs))
    assert "stay unquantised: the checkpoint asks for 8-bit int by token" in layer.check(tmp_path)


@pytest.mark.parametrize(
    ("part", "routed", "shared"),
    [(".experts.", "int4", "bf16"), ("shared", "bf16", "int4"), ("none", "bf16", "bf16")],
)
def test_modules_left_unquantised(part, routed, shared, device, tmp_path):
    layer = stored_as(partial(layouts.gptq, group=64), part, Layer(dtype=torch.bfloat16))
    layer.save(tmp_path, gptq())
    printed = layer.check(tmp_path, device=device)
    assert formats_in(printed) == {"experts": (routed, "plain"), "shared": (shared, "plain")}


def by_target(routed, shared):
    groups = {
        "group_0": {"targets": ["Linear"], "weights": routed},
        "group_1": {"targets": [r"re:.*\.shared_expert\.\w+_proj$"], "weights": shared},
    }
    return {"quant_method": "compressed-tensors", "format": "mixed-precision", "config_groups": groups}


def by_module(routed, shared):
    modules = {f"{BLOCK}shared_expert.{name}_proj": {"quant_algo": shared} for name in ("gate", "up", "down")}
    return modelopt("MIXED_PRECISION", quantized_layers=modules | {f"{BLOCK}experts": {"quant_algo": routed}})


@pytest.mark.parametrize(
    ("routed", "shared", "settings", "formats"),
    [
        (
            layouts.pack_quantized,
            partial(layouts.pack_quantized, bits=8),
            by_target(group("int", 4, "channel"), group("int", 8, "channel")),
            ("int4", "int8"),
        ),
        (layouts.nvfp4, layouts.signed_bytes, by_module("W4A16_NVFP4", "W8A16"), ("nvfp4", "int8")),
        (mxfp4_weight, fp8_blocks, BLOCKS | {"expert_dtype": "fp4"}, ("mxfp4", "fp8")),
        (
            partial(layouts.gptq, group=64),
            partial(layouts.gptq, bits=8, group=32),
            gptq(dynamic={r"+:.*shared_expert\..*": {"bits": 8, "group_size": 32}}),
            ("int4", "int8"),
        ),
    ],
    ids=["ct", "modelopt", "fp8", "gptq"],
)
def test_a_shared_expert_in_another_format(routed, shared, settings, formats, device, tmp_path):
    layer = stored_as(shared, "shared", stored_as(routed))
    layer.save(tmp_path, settings)
    found = formats_in(layer.check(tmp_path, "--input-format", "plain", device=device))
    assert (found["experts"][0], found["shared"][0]) == formats


def test_a_shared_expert_of_mixed_formats_is_dequantised(device, tmp_path):
    layer = stored_as(layouts.nvfp4, "shared_expert.down", stored_as(layouts.nvfp4, ".experts."))
    layer.save(tmp_path, modelopt("W4A16_NVFP4"))
    printed = layer.check(tmp_path, device=device)
    assert "the shared expert converted to fp32 at load, as" in printed
    assert formats_in(printed)["experts"][0] == "nvfp4"


def test_a_quantised_router_is_dequantised(device, tmp_path):
    layer = stored_as(layouts.pack_quantized)
    layer.store(f"{BLOCK}gate", *layouts.pack_quantized((4, 256)))
    layer.store(f"{BLOCK}shared_expert_gate", *layouts.pack_quantized((1, 256)))
    layer.save(tmp_path, packed(4))
    printed = layer.check(tmp_path, device=device)
    assert "the router dequantised to fp32 at load, from int4" in printed
    assert "the shared expert's gate dequantised" in printed


# Rounding to b bits of precision leaves an error of about 2^-b in each of the three products.
@pytest.mark.parametrize(
    ("name", "bits"),
    [
        ("fp16", 11),
        ("bf16", 8),
        ("int8", 7),
        *[(name, 4) for name in ("fp8", "fp8_tensor", "fp8_channel", "mxfp8")],
        *[(name, 2.5) for name in ("mxfp4", "nvfp4", "int4")],
    ],
)
def test_format_quantises_a_plain_checkpoint(name, bits, device, tmp_path):
    layer = Layer()
    layer.x = layer.x.bfloat16().float()
    layer.save(tmp_path)
    printed, y = run(tmp_path, 0, layer.x, "--format", name, device=device)
    assert formats_in(printed) == {"experts": (name, "plain"), "shared": (name, "plain")}
    assert f"to {name} at load, from fp32" in printed
    assert 2**-bits / 4 < worst_row_error(y, layer.output()) < 2**-bits * 3


def test_input_format_overrides_the_checkpoints(device, tmp_path):
    layer = Layer()
    for module, shape in layer.shapes.items():
        per_token = lambda x: layouts.as_fp8(x, x.abs().amax(1, keepdim=True) / 448)  # noqa: E731
        layer.store(module, *fp8_blocks(shape), per_token)
    layer.save(tmp_path, BLOCKS)
    printed = layer.check(tmp_path, "--input-format", "fp8_token", device=device)
    assert formats_in(printed) == {"experts": ("fp8", "fp8_token"), "shared": ("fp8", "fp8_token")}


@pytest.mark.parametrize(
    ("case", "options", "message"),
    [
        ("fp8-blocks", ["--format", "int4"], "has quantised them to fp8 already"),
        ("fp8-blocks", ["--format", "fp6"], "unknown weight format 'fp6'"),
        ("fp8-blocks", ["--input-format", "nvfp4"], "nvfp4 does not go with fp8 weights"),
        ("fp8-blocks", ["--input-format", "fp8_static"], f"has no tensor '{FIRST}.input_scale'"),
        (None, ["--input-format", "fp8_token"], "fp8_token does not go with fp32 weights"),
        (None, ["--format", "nvfp4", "--input-format", "nvfp4"], f"has no tensor '{FIRST}.input_scale'"),
    ],
)
def test_options_that_do_not_fit_are_refused(case, options, message, tmp_path):
    layer = stored_as(CASES[case][0]) if case else Layer()
    layer.save(tmp_path, CASES[case][1] if case else None)
    assert message in layer.refusal(tmp_path, *options)


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"bits": 4}, "an unnamed scheme"),
        (gptq(bits=3), "3-bit gptq"),
        (gptq(checkpoint_format="marlin"), "gptq (marlin)"),
        ({"quant_method": "awq", "version": "gemv"}, "4-bit awq (gemv)"),
        (fp8(fmt="e5m2"), "fp8 (e5m2)"),
        (modelopt("NVFP4_SVD"), "modelopt (NVFP4_SVD)"),
        (quark(dtype="int4", qscheme="per_group"), "quark (int4 per_group)"),
        (compressed("marlin-24", group("int", 4, "channel")), "compressed-tensors (marlin-24)"),
        (
            compressed("float-quantized", group("float", 6, "channel")),
            "compressed-tensors (6-bit float by channel)",
        ),
        (
            packed(4) | {"sparsity_config": {"format": "sparse-bitmask"}},
            "compressed-tensors (sparse-bitmask)",
        ),
        (
            packed(4) | {"transform_config": {"config_groups": {"u": {}}}},
            "compressed-tensors (transform_config)",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unsupported_scheme_is_refused_by_name(settings, name, tmp_path):
    for layer in (stored_as(layouts.gptq), Layer()):
        layer.save(tmp_path, settings)
        assert f"config.json: weights quantised with {name} cannot be read" in layer.refusal(tmp_path)


def as_bytes(tensor):
    return tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor


@pytest.mark.parametrize("case", CASES)
def test_each_missing_or_misshapen_tensor_is_named(case, tmp_path):
    layout, settings, _, _ = CASES[case]
    layer = stored_as(layout)
    whole = layer.tensors
    optional = (".bias", ".weight_shape")
    for name in [name for name in whole if name.startswith(LATER) and not name.endswith(optional)]:
        tensor = whole[name]
        layer.tensors = whole | {name: torch.stack([as_bytes(tensor)] * 3).view(tensor.dtype)}
        layer.save(tmp_path, settings)
        assert f"model.safetensors: tensor '{name}' is [3" in layer.refusal(tmp_path)
        if not name.endswith("g_idx"):
            del layer.tensors[name]
            layer.save(tmp_path, settings)
            message = layer.refusal(tmp_path)
            assert f"model.safetensors: has no tensor '{LATER}." in message
            assert name.rsplit(".", 1)[1] in message or name.endswith(("qweight", "weight_packed"))


def with_first(value):
    def change(tensor):
        changed = tensor.clone().contiguous()
        as_bytes(changed).view(-1)[0] = value
        return changed

    return change


@pytest.mark.parametrize(
    ("case", "name", "change", "message"),
    [
        ("fp8-blocks", "weight_scale_inv", with_first(float("nan")), "holds the scale nan"),
        ("fp8-blocks", "weight", lambda values: values.bfloat16(), "is BF16, yet has the scales"),
        ("fp8-blocks", "weight", lambda values: values.view(torch.float8_e5m2), "is F8_E5M2"),
        ("ct-mxfp4", "weight_scale", with_first(255), "holds the scale nan"),
        ("ct-nvfp4", "weight_scale", with_first(0x7F), "holds the scale nan"),
        ("ct-nvfp4", "weight_global_scale", with_first(0), "holds the scale 0"),
        ("ct-int4-in-bytes", "weight", with_first(8), "holds 8, which needs over 4 bits"),
        ("gptq", "scales", with_first(float("inf")), "holds the scale inf"),
        ("gptq", "scales", lambda scales: scales.float(), "is fp32, but the scales of"),
        ("gptq", "qzeros", lambda words: words + 1, "gives the zero point 9 in place of 8"),
        ("gptq", "g_idx", with_first(1), "must number the groups from 0, and give each 64 inputs"),
        ("gptq", "bias", with_first(1), "should not exist"),
    ],
)
def test_damaged_values_are_named(case, name, change, message, tmp_path):
    layout, settings, _, _ = CASES[case]
    layer = stored_as(layout)
    layer.tensors[f"{LATER}.{name}"] = change(layer.tensors[f"{LATER}.{name}"])
    layer.save(tmp_path, settings)
    assert f"model.safetensors: tensor '{LATER}.{name}' {message}" in layer.refusal(tmp_path)


@pytest.mark.parametrize("module", [FIRST, f"{BLOCK}experts.0.down_proj", LATER])
def test_routed_experts_of_mixed_formats_run_only_in_a_plain_one(module, tmp_path):
    layer = stored_as(layouts.nvfp4)
    layer.store_plain(module, torch.randn(layer.shapes[module]) / 16)
    layer.save(tmp_path, modelopt("W4A16_NVFP4"))
    message = layer.refusal(tmp_path)
    assert module in message
    assert "routed experts have one format" in message
    layer.check(tmp_path, "--format", "fp32")


def test_gate_and_up_in_different_orders_are_refused(tmp_path):
    layer = stored_as(partial(layouts.gptq, group=64))
    layer.store(FIRST, *layouts.gptq(layer.shapes[FIRST], group=64, order_seed=1))
    layer.save(tmp_path, gptq())
    assert f"has another g_idx than '{FIRST}.qweight'" in layer.refusal(tmp_path)


def test_loading_needs_little_more_than_the_packed_size(tmp_path):
    experts, hidden, inter = 128, 1024, 512
    layer = Layer(hidden, inter, dtype=torch.bfloat16)
    layer.config["num_experts"] = experts
    layer.store_plain(f"{BLOCK}gate", torch.randn(experts, hidden))
    for name, shape in {"gate": (inter, hidden), "up": (inter, hidden), "down": (hidden, inter)}.items():
        tensors, weight = layouts.gptq(shape, group=64)
        for expert in range(experts):
            layer.store(f"{BLOCK}experts.{expert}.{name}_proj", tensors, weight)
    layer.save(tmp_path, gptq())
    run(tmp_path, 0, layer.x[:1])
    # Half a byte for each weight, and two for each 64. The limit counts all memory but mapped files and code.
    limit = int(1.2 * experts * 3 * hidden * inter * (1 / 2 + 2 / 64))
    files = ["--input", tmp_path / "x.safetensors", "--output", tmp_path / "y.safetensors"]
    result = subprocess.run(
        [PROGRAM, "run", tmp_path, "--layer", "0", "--device", "cpu", *files],
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (limit, limit)),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
