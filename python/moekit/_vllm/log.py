"""What vLLM's log says of moekit."""

import logging
from functools import cache

# Under vLLM's logger, so that it has the same handlers and level.
_logger = logging.getLogger("vllm.moekit")


def log_model(model: str, layers: int) -> None:
    if layers:
        _logger.info("moekit runs the routed experts of %d layers of %s", layers, model)
    else:
        _logger.warning(
            "moekit runs nothing of %s: this rank holds none of vLLM's standard MoE layers", model
        )


@cache
def log_plan(layer: str, kernels: tuple[tuple[int, str], ...]) -> None:
    """`kernels` has the kernel for each of some numbers of tokens."""
    by_tokens = ", ".join(f"{kernel} for {tokens}" for tokens, kernel in kernels)
    _logger.info("moekit takes %s. By the number of tokens: %s", layer, by_tokens)
    if any(kernel.startswith("simt") for _, kernel in kernels):
        _logger.warning("moekit has only its general kernel for %s, which is tens of times slower", layer)


@cache
def log_kernel(kernel: str | None) -> None:
    _logger.info("moekit ran %s", kernel)
