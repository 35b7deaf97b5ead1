"""Where moekit enters vLLM.

vLLM's registry of replacement layers goes by a class's name, and so misses the subclasses that models such as
gpt-oss bring. Wrapping the base class reaches them all.
"""

from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any

from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_wna16,
)
from vllm.model_executor.layers.quantization.online.requantization import skip_checkpoint_backend_selection
from vllm.model_executor.model_loader.base_loader import BaseModelLoader

from moekit._vllm.log import log_model
from moekit._vllm.method import MoekitMethod, adopt
from moekit._vllm.refusals import check_engine, refusing


@cache
def install() -> None:
    _wrap(RoutedExperts, "_get_quant_method", _choose_method)
    _wrap(RoutedExperts, "__init__", _make_layer)
    _wrap(compressed_tensors_moe_wna16.CompressedTensorsWNA16MoEMethod, "__init__", _take_any_scales)
    _wrap(BaseModelLoader, "load_model", _load_model)


def _wrap(owner: type, name: str, around: Callable[..., Any]) -> None:
    original = getattr(owner, name)

    @wraps(original)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        return around(partial(original, self), self, *args, **kwargs)

    setattr(owner, name, wrapper)


def _choose_method(original: Callable[..., Any], layer: Any, *args: Any, **kwargs: Any) -> MoekitMethod:
    with refusing(layer):
        check_engine(layer.moe_config)
    # Otherwise vLLM picks a kernel of its own, logs it as the one in use, and fails if it has none.
    with skip_checkpoint_backend_selection():
        method = original(*args, **kwargs)
    with refusing(layer):
        return adopt(method, layer)


def _make_layer(original: Callable[..., None], layer: Any, *args: Any, **kwargs: Any) -> None:
    original(*args, **kwargs)
    with refusing(layer):
        if not isinstance(layer.quant_method, MoekitMethod):
            raise NotImplementedError(
                f"the model runs it in its own way, {type(layer.quant_method).__name__}"
            )


def _take_any_scales(original: Callable[..., None], method: Any, weight_quant: Any, *args: Any) -> None:
    """Unless it has picked Marlin, this method asserts that the scales are by group and not by channel."""
    original(weight_quant.model_copy(update={"strategy": "group"}), *args)
    method.weight_quant, method.strategy = weight_quant, weight_quant.strategy


def _load_model(original: Callable[..., Any], _loader: Any, *args: Any, **kwargs: Any) -> Any:
    model = original(*args, **kwargs)
    log_model(type(model).__name__, sum(isinstance(module, RoutedExperts) for module in model.modules()))
    return model
