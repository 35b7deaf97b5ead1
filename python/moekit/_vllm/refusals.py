"""The settings of vLLM that moekit cannot serve."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from vllm.config import get_current_vllm_config
from vllm.platforms import current_platform


@contextmanager
def refusing(layer: Any) -> Iterator[None]:
    """Adds the layer and the way out to an error's message."""
    try:
        yield
    except (ValueError, NotImplementedError) as error:
        raise type(error)(
            f"moekit cannot run {layer.layer_name}: {error}. Unset VLLM_USE_MOEKIT to use vLLM's own kernels."
        ) from error


def check_engine(moe: Any) -> None:
    """`moe` is the layer's FusedMoEConfig."""
    config = get_current_vllm_config()
    ranks = moe.moe_parallel_config
    offload = config.offload_config
    exchanges = ranks.use_all2all_kernels or ranks.use_passthrough_all2all
    reasons = {
        f"it has no kernels for the platform {current_platform.device_name}": not (
            current_platform.is_cuda() or current_platform.is_cpu()
        ),
        f"--moe-backend {moe.moe_backend} asks for other kernels": moe.moe_backend != "auto",
        "--monokernel asks for other kernels": config.kernel_config.monokernel,
        f"--all2all-backend must be allgather_reducescatter, got {ranks.all2all_backend}": (
            exchanges and not ranks.use_ag_rs_all2all_kernels
        ),
        "--enable-elastic-ep is not supported": config.parallel_config.enable_elastic_ep,
        "--enable-lora is not supported": moe.is_lora_enabled,
        "offloading weights is not supported": offload.uva.cpu_offload_gb
        or offload.prefetch.offload_group_size,
    }
    if found := [reason for reason, applies in reasons.items() if applies]:
        raise NotImplementedError("; ".join(found))
