"""Every kind of file is refused past the limits of docs/limits.md: within a second, and within 1 GB.

Where it can, a file passes its limit only at its end. The time is the processor's, not the clock's.
"""

import json
import os
import resource
import struct
import subprocess
import time
from pathlib import Path

import pytest
import torch

import moekit
from bench_support import QUICK, SMALL
from moekit.train_bench._recipe import read_recipe
from run_support import PROGRAM

SECONDS = 1
MEMORY = 10**9
MIB = 1 << 20

CONFIG = {
    "model_type": "qwen3_moe",
    "num_hidden_layers": 1,
    "num_experts": 1,
    "num_experts_per_tok": 1,
    "hidden_size": 1,
    "moe_intermediate_size": 1,
    "hidden_act": "silu",
}
WEIGHTS = {
    "model.layers.0.mlp.gate.weight": ("F32", [1, 1], 4),
    "model.layers.0.mlp.experts.gate_up_proj": ("F32", [1, 2, 1], 8),
    "model.layers.0.mlp.experts.down_proj": ("F32", [1, 1, 1], 4),
}
HEADER = (
    "format_version,device,experts,top_k,hidden,inter,format,activation,tokens,kernel1,kernel2,time_us,error"
)
ROW = "1,GPU,8,2,64,64,bf16,swiglu,1,a.b,a.b,5,0"


def text(make):
    return lambda path: path.write_text(make())


def holes(size, start=b"{"):
    def write(path):
        path.write_bytes(start)
        os.truncate(path, size)

    return write


def config(**changes):
    return text(lambda: json.dumps(CONFIG | changes))


def with_length(header):
    return struct.pack("<Q", len(header)) + header.encode()


def header(make):
    return lambda path: path.write_bytes(with_length(make()))


def tensors(entries):
    """From each name's type, shape and bytes. The values are zeros that take no room on disk."""
    fields, end = {}, 0
    for name, (dtype, shape, size) in entries.items():
        fields[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + size]}
        end += size
    start = with_length(json.dumps(fields))
    return holes(len(start) + end, start)


def too_deep(size):
    return '{"a": "' + "x" * (size - 200) + '", "b": ' + "[" * 65 + "]" * 65 + "}"


