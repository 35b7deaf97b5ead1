"""The two things that the benchmark does: plan a run, and time one."""

import argparse
import math
from collections.abc import Callable
from typing import Any

import torch

import moekit
from moekit.train_bench._arguments import planned_cluster
from moekit.train_bench._data import MockData
from moekit.train_bench._dry_run import plan, plan_lines
from moekit.train_bench._job import Job, prepare
from moekit.train_bench._layout import Layout, lay_out
from moekit.train_bench._model import LOSS_BUFFERS, TORCH_DTYPES
from moekit.train_bench._ranks import Ranks, join
from moekit.train_bench._recipe import Cluster, Recipe
from moekit.train_bench._results import results_of, summary_of
from moekit.train_bench._steps import Step, memory_bytes, peak_memory_bytes, train
from moekit.train_bench._text_config import TextConfig

Say = Callable[[str], None]
_CUT_DOWN = "cut it down with --layers, --experts, --local-batch or --tiny"


def dry_run(recipe: Recipe, config: TextConfig, options: argparse.Namespace, say: Say) -> dict[str, Any]:
    layout = lay_out(recipe, planned_cluster(recipe, options), config)
    job = prepare(recipe, config, torch.device("meta"), "eager", None)
    _introduce(job, say)
    planned = plan(recipe, config, layout, job.model)
    for line in plan_lines(planned):
        say(line)
    return {"description": job.workload, **planned}


def benchmark(recipe: Recipe, config: TextConfig, options: argparse.Namespace, say: Say) -> dict[str, Any]:
    with join(options.device, recipe.timeout_minutes) as ranks:
        layout = lay_out(recipe, Cluster(gpus=ranks.size), config)
        _require_room(recipe, config, ranks.device)
        steps: list[Step] = []
        try:
            job = prepare(recipe, config, ranks.device, options.experts_implementation, options.attention)
            _introduce(job, say)
            say(_method_of(job, ranks, layout))
            for step in train(job.model, recipe, MockData(recipe, config.fields["vocab_size"]), ranks):
                steps.append(step)
                warm_up = " (warm-up)" * (len(steps) <= recipe.warmup_steps)
                say(f"step {len(steps):>3}  loss {step.loss:.4f}  {step.seconds:.4f} s{warm_up}")
                if not math.isfinite(step.loss):
                    break
        except torch.OutOfMemoryError as error:
            raise ValueError(f"the run does not fit in the GPU's memory: {_CUT_DOWN}") from error
        results = results_of(job, ranks, steps, int(ranks.largest(peak_memory_bytes(ranks.device))))
    row = results["results"][0]
    say(f"\n{summary_of(row)}" if row["status"] == "ok" else f"\nFailed: {row['reason']}")
    return results


def _introduce(job: Job, say: Say) -> None:
    say(job.workload)
    for note in job.config.notes + job.count()["notes"]:
        say(note)


def _method_of(job: Job, ranks: Ranks, layout: Layout) -> str:
    recipe = job.recipe
    return (
        f"{ranks.size} × {ranks.device.type}, each with {layout.accumulation} × {recipe.local_batch} rows; "
        f"{recipe.dtype}, {'balanced' if recipe.balanced_router else 'real'} router, "
        f"{job.attention} attention{', activation checkpointing' * recipe.checkpointing}\n"
    )


def _require_room(recipe: Recipe, config: TextConfig, device: torch.device) -> None:
    # A trained weight also has a gradient and two moments.
    weights = (1 if recipe.lora else 4) * moekit.flops(config.fields)["total_params"]
    logits = LOSS_BUFFERS * recipe.local_batch * recipe.seq_len * config.fields["vocab_size"]
    needed = (weights + logits) * TORCH_DTYPES[recipe.dtype].itemsize
    if needed > memory_bytes(device):
        raise ValueError(
            f"the run needs at least {needed / 2**30:,.0f} GiB, and the {device.type} device has "
            f"{memory_bytes(device) / 2**30:.0f}: {_CUT_DOWN}"
        )
