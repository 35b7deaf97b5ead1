"""A run's results, in the form that `moekit compare` reads. docs/train-bench.md lists the keys."""

import math
import platform
import statistics
from datetime import datetime, timezone
from typing import Any

import torch
import transformers

import moekit
from moekit.train_bench._job import Job
from moekit.train_bench._layout import Layout
from moekit.train_bench._ranks import Ranks
from moekit.train_bench._steps import Step, memory_bytes

FORMAT_VERSION = 1


def results_of(
    job: Job, layout: Layout, ranks: Ranks, steps: list[Step], peak_memory_bytes: int
) -> dict[str, Any]:
    recipe, config, counts = job.recipe, job.config, job.count()
    router = "balanced" if recipe.balanced_router else "real"
    return {
        "format_version": FORMAT_VERSION,
        "complete": len(steps) == recipe.steps,
        "environment": _environment(ranks.device),
        "shape": {
            **dict.fromkeys(("description", "workload"), job.workload),
            "recipe": recipe.path.stem,
            "model_type": counts["model_type"],
            "layers": len(config.layers),
            "experts": config.experts,
            "top_k": config.top_k,
            **{key: counts[key] for key in ("total_params", "active_params", "trainable_params")},
            "global_batch": recipe.global_batch,
            "seq_len": recipe.seq_len,
            "packed": recipe.packed,
            "lora_rank": recipe.lora.rank if recipe.lora else None,
        },
        "method": {
            "devices": ranks.size,
            "parallelism": None if layout.is_replicated else layout.description,
            "local_batch": recipe.local_batch,
            "routing": router,
            "attention": job.attention,
            "checkpointing": recipe.checkpointing,
            "fp32_loss": recipe.fp32_loss,
            "optimizer": recipe.optimizer.name,
            "warmup_steps": recipe.warmup_steps,
            "seed": recipe.seed,
        },
        "results": [_row(job, ranks, steps) | {"peak_memory_bytes": peak_memory_bytes}],
    }


def summary_of(row: dict[str, Any]) -> str:
    return (
        f"experts      {row['kernel']}\n"
        f"step time    {row['step_seconds']:.4f} s, the mean of {row['replays']}\n"
        f"tokens/s     {row['tokens_per_s']:,.0f}, or {row['tokens_per_s_per_device']:,.0f} a device\n"
        f"TFLOP/s      {row['tflops']:.4g} a device\n"
        f"MFU          {100 * row['mfu']:.3g}% of a peak of {row['peak_tflops']:g} TFLOP/s\n"
        f"peak memory  {row['peak_memory_bytes'] / 2**30:.2f} GiB"
    )


def _row(job: Job, ranks: Ranks, steps: list[Step]) -> dict[str, Any]:
    recipe = job.recipe
    kernel = job.experts_implementation if job.config.experts else "none"
    row: dict[str, Any] = {
        "tokens": recipe.global_batch * recipe.seq_len,
        "tactic": "training step",
        "status": "ok",
        "reason": None,
        "kernel": f"moekit {ranks.first(moekit.last_kernel())}" if kernel == "moekit" else kernel,
        "format": recipe.dtype,
        "losses": [step.loss if math.isfinite(step.loss) else None for step in steps],
    }
    if None in row["losses"]:
        return row | {"status": "failed", "reason": f"the loss of step {len(steps)} is {steps[-1].loss}"}
    timed = steps[recipe.warmup_steps :]
    seconds = [step.seconds for step in timed]
    counts = job.count(
        lengths=[length for step in timed for length in step.lengths],
        step_time=sum(seconds),
        devices=ranks.size,
        peak_tflops=recipe.peak_tflops,
    )
    median = statistics.median(seconds)
    quartiles = statistics.quantiles(seconds, method="inclusive") if len(seconds) > 1 else None
    return row | {
        "time_us": median * 1e6,
        "spread": (quartiles[2] - quartiles[0]) / median if quartiles else None,
        "replays": len(timed),
        "step_seconds": statistics.fmean(seconds),
        "flops": counts["train_flops"] // len(timed),
        "tokens_per_s": counts["tokens_per_s"],
        "tokens_per_s_per_device": counts["tokens_per_s"] / ranks.size,
        "tflops": counts["tflops_per_device"],
        "peak_tflops": recipe.peak_tflops,
        "mfu": counts["mfu"],
    }


def _environment(device: torch.device) -> dict[str, Any]:
    on_gpu = device.type == "cuda"
    return {
        "moekit": moekit.__version__,
        "torch": torch.__version__,
        "transformers": transformers.__version__,
        "date": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "device": device.type,
        "device_name": torch.cuda.get_device_name(device) if on_gpu else f"{platform.machine()} CPU",
        "threads": None if on_gpu else torch.get_num_threads(),
        "memory_bytes": memory_bytes(device),
    }
