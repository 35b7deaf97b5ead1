"""Runs the built program on checkpoints."""

import json
import os
import subprocess
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

PROGRAM = Path(os.environ.get("MOEKIT_PROGRAM", Path(__file__).parents[2] / "build" / "moekit")).resolve()
# For a row, relative to its norm.
ERROR_LIMITS = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}


def moekit(*arguments, timeout=60, **options):
    return subprocess.run(
        [PROGRAM, *map(str, arguments)], capture_output=True, text=True, timeout=timeout, **options
    )


def try_layer(folder, layer, inputs, *options, device="cpu"):
    """The finished process. Its output is the folder's y.safetensors."""
    source, target = folder / "x.safetensors", folder / "y.safetensors"
    save_file(inputs, source)
    return moekit(
        "run", folder, "--layer", layer, "--input", source, "--output", target, "--device", device, *options
    )


def run_layer(folder, layer, inputs, *options, device="cpu"):
    result = try_layer(folder, layer, inputs, *options, device=device)
    assert result.returncode == 0, result.stderr
    assert f"on {device}" in result.stdout
    return load_file(folder / "y.safetensors")["hidden_states"].clone()


def worst_row_error(actual, expected):
    assert actual.shape == expected.shape
    return ((actual.double() - expected).norm(dim=1) / expected.norm(dim=1)).max().item()


def edit_config(folder, **changes):
    """Replaces fields of the text model."""
    config = json.loads((folder / "config.json").read_text())
    config.get("text_config", config).update(changes)
    (folder / "config.json").write_text(json.dumps(config))


def edit_tensors(folder, change):
    """Replaces each tensor with `change(name, tensor)`, or drops it if that is None."""
    path = folder / "model.safetensors"
    changed = {name: change(name, tensor.clone()) for name, tensor in load_file(path).items()}
    save_file({name: tensor.contiguous() for name, tensor in changed.items() if tensor is not None}, path)
