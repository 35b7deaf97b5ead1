"""Runs `moekit bench` on a small layer."""

import json
from pathlib import Path

from run_support import PROGRAM, moekit

ROOT = Path(__file__).resolve().parents[2]
# The program with tactics that misbehave: see tests/planted/backend.cpp.
PLANTED = PROGRAM.with_name("moekit_planted")
SMALL = ["--experts", "8", "--top-k", "2", "--hidden", "512", "--inter", "512"]
QUICK = ["--time-ms", "1", "--ceilings", "none"]
FORMATS = [
    "fp32",
    "fp16",
    "bf16",
    "fp8",
    "fp8_tensor",
    "fp8_channel",
    "mxfp8",
    "mxfp4",
    "nvfp4",
    "int8",
    "int4",
]


def bench(*arguments):
    process = moekit("bench", *arguments, *QUICK, "--json", "-")
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)