def too_many(size):
    return '{"a": {' + '"":0,' * (size // 5 - 10) + '"":0}}'


def json_cases(size, values):
    return {
        "size": (holes(size + 1), f"limit for this kind of file is {size}"),
        "far too large": (holes(1 << 36), f"limit for this kind of file is {size}"),
        "nesting": (text(lambda: too_deep(size)), "nested more than 64 deep"),
        "values": (text(lambda: too_many(32 * MIB)), f"more than {values} values"),
    }


CONFIGS = json_cases(32 * MIB, 1_000_000)
MODELS = {
    "layers": (config(num_hidden_layers=4097), "'num_hidden_layers' must be"),
    "listed layers": (
        text(lambda: json.dumps({"model_type": "nemotron_h", "layers_block_type": ["moe"] * 300_000})),
        "at most 4096 layers",
    ),
    "list": (text(lambda: json.dumps({"mlp_only_layers": [0] * 300_001})), "more than 300000 items"),
    "experts": (config(num_experts=4097), "must be an integer from 1 to 4096"),
    "width": (config(hidden_size=2**40), "'hidden_size' must be"),
    "expression": (
        config(quantization_config={"quant_method": "fp8", "ignore": ["re:" + "a" * 4097]}),
        "the limit is 4096",
    ),
    "repetitions": (
        config(quantization_config={"quant_method": "fp8", "ignore": ["re:(a{250}){250}"] * 1000}),
        "cannot read the regular expression",
    ),
}
SAFETENSORS = {
    "header size": (holes(200 * MIB, struct.pack("<Q", 100_000_001)), "the limit is 100000000"),
    "nesting": (header(lambda: too_deep(100_000_000)), "nested more than 64 deep"),
    "values": (header(lambda: too_many(32 * MIB)), "more than 4000000 values"),
    "dimensions": (tensors({"a": ("U8", [1] * 65, 1)}), "a list of more than 64 items"),
    "impossible shape": (tensors({"a": ("F32", [2**62, 2**62], 0)}), "impossibly large shape"),
    "huge shape": (tensors({"a": ("F32", [2**20, 2**20], 4)}), "does not fill exactly its bytes"),
}
CSVS = {
    "size": (holes(1 << 36), "larger than 64 MiB"),
    "rows": (text(lambda: HEADER + f"\n{ROW[:-1]}{'0' * 220}" * 250_000 + "\n"), "more than 250000 rows"),
    "columns": (text(lambda: HEADER + f"\n{ROW}" * 240_000 + "," * 256), "256 columns"),
    "fields": (text(lambda: HEADER + ("\n" + "," * 255) * 249_000), "10000000 fields"),
    "no header": (text(lambda: "a" * (64 * MIB)), "has no header"),
    "column name": (text(lambda: f"{HEADER},{'a' * 500_000}" + f"\n{ROW}" * 10_000), "longer than 256 bytes"),
    "huge shape": (text(lambda: f"{HEADER}\n{ROW.replace('64', '1e15')}"), "hidden must be a whole number"),
}
RESULTS = json_cases(64 * MIB, 4_000_000) | {
    "rows": (text(lambda: json.dumps({"results": [{"a": "x" * 3000}] * 20_001})), "more than 20000 items"),
}

RUN = ["run", ".", "--layer", "0", "--input", "x", "--output", "y", "--device", "cpu"]
BENCH = ["bench", *QUICK, "--device", "cpu"]
# The file's name, the command that reads it, and for each case what writes it and what the refusal says.
KINDS = {
    "config": ("config.json", RUN, CONFIGS | MODELS),
    "config for flops": ("config.json", ["flops", "config.json"], CONFIGS | {"layers": MODELS["layers"]}),
    "config of ModelOpt": ("hf_quant_config.json", RUN, CONFIGS),
    "preset": (
        "preset.json",
        [*BENCH, "--model", "preset.json"],
        CONFIGS | {"experts": (text(lambda: '{"experts": 1000000}'), "'experts' must be")},
    ),
    "index": ("model.safetensors.index.json", RUN, json_cases(256 * MIB, 4_000_000)),
    "checkpoint": ("model.safetensors", RUN, SAFETENSORS),
    "input": ("x", RUN, SAFETENSORS),
    "trace": (
        "trace",
        [*BENCH, *SMALL, "--trace", "trace"],
        SAFETENSORS
        | {
            "ids": (
                tensors({"trace_version": ("I32", [1], 4), "ids.0": ("I32", [2**27, 2], 2**30)}),
                "the limit for a trace is 268435456",
            )
        },
    ),
    "table": ("table.csv", ["tables", "check", "table.csv"], CSVS),
    "shapes": ("shapes.csv", ["tune", "--input", "shapes.csv", "--output", "y", "--device", "cpu"], CSVS),
    "results": ("run.json", ["report", "run.json", "--output", "y"], RESULTS),
    "results to compare": ("run.json", ["compare", "run.json", "run.json"], {"rows": RESULTS["rows"]}),
}


def children_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def refusal_of_program(folder, command):
    before = children_seconds()
    # Threads' stacks count against the cap, and a large machine would have many.
    process = subprocess.run(
        ["sh", "-c", f'ulimit -d {MEMORY // 1024} && exec "$@"', "sh", PROGRAM, *command],
        cwd=folder,
        env=os.environ | {"OMP_NUM_THREADS": "2"},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert process.returncode == 2, process.stderr
    assert children_seconds() - before < SECONDS
    assert not (folder / "y").exists()
    return process.stderr


@pytest.mark.parametrize(("kind", "case"), [(kind, case) for kind in KINDS for case in KINDS[kind][2]])
def test_the_program_refuses(kind, case, tmp_path):
    name, command, cases = KINDS[kind]
    write, cause = cases[case]
    config()(tmp_path / "config.json")
    if kind != "index":
        tensors(WEIGHTS)(tmp_path / "model.safetensors")
    write(tmp_path / name)
    message = refusal_of_program(tmp_path, command)
    (tmp_path / name).unlink()
    assert name in message
    assert cause in message


@pytest.mark.parametrize("quantization", [None, {"quant_method": "fp8"}])
def test_a_configs_sizes_allocate_nothing_that_the_checkpoint_lacks(quantization, tmp_path):
    sizes = {"num_experts": 4096, "moe_intermediate_size": 2**20}
    config(quantization_config=quantization, **sizes)(tmp_path / "config.json")
    weights = WEIGHTS | {"model.layers.0.mlp.gate.weight": ("F32", [4096, 1], 4 * 4096)}
    if quantization:
        weights["model.layers.0.mlp.experts.gate_up_proj"] = ("F8_E4M3", [1, 2, 1], 2)
        weights["model.layers.0.mlp.experts.gate_up_proj_scale"] = ("F32", [1], 4)
    tensors(weights)(tmp_path / "model.safetensors")
    assert "must be [4096, 2097152, 1]" in refusal_of_program(tmp_path, RUN)


def assert_refused_in_this_process(read, cause):
    """The cap is on top of what PyTorch has taken."""
    used = int(Path("/proc/self/status").read_text().split("VmData:")[1].split()[0]) * 1024
    limits = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (used + MEMORY, limits[1]))
    start = time.thread_time()
    try:
        with pytest.raises(ValueError, match=cause):
            read()
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, limits)
    assert time.thread_time() - start < SECONDS


