"""The two things that the benchmark does: plan a run, and time one."""

import argparse
import math
from collections.abc import Callable
from typing import Any

import torch

import moekit
from moekit.train_bench._dry_run import plan, plan_lines
from moekit.train_bench._job import Job, prepare
from moekit.train_bench._layout import Layout
from moekit.train_bench._model import LOSS_BUFFERS, TORCH_DTYPES
from moekit.train_bench._ranks import Ranks, join
from moekit.train_bench._recipe import Recipe
from moekit.train_bench._results import results_of, summary_of
from moekit.train_bench._steps import Step, memory_bytes, peak_memory_bytes, train
from moekit.train_bench._text_config import TextConfig

Say = Callable[[str], None]
_CUT_DOWN = "cut it down with --layers, --experts, --local-batch or --tiny"


def dry_run(
    recipe: Recipe, config: TextConfig, layout: Layout, _options: argparse.Namespace, say: Say
) -> dict[str, Any]:
    job = prepare(recipe, config, torch.device("meta"), "eager", None)
    _introduce(job, say)
    planned = plan(recipe, config, layout, job.model)
    for line in plan_lines(planned):
        say(line)
    return {"description": job.workload, **planned}


def benchmark(
    recipe: Recipe, config: TextConfig, layout: Layout, options: argparse.Namespace, say: Say
) -> dict[str, Any]:
    with join(
        options.device, recipe.timeout_minutes, layout.cluster.gpus > 1 or layout.cluster.sharded
    ) as ranks:
        _require_room(recipe, config, layout, ranks.device)
        steps: list[Step] = []
        try:
            job = prepare(recipe, config, ranks.device, options.experts_implementation, options.attention)
            _introduce(job, say)
            say(_method_of(job, ranks, layout))
            for step in train(job, layout, ranks):
                steps.append(step)
                warm_up = " (warm-up)" * (len(steps) <= recipe.warmup_steps)
                say(f"step {len(steps):>3}  loss {step.loss:.4f}  {step.seconds:.4f} s{warm_up}")
                if not math.isfinite(step.loss):
                    break
        except torch.OutOfMemoryError as error:
            raise ValueError(f"the run does not fit in the GPU's memory: {_CUT_DOWN}") from error
        results = results_of(job, layout, ranks, steps, int(ranks.largest(peak_memory_bytes(ranks.device))))
    row = results["results"][0]
    say(f"\n{summary_of(row)}" if row["status"] == "ok" else f"\nFailed: {row['reason']}")
    return results


def _introduce(job: Job, say: Say) -> None:
    say(job.workload)
    for note in job.config.notes + job.count()["notes"]:
        say(note)


def _method_of(job: Job, ranks: Ranks, layout: Layout) -> str:
    recipe = job.recipe
    sizes = f" as {layout.description}" * (ranks.size > 1 or layout.cluster.sharded)
    return (
        f"{ranks.size} × {ranks.device.type}{sizes}, "
        f"each with {layout.accumulation} × {recipe.local_batch} rows; "
        f"{recipe.dtype}, {'balanced' if recipe.balanced_router else 'real'} router, "
        f"{job.attention} attention{', activation checkpointing' * recipe.checkpointing}\n"
    )


def _require_room(recipe: Recipe, config: TextConfig, layout: Layout, device: torch.device) -> None:
    cluster = layout.cluster
    shares = cluster.gpus if cluster.sharded else cluster.pp * cluster.ep
    # A trained weight also has a gradient and two moments.
    weights = (1 if recipe.lora else 4) * moekit.flops(config.fields)["total_params"] // shares
    logits = LOSS_BUFFERS * layout.rows_at_once(recipe) * recipe.seq_len * config.fields["vocab_size"]
    needed = (weights + logits) * TORCH_DTYPES[recipe.dtype].itemsize
    if needed > memory_bytes(device):
        raise ValueError(
            f"the run needs at least {needed / 2**30:,.0f} GiB, and the {device.type} device has "
            f"{memory_bytes(device) / 2**30:.0f}: {_CUT_DOWN}"
        )
