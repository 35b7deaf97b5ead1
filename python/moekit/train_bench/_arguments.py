"""The command line, and how it overrides a recipe."""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from moekit.train_bench._fields import MAX_INTEGER
from moekit.train_bench._layout import Layout, lay_out_run
from moekit.train_bench._recipe import DTYPES, Cluster, Recipe
from moekit.train_bench._text_config import TextConfig

PROGRAM = "python -m moekit.train_bench"
_OVERRIDES = ("global_batch", "local_batch", "seq_len", "steps", "warmup_steps", "peak_tflops", "dtype")
_NO_SIZES: dict[str, Any] = {"tp": 1, "cp": 1, "pp": 1, "ep": 1}
_TINY = {"global_batch": 4, "local_batch": 2, "seq_len": 32, "steps": 3, "warmup_steps": 1}


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        PROGRAM,
        description="Times the training steps of a whole model, with random weights.",
        allow_abbrev=False,
    )
    count, switch = _integer(1), argparse.BooleanOptionalAction
    which = parser.add_mutually_exclusive_group(required=True)
    which.add_argument("recipe", nargs="?", help="a YAML file, or the name of a shipped recipe")
    which.add_argument("--list", action="store_true", help="name the shipped recipes")
    parser.add_argument("--json", metavar="FILE", help="write the results here, or - for standard output")
    parser.add_argument("--device", choices=["cuda", "cpu"], help="by default the GPU, if there is one")

    add = parser.add_argument_group("the model").add_argument
    add("--config", type=Path, help="a config.json or its folder, in place of the model's name")
    add("--layers", type=count, metavar="N", help="keep this many layers, with one of each kind")
    add("--experts", type=count, metavar="N", help="keep this many experts")
    add("--tiny", action="store_true", help="shrink the model, the batch and the run to seconds on a CPU")
    add("--experts-implementation", choices=["moekit", "grouped_mm", "batched_mm", "eager"], default="moekit")
    add("--attention", choices=["sdpa", "eager", "flex_attention", "flash_attention_2", "flash_attention_3"])

    add = parser.add_argument_group("in place of the recipe's settings").add_argument
    for name in ("--global-batch", "--local-batch", "--seq-len", "--steps"):
        add(name, type=count, metavar="N")
    add("--warmup-steps", type=_integer(0), metavar="N", help="the first steps, which are not timed")
    add("--peak-tflops", type=float, metavar="X", help="of one device")
    add("--dtype", choices=list(DTYPES.values()))
    add("--router", choices=["balanced", "real"])
    add("--packed", action=switch, help="fill each row with documents of random lengths")
    add("--checkpointing", action=switch, help="recompute each layer in the backward pass")

    add = parser.add_argument_group("parallelism").add_argument
    add("--pp", type=count, metavar="N", help="pipeline ranks, in place of the recipe's")
    add("--ep", type=count, metavar="N", help="ranks that share out the experts, in place of the recipe's")
    add("--strategy", choices=["fsdp2", "ddp"], help="whether data-parallel ranks shard or copy the weights")
    add("--dry-run", action="store_true", help="check the parallel sizes, and print the stages and memory")
    add("--gpus", type=count, metavar="N", help="for --dry-run, in place of the recipe's")

    options = parser.parse_args(arguments)
    if options.gpus and not options.dry_run:
        parser.error("--gpus needs --dry-run: a run takes torchrun's processes")
    return options


def override(recipe: Recipe, options: argparse.Namespace) -> Recipe:
    changes: dict[str, Any] = {
        name: getattr(options, name) for name in (*_OVERRIDES, "packed", "checkpointing")
    }
    changes["balanced_router"] = options.router and options.router == "balanced"
    given = {name: value for name, value in changes.items() if value is not None}
    recipe = replace(recipe, **(_TINY | given if options.tiny else given))
    if recipe.warmup_steps >= recipe.steps:
        raise ValueError(
            f"{recipe.warmup_steps} warm-up steps leave none of the {recipe.steps} steps to time"
        )
    if recipe.seq_len < 2:
        raise ValueError("the sequence length must be at least 2, for a token to predict another")
    if (tokens := recipe.global_batch * recipe.seq_len) > MAX_INTEGER:
        raise ValueError(f"a step has {tokens} tokens, and the limit is {MAX_INTEGER}")
    if not 1e-30 <= recipe.peak_tflops <= 1e30:
        raise ValueError(f"the peak must be a positive number of TFLOP/s, got {recipe.peak_tflops}")
    return recipe


def planned_cluster(recipe: Recipe, options: argparse.Namespace) -> Cluster:
    """A model that is cut down is meant for one GPU."""
    cluster = recipe.cluster
    if options.layers or options.experts or options.tiny:
        cluster = replace(cluster, gpus=1, **_NO_SIZES)
    return _as_given(cluster, options)


def run_layout(
    recipe: Recipe, config: TextConfig, options: argparse.Namespace, processes: int
) -> tuple[Layout, str]:
    """The recipe's sizes if they suit the processes. Otherwise only those of the options, and the reason."""
    cluster = replace(recipe.cluster, gpus=processes, sharded=recipe.cluster.sharded and processes > 1)
    try:
        return lay_out_run(recipe, _as_given(cluster, options), config, options.experts_implementation), ""
    except ValueError as error:
        reason = str(error)
    cluster = _as_given(replace(cluster, **_NO_SIZES), options)
    return lay_out_run(recipe, cluster, config, options.experts_implementation), reason


def unused_keys(recipe: Recipe, run: Cluster) -> list[str]:
    """Those of the recipe's cluster that a run does not follow."""

    def is_followed(key: str) -> bool:
        name = key.removeprefix("distributed.")
        if name.startswith("pipeline."):
            return run.pp > 1
        field = "sharded" if name == "strategy" else name.removesuffix("_size")
        return hasattr(run, field) and getattr(run, field) == getattr(recipe.cluster, field)

    return [key for key in recipe.cluster_keys if not is_followed(key)]


def _as_given(cluster: Cluster, options: argparse.Namespace) -> Cluster:
    if options.strategy:
        cluster = replace(cluster, sharded=options.strategy == "fsdp2")
    return replace(
        cluster, **{name: size for name in ("gpus", "pp", "ep") if (size := getattr(options, name))}
    )


def _integer(lowest: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if not lowest <= int(text) <= MAX_INTEGER:
            raise argparse.ArgumentTypeError(f"must be from {lowest} to {MAX_INTEGER}, got {text}")
        return int(text)

    return integer
