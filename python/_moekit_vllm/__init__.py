"""The entry point that vLLM calls in each of its processes.

It lies outside the package, because importing any part of `moekit` loads the kernels.
"""

import os
from importlib.metadata import version

SETTING = "VLLM_USE_MOEKIT"
# vLLM has no stable interface for a MoE layer, so only the releases that were tested are taken.
RELEASES = ("0.35",)


def register() -> None:
    setting = os.environ.get(SETTING, "")
    if not setting:
        return
    if setting not in ("0", "1"):
        raise ValueError(f"{SETTING} must be 0 or 1, got {setting!r}")

    from vllm import envs

    # vLLM's own variables are part of the key of its compiled graphs, which depend on the experts' padding.
    envs.environment_variables[SETTING] = lambda: setting == "1"
    if setting == "0":
        return

    installed = version("vllm")
    if ".".join(installed.split(".")[:2]) not in RELEASES:
        raise NotImplementedError(
            f"moekit works with vLLM {', '.join(RELEASES)}, but {installed} is installed. "
            f"Install one that it works with, or unset {SETTING}."
        )

    from moekit._vllm.hooks import install

    install()