def doubling(first, repeat):
    return f"a0: &a0 {first}\n" + "".join(
        f"a{n + 1}: &a{n + 1} {repeat.replace('@', f'*a{n}')}\n" for n in range(16)
    )


KEYS = "{" + ",".join(f"k{n}: 0" for n in range(2000)) + "}"
RECIPES = {
    "size": (holes(1 << 36), "65536 bytes"),
    "nesting": (text(lambda: f"a: {KEYS}\nb: " + "[" * 20_000), "32 levels"),
    "aliases": (text(lambda: "a: &a 1\nb: [" + "*a," * 33 + "]"), "32 aliases"),
    "items": (text(lambda: "a: [" + "0," * 32_000 + "]"), "10000 keys and values"),
    "keys": (text(lambda: "".join(f"{n:x}:\n" for n in range(10_000))), "10000 keys and values"),
    "lists of aliases": (text(lambda: doubling(KEYS, "[@, @]")), "10000 keys and values"),
    "merges": (text(lambda: doubling(KEYS, "{<<: [@, @]}")), "10000 keys and values"),
}
ADAPTER_CONFIGS = {
    "size": (holes(1 << 36), "larger than 16777216 bytes"),
    "nesting": (text(lambda: "[" * (16 * MIB)), "more than 500000 values"),
    "less nesting": (text(lambda: "[" * 400_000), "is not JSON"),
    "values": (text(lambda: "[" + "[]," * (5 * MIB) + "0]"), "more than 500000 values"),
}


@pytest.mark.parametrize("case", RECIPES)
def test_a_recipe_is_refused(case, tmp_path):
    write, cause = RECIPES[case]
    write(tmp_path / "recipe.yaml")
    assert_refused_in_this_process(lambda: read_recipe(tmp_path / "recipe.yaml"), cause)


@pytest.mark.parametrize("case", CONFIGS)
def test_a_config_is_refused_by_the_package(case, tmp_path):
    write, cause = CONFIGS[case]
    write(tmp_path / "config.json")
    assert_refused_in_this_process(lambda: moekit.flops(tmp_path), cause)


@pytest.mark.parametrize("case", ADAPTER_CONFIGS)
def test_an_adapters_config_is_refused(case, tmp_path):
    write, cause = ADAPTER_CONFIGS[case]
    write(tmp_path / "adapter_config.json")
    assert_refused_in_this_process(lambda: moekit.load_lora(torch.nn.Identity(), tmp_path), cause)


@pytest.mark.parametrize("case", ["header size", "impossible shape", "huge shape"])
def test_an_adapters_tensors_are_refused(case, tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 1, "lora_alpha": 1}')
    SAFETENSORS[case][0](tmp_path / "adapter_model.safetensors")
    assert_refused_in_this_process(lambda: moekit.load_lora(torch.nn.Identity(), tmp_path), "cannot read")
