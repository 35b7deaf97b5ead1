"""Starts vLLM with the plugin on, and makes its MoE layers from random checkpoints.

vLLM serves one kind of device in a process: the GPU if there is one, and otherwise the CPU.
"""

import itertools
import logging
import os
import tempfile
from contextlib import contextmanager
from copy import deepcopy
from functools import cache
from importlib.util import find_spec
from unittest.mock import patch

import pytest
import torch

from plain_torch import plain_experts

if find_spec("vllm") is None:
    pytest.skip("vLLM is not installed here: run `make test-vllm`", allow_module_level=True)

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
os.environ.update(VLLM_USE_MOEKIT="1", VLLM_TARGET_DEVICE=DEVICE)
# These keep vLLM off the network.
os.environ.update(VLLM_HOST_IP="127.0.0.1", VLLM_NO_USAGE_STATS="1", GLOO_SOCKET_IFNAME="lo")

EXPERTS, TOP_K, HIDDEN, INTER = 6, 2, 256, 256
_layer_numbers = itertools.count()


@cache
def start(rank=0, ranks=1, folder=None):
    """Ranks meet in `folder`."""
    from vllm.config import LoggingConfig, VllmConfig, set_current_vllm_config
    from vllm.distributed import init_distributed_environment, initialize_model_parallel
    from vllm.logger import configure_logging
    from vllm.platforms import current_platform
    from vllm.plugins import load_general_plugins

    if DEVICE == "cpu":
        # It prepares the CPU engine, whose kernels vLLM's wheel lacks.
        type(current_platform).check_and_update_config = classmethod(lambda cls, config: None)
    configure_logging(LoggingConfig())
    load_general_plugins()
    with set_current_vllm_config(VllmConfig()), tempfile.TemporaryDirectory() as own_folder:
        init_distributed_environment(ranks, rank, f"file://{folder or own_folder}/store", rank, "gloo")
        initialize_model_parallel(ranks)


@contextmanager
def engine():
    """Within it, layers can be made and run. Gives the VllmConfig."""
    start()
    from vllm.config import VllmConfig, set_current_vllm_config

    config = VllmConfig()
    with set_current_vllm_config(config), torch.no_grad():
        yield config


def make_layer(quantization=None, *, rank=0, ranks=1, dtype=torch.bfloat16, **options):
    """`quantization` is as in config.json. With `ranks`, the layer gives that rank's part of the sum."""
    from vllm.model_executor.layers.fused_moe import FusedMoEFactory
    from vllm.model_executor.layers.quantization import get_quantization_config

    if isinstance(quantization, dict):
        kind = get_quantization_config(quantization["quant_method"])
        quantization = kind.from_config(deepcopy(quantization))
    sizes = {"num_experts": EXPERTS, "top_k": TOP_K, "hidden_size": HIDDEN, "intermediate_size": INTER}
    with (
        patch("vllm.model_executor.layers.fused_moe.config.get_tensor_model_parallel_rank", lambda: rank),
        torch.device(DEVICE),
    ):
        return FusedMoEFactory(
            **sizes | options,
            params_dtype=dtype,
            quant_config=quantization,
            tp_size=ranks,
            reduce_results=False,
            prefix=f"model.layers.{next(_layer_numbers)}.mlp.experts",
        )


def random_checkpoint(matrix, experts=EXPERTS, hidden=HIDDEN, inter=INTER, gated=True):
    """`matrix` is one of quantized_layouts. Gives the named tensors, and the weights that they mean."""
    shapes = {"gate_proj": (inter, hidden)} if gated else {}
    shapes |= {"up_proj": (inter, hidden), "down_proj": (hidden, inter)}
    tensors, weights = {}, {name: [] for name in shapes}
    for expert in range(experts):
        for projection, shape in shapes.items():
            stored, weight = matrix(shape)
            tensors |= {f"{expert}.{projection}.{name}": t.contiguous() for name, t in stored.items()}
            weights[projection].append(weight)
    *gate_up, down = map(torch.stack, weights.values())
    return tensors, (torch.cat(gate_up, 1), down)


def plain_matrix(shape, dtype=torch.bfloat16):
    weight = (torch.randn(shape) / shape[1] ** 0.5).to(dtype)
    return {"weight": weight}, weight


def load(layer, tensors):
    list(layer.load_weights(tensors.items()))
    layer.routed_experts.quant_method.process_weights_after_loading(layer.routed_experts)
    return layer


def random_batch(tokens=9, experts=EXPERTS, hidden=HIDDEN, dtype=torch.bfloat16):
    """x and the router's logits."""
    return torch.randn(tokens, hidden).to(DEVICE, dtype), torch.randn(tokens, experts).to(DEVICE)


def run(layer, x, logits):
    from vllm.config import get_current_vllm_config
    from vllm.forward_context import set_forward_context

    with set_forward_context(None, get_current_vllm_config()):
        return layer(x, logits)


def routing(logits, top_k=TOP_K):
    chosen, ids = logits.topk(top_k)
    return ids, chosen.softmax(-1)


def expected(x, weights, logits, *args, top_k=TOP_K, **options):
    return plain_experts(x, *weights, *routing(logits, top_k), *args, **options)


def through(layers, x, logits):
    """The sum over the ranks' layers."""
    return sum(run(layer, x, logits).double() for layer in layers).to(x.dtype)


@contextmanager
def logged():
    """Gives the plugin's messages, with those that it has logged before forgotten."""
    start()
    from moekit._vllm import log

    log.log_plan.cache_clear()
    log.log_kernel.cache_clear()
    messages = []
    handler = logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    # The handlers of vLLM's own logger print them.
    with patch.object(logging.getLogger("vllm"), "handlers", [handler]):
        yield messages
