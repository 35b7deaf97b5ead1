"""The families whose experts keep their matrices under other names than `gate_up_proj` and `down_proj`."""

from collections.abc import Mapping
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

from torch import Tensor
from torch.nn.functional import silu

_Entry = TypeVar("_Entry")


class OwnLayout(NamedTuple):
    names: tuple[str, ...]
    """The parameters of gate and up, together or apart, and then of down."""
    activation: str | None
    """The attribute that holds it, unless SiLU is written into the forward pass."""

    def matrices(self, module: Any) -> tuple[Any, Tensor]:
        *first, down = attrgetter(*self.names)(module)
        if len(first) == 1:
            return first[0], down
        # Each of DBRX's three is [experts · inter, hidden].
        gate, up, down = (matrix.unflatten(0, (module.num_experts, -1)) for matrix in (*first, down))
        return (gate, up), down.mT


_LAYOUTS = {
    "DbrxExperts": OwnLayout(("mlp.w1", "mlp.v1", "mlp.w2"), "mlp.activation_fn"),
    "JetMoeMoE": OwnLayout(("input_linear.weight", "output_linear.weight"), "activation"),
    "AriaExperts": OwnLayout(("fc1.weight", "fc2.weight"), None),
}


def own_layout(module: Any) -> OwnLayout | None:
    # Later releases of transformers give Aria the usual layout.
    return None if "has_gate" in module.__dict__ else entry_for(module, _LAYOUTS)


def activation_function(module: Any) -> Any:
    if (layout := own_layout(module)) is None:
        return getattr(module, "act_fn", None)
    return silu if layout.activation is None else attrgetter(layout.activation)(module)


def entry_for(module: Any, by_class: Mapping[str, _Entry]) -> _Entry | None:
    # PEFT and FSDP give a module a subclass of their own.
    for kind in type(module).__mro__:
        if kind.__name__ in by_class:
            return by_class[kind.__name__]
    return None
