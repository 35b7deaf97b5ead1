"""Between our factors and the tensors of PEFT's files."""

import torch
from torch import Tensor

from moekit._lora.factors import SLOTS
from moekit._lora.peft_config import AdapterConfig, is_turned
from moekit._lora.sites import Site
from moekit._training import Lora

_PREFIX = "base_model.model."
# Gate, up and down, in models that had a module for each expert.
_SEPARATE_NAMES = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))


def tensors_of(sites: list[Site]) -> dict[str, Tensor]:
    """For sites that have adapters. Each expert owns adjacent rows of A, but every E-th column of B."""
    tensors: dict[str, Tensor] = {}
    with_down = {site.path for site in sites if site.slot == SLOTS[1]}
    for site in sites:
        assert site.factors is not None
        a, b = _whole(site.factors.lora_a), _whole(site.factors.lora_b)
        if site.parameter is not None:
            a, b = (b.mT, a.mT) if is_turned(site) else (a, b)
            unused = (0, 0, 0, 0, 0, _stored_experts(site) - len(a))
            a = torch.nn.functional.pad(a, unused).flatten(0, 1)
            b = torch.nn.functional.pad(b, unused).permute(1, 2, 0).flatten(1)
        stem = _stem(site, inner=site.path in with_down)
        tensors |= {_key(stem, "A"): a.contiguous(), _key(stem, "B"): b.contiguous()}
    return tensors


class AdapterTensors:
    """A file's tensors. Each is handed out once, so that those which fit no site are left."""

    def __init__(self, tensors: dict[str, Tensor], config: AdapterConfig) -> None:
        self.left = dict(tensors)
        self._config = config

    def for_linear(self, site: Site) -> Lora | None:
        return self._take(site.path, site.name, *site.shape) if self._has(site.path) else None

    def for_experts(self, gate_up: Site, down: Site) -> tuple[Lora | None, Lora | None]:
        # The keys show only how PEFT's wrappers nest, and not which parameter a lone one is for.
        if self._has(_stem(gate_up, inner=True)):
            return self._stacked(gate_up, inner=True), self._stacked(down)
        if self._has(down.path):
            named = [self._is_target(site) for site in (gate_up, down)]
            if named.count(True) != 1:
                raise ValueError(
                    f"{down.path} has one adapter, but target_parameters names {sum(named)} there"
                )
            return (self._stacked(gate_up), None) if named[0] else (None, self._stacked(down))
        for path in (down.path, down.path.replace(".mlp.", ".block_sparse_moe.")):
            for names in _SEPARATE_NAMES:
                if any(self._has(f"{path}.0.{name}") for name in names):
                    halves = names[:2] if getattr(down.module, "has_gate", True) else names[1:2]
                    return self._separate(gate_up, path, halves), self._separate(down, path, names[2:])
        return None, None

    def _is_target(self, site: Site) -> bool:
        return any(f".{site.name}".endswith(f".{name}") for name in self._config.target_parameters)

    def _has(self, stem: str) -> bool:
        return _key(stem, "A") in self.left or _key(stem, "B") in self.left

    def _take(self, stem: str, name: str, outputs: int, inputs: int, copies: int = 1) -> Lora:
        rank = self._config.rank(name)
        factors = []
        for letter, shape in (("A", [copies * rank, inputs]), ("B", [outputs, copies * rank])):
            key = _key(stem, letter)
            if key not in self.left:
                raise ValueError(f"the adapter has no {key}")
            tensor = self.left.pop(key)
            if list(tensor.shape) != shape or not tensor.is_floating_point():
                raise ValueError(
                    f"{key} must be floats {shape} for this model and a rank of {rank}, "
                    f"got {tensor.dtype} {list(tensor.shape)}"
                )
            factors.append(tensor)
        return Lora(factors[0], factors[1], self._config.scale(name))

    def _stacked(self, site: Site, inner: bool = False) -> Lora:
        experts, outputs, inputs = site.shape
        stored, turned = _stored_experts(site), self._config.is_turned(site)
        sizes = (inputs, outputs) if turned else (outputs, inputs)
        a, b, scale = self._take(_stem(site, inner), site.name, *sizes, stored)
        a = a.reshape(stored, -1, a.shape[1])[:experts]
        b = b.reshape(len(b), -1, stored).permute(2, 0, 1)[:experts]
        return Lora(b.mT, a.mT, scale) if turned else Lora(a, b, scale)

    def _separate(self, site: Site, path: str, names: tuple[str, ...]) -> Lora | None:
        """Gate and up each bring their own A, so they join as one adapter of both ranks."""
        experts, outputs, inputs = site.shape
        outputs //= len(names)
        given = [name for name in names if self._has(f"{path}.0.{name}")]
        if not given:
            return None
        scale = self._config.scale(f"{path}.0.{given[0]}") or 1.0

        def part(stem: str, name: str) -> tuple[Tensor, Tensor]:
            if name not in given:
                return torch.empty(0, inputs), torch.empty(outputs, 0)
            a, b, its_scale = self._take(stem, stem, outputs, inputs)
            return a.float(), b.float() * (its_scale / scale)

        parts = [[part(f"{path}.{expert}.{name}", name) for name in names] for expert in range(experts)]
        a_s = [torch.cat([a for a, _ in of_expert]) for of_expert in parts]
        b_s = [torch.block_diag(*(b for _, b in of_expert)) for of_expert in parts]
        if len({len(a) for a in a_s}) > 1:
            raise NotImplementedError(f"the experts of {path} must have adapters of one rank")
        return Lora(torch.stack(a_s), torch.stack(b_s), scale)


def _stem(site: Site, inner: bool) -> str:
    """With two adapters on one module, that of gate and up is the inner wrapper."""
    return f"{site.path}.base_layer" if inner and site.slot == SLOTS[0] else site.path


def _key(stem: str, letter: str) -> str:
    return f"{_PREFIX}{stem}.lora_{letter}.weight"


def _stored_experts(site: Site) -> int:
    """LongCat stores unused gate and up matrices for its identity experts."""
    stored = site.module._parameters.get(site.parameter)
    return site.shape[0] if stored is None else len(stored)


def _whole(parameter: Tensor) -> Tensor:
    """On the CPU. Under FSDP it gathers the shards."""
    tensor = parameter.detach()
    whole: Tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
    return whole.cpu()
