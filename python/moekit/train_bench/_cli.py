"""Reads the inputs, runs a command and saves what it found. Exit codes are those of `moekit`."""

import argparse
import json
import os
import sys
import textwrap
from collections.abc import Sequence
from pathlib import Path

from moekit._atomic_file import replace_file
from moekit.train_bench._arguments import override, parse, planned_cluster, run_layout, unused_keys
from moekit.train_bench._layout import lay_out
from moekit.train_bench._ranks import own_rank, world_size
from moekit.train_bench._recipe import read_recipe
from moekit.train_bench._shipped import find_config, find_recipe, recipe_names
from moekit.train_bench._text_config import read_text_config

DONE, CHECK_FAILED, BAD_INPUT = range(3)


def main(arguments: Sequence[str]) -> int:
    options = parse(arguments)
    if options.list:
        print("\n".join(recipe_names()))
        return DONE
    try:
        return _run(options)
    except ModuleNotFoundError as error:
        extra = "; moekit's `train` extra installs it" if error.name in ("peft", "transformers") else ""
        print(f"moekit.train_bench: {error}{extra}", file=sys.stderr)
        return BAD_INPUT
    except (ValueError, NotImplementedError, OSError, ImportError) as error:
        print(f"moekit.train_bench: {error}", file=sys.stderr)
        return BAD_INPUT


def _run(options: argparse.Namespace) -> int:
    reports = own_rank() == 0

    def say(text: str) -> None:
        if reports:
            print(text, file=sys.stderr if options.json == "-" else sys.stdout, flush=True)

    recipe = override(read_recipe(find_recipe(options.recipe)), options)
    config_path = find_config(recipe, options.config)
    config = read_text_config(config_path, options.layers, options.experts, options.tiny)
    if reports and options.json not in (None, "-"):
        _require_writable(Path(options.json), [recipe.path, config_path, config_path / "config.json"])
    if options.dry_run:
        layout, reason, unused = lay_out(recipe, planned_cluster(recipe, options), config), "", []
    else:
        layout, reason = run_layout(recipe, config, options, world_size())
        unused = unused_keys(recipe, layout.cluster)
    notes = {
        "Ignored keys": ", ".join(recipe.ignored_keys),
        "The recipe's parallel sizes do not apply": reason if layout.cluster.gpus > 1 else "",
        "Ignored in this run": ", ".join(unused),
    }
    for label, note in notes.items():
        if note:
            say(textwrap.fill(f"{label}: {note}", 110, subsequent_indent="  ", break_long_words=False))

    # transformers takes seconds to import, which bad input need not wait for.
    from moekit.train_bench._commands import benchmark, dry_run

    found = (dry_run if options.dry_run else benchmark)(recipe, config, layout, options, say)
    text = json.dumps(found | {"ignored_keys": [*recipe.ignored_keys, *unused]}, indent=2) + "\n"
    if reports and options.json == "-":
        print(text, end="")
    elif reports and options.json is not None:
        replace_file(options.json, text.encode())
    return CHECK_FAILED if any(row["status"] != "ok" for row in found.get("results", ())) else DONE


def _require_writable(path: Path, inputs: list[Path]) -> None:
    """Before the run, whose results would be lost."""
    if path.is_dir() or not os.access(path if path.exists() else path.resolve().parent, os.W_OK):
        raise ValueError(f"cannot write the results to {path}")
    if path.exists() and any(other.exists() and path.samefile(other) for other in inputs):
        raise ValueError(f"--json would replace an input, {path}")
