"""Parameters, FLOPs and MFU of a whole model."""

import json
import operator
import os
from collections.abc import Iterable, Mapping
from typing import Any, SupportsIndex

from moekit import _core

_DEFAULT_LENGTH = 4096


def flops(
    config: Any,
    seq_len: int | None = None,
    batch: int = 1,
    *,
    lengths: Iterable[SupportsIndex] | None = None,
    mtp: bool = False,
    lora_rank: int | None = None,
    moe_rank_scaling: bool = False,
    lora_targets: Iterable[str] | None = None,
    step_time: float | None = None,
    devices: int = 1,
    gpu: str = "h100",
    peak_tflops: float | None = None,
) -> dict[str, Any]:
    """Counts one training step, and returns what `moekit flops --json` writes, with exact integers.

    Args:
        config: The path of a config.json or of its folder, its content as a dict, or a transformers config.
        seq_len: The tokens of a row; 4096 by default.
        batch: The rows of a step, over all devices.
        lengths: The documents of a packed row, in place of `seq_len`.
        mtp: The totals include the multi-token prediction layers that the config declares.
        lora_rank: Counts a LoRA run, in which every weight is frozen.
        moe_rank_scaling: The routed experts' rank is `lora_rank` over top-k, rounded down.
        lora_targets: The modules with adapters, such as "q_proj" and "experts"; by default all.
        step_time: In seconds. Adds `tokens_per_s`, `tflops_per_device` and `mfu` for `devices` devices.
        gpu: Whose dense bf16 peak MFU is a fraction of, unless `peak_tflops` gives it.
    """
    if seq_len is not None and lengths is not None:
        raise ValueError("flops: give seq_len or lengths, not both")
    if lora_rank is None and (moe_rank_scaling or lora_targets is not None):
        raise ValueError("flops: moe_rank_scaling and lora_targets need lora_rank")
    targets = [lora_targets] if isinstance(lora_targets, str) else list(lora_targets or ())
    if lora_targets is not None and not targets:
        raise ValueError("flops: lora_targets is empty")
    if lengths is None:
        lengths = [_DEFAULT_LENGTH if seq_len is None else seq_len]
    text = _core.flops(
        *_source(config),
        [_int64("a sequence length", length) for length in lengths],
        _int64("batch", batch),
        mtp,
        None if lora_rank is None else _int64("lora_rank", lora_rank),
        moe_rank_scaling,
        targets,
        step_time,
        _int64("devices", devices),
        gpu,
        peak_tflops,
    )
    counts: dict[str, Any] = json.loads(text)
    return counts


def _source(config: Any) -> tuple[str, str | None]:
    if isinstance(config, str | os.PathLike):
        return os.fspath(config), None
    fields = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(fields, Mapping):
        raise TypeError(f"flops: config must be a path, a dict or a config, got {type(config).__name__}")
    return "config", json.dumps(dict(fields), default=str)


def _int64(name: str, value: SupportsIndex) -> int:
    if not hasattr(value, "__index__"):
        raise TypeError(f"flops: {name} must be an integer, got {value!r}")
    if abs(number := operator.index(value)) >= 2**63:
        raise ValueError(f"flops: {name} is out of range: {number}")
    return number
