"""The peers. Each has a module here with `settings(layer, tokens)`: the calls to try, by name."""

import importlib
import sys
from dataclasses import dataclass
from functools import cached_property
from types import ModuleType

import torch

from comparison.cells import BadInputError
from comparison.workload import Call, Layer


@dataclass
class Engine:
    name: str
    package: str
    formats: tuple[str, ...]
    needs_gpu: bool = True
    # False if a call waits for the GPU, which a CUDA graph forbids.
    captures: bool = True

    def obstacle(self, device: torch.device) -> str | None:
        if self.needs_gpu and device.type != "cuda":
            return "it needs a GPU"
        return self._adapter if isinstance(self._adapter, str) else None

    def settings(self, layer: Layer, tokens: int) -> dict[str, Call]:
        assert isinstance(self._adapter, ModuleType)
        return dict(self._adapter.settings(layer, tokens))

    @property
    def version(self) -> str:
        return f"{self.package} {getattr(sys.modules[self.package], '__version__', '')}".strip()

    @cached_property
    def _adapter(self) -> ModuleType | str:
        """Its module, or why that cannot be imported."""
        try:
            return importlib.import_module(f"{__name__}.{self.name}")
        except Exception as error:  # A package that was built for another PyTorch fails in any way.
            absent = isinstance(error, ModuleNotFoundError) and error.name == self.package
            return "it is not installed" if absent else f"it cannot be imported: {describe(error)}"


# The first two multiply quantised weights as the bf16 values that they stand for.
ENGINES = [
    Engine("torch", "torch", ("bf16", "fp8", "mxfp4"), needs_gpu=False),
    Engine("transformers", "transformers", ("bf16", "fp8", "mxfp4"), needs_gpu=False),
    Engine("vllm", "vllm", ("bf16", "fp8")),
    Engine("deepgemm", "deep_gemm", ("bf16", "fp8")),
    Engine("flashinfer", "flashinfer", ("bf16", "fp8")),
    Engine("liger", "liger_kernel", ("bf16",), captures=False),
    Engine("sonicmoe", "sonicmoe", ("bf16",)),
]


def select(names: str) -> list[Engine]:
    known = {engine.name: engine for engine in ENGINES}
    wanted = list(known) if names == "all" else names.split(",")
    for name in wanted:
        if name not in known:
            raise BadInputError(f"there is no peer '{name}', only {', '.join(known)}")
    return [engine for engine in ENGINES if engine.name in wanted]


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
