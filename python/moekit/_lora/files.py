"""Saves and loads a model's adapters as PEFT's folders."""

import os
import pickle
import tempfile
from pathlib import Path

import torch
from torch import Tensor, nn

from moekit._lora import peft_config
from moekit._lora.add import freeze_base
from moekit._lora.factors import Factors
from moekit._lora.peft_tensors import AdapterTensors, tensors_of
from moekit._lora.sites import Site, expert_sites, linear_sites, usual_type
from moekit._storage import on_behalf_of
from moekit._training import Lora

_TENSORS = "adapter_model.safetensors"
_OLDER_TENSORS = "adapter_model.bin"


def save_lora(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Writes the adapters of `add_lora` or `load_lora` to a folder that PEFT can load.

    In a distributed run every rank calls this, and rank 0 writes.
    """
    from safetensors.torch import save_file

    with on_behalf_of("save_lora"):
        sites = [site for site in (*expert_sites(model), *linear_sites(model)) if site.factors is not None]
        if not sites:
            raise ValueError("the model has no adapters from add_lora or load_lora")
    tensors = tensors_of(sites)
    if (
        torch.distributed.is_available()
        and torch.distributed.is_initialized()
        and torch.distributed.get_rank()
    ):
        return
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    # Nothing is replaced until both files are whole.
    with tempfile.TemporaryDirectory(dir=folder) as draft:
        save_file(tensors, Path(draft, _TENSORS), metadata={"format": "pt"})
        text = peft_config.config_text(sites, getattr(model, "name_or_path", None) or None)
        Path(draft, peft_config.FILE).write_text(text, encoding="utf-8")
        for name in (_TENSORS, peft_config.FILE):
            Path(draft, name).replace(folder / name)


def load_lora(
    model: nn.Module, folder: str | os.PathLike[str], *, dtype: torch.dtype | None = None, freeze: bool = True
) -> int:
    """Gives the model the adapters of a PEFT folder, in place of any that it has from moekit.

    Returns the number of MoE layers that got some. If a tensor does not fit, it raises and changes nothing.
    The model and the options are as for `add_lora`.
    """
    folder = Path(folder)
    with on_behalf_of("load_lora"):
        if not (folder / peft_config.FILE).is_file():
            raise ValueError(f"{folder} is not a folder with an {peft_config.FILE}")
        with on_behalf_of(str(folder / peft_config.FILE)):
            config = peft_config.AdapterConfig(folder / peft_config.FILE)
        tensors = AdapterTensors(_read_tensors(folder), config)
        experts = expert_sites(model)
        found: list[tuple[Site, Lora | None]] = []
        for pair in zip(experts[::2], experts[1::2], strict=True):
            found += zip(pair, tensors.for_experts(*pair), strict=True)
        found += [(site, tensors.for_linear(site)) for site in linear_sites(model)]
        if tensors.left:
            raise ValueError(
                f"{len(tensors.left)} tensors fit neither the routed experts nor the linear layers, "
                f"such as {min(tensors.left)}; if the model is the right one, load this adapter with PEFT"
            )
        made = [(site, lora and _factors(site, lora, dtype or usual_type(model))) for site, lora in found]

    for site, factors in made:
        site.detach()
        if factors is not None:
            site.attach(factors)
    if freeze:
        freeze_base(model)
    return len({site.path for site, factors in made if factors is not None and site.parameter is not None})


def _factors(site: Site, lora: Lora, dtype: torch.dtype) -> Factors:
    site.check_rank(lora.b.shape[-1])
    a, b = (factor.to(site.device, dtype, copy=True).contiguous() for factor in (lora.a, lora.b))
    return Factors(a, b, lora.scale)


def _read_tensors(folder: Path) -> dict[str, Tensor]:
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    path = next((folder / name for name in (_TENSORS, _OLDER_TENSORS) if (folder / name).is_file()), None)
    if path is None:
        raise ValueError(f"{folder} has no {_TENSORS}")
    try:
        tensors = load_file(path) if path.name == _TENSORS else torch.load(path, "cpu", weights_only=True)
    except (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError) as error:
        raise ValueError(f"cannot read {path}: {error}") from None
    if not isinstance(tensors, dict) or not tensors or not all(map(torch.is_tensor, tensors.values())):
        raise ValueError(f"{path} holds no adapter's tensors")
    return tensors
