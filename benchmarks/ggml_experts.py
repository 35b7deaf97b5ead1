"""llama.cpp's experts, as a graph of ggml operations on its installed shared libraries."""

import ctypes
import importlib.util
import itertools
from collections.abc import Callable
from ctypes import CFUNCTYPE, POINTER, c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from moekit import QuantizedWeight

# From ggml's headers.
CPU_DEVICE = 0
TYPE_IDS = {"F32": 0, "Q4_0": 2, "I32": 26, "MXFP4": 39}
# The weights that share a scale in Q4_0 and MXFP4. A row holds whole blocks.
BLOCK = 32
# Room for the descriptions of a graph's tensors, whose values lie elsewhere.
CONTEXT_BYTES = 1 << 20


class InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


class Feature(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("value", c_char_p))


# The result, then the arguments.
SIGNATURES: dict[str, tuple[Any, ...]] = {
    "add": (c_void_p, c_void_p, c_void_p, c_void_p),
    "add_inplace": (c_void_p, c_void_p, c_void_p, c_void_p),
    "backend_alloc_ctx_tensors": (c_void_p, c_void_p, c_void_p),
    "backend_alloc_ctx_tensors_from_buft": (c_void_p, c_void_p, c_void_p),
    "backend_buft_name": (c_char_p, c_void_p),
    "backend_dev_backend_reg": (c_void_p, c_void_p),
    "backend_dev_by_type": (c_void_p, c_int),
    "backend_dev_init": (c_void_p, c_void_p, c_char_p),
    "backend_graph_plan_compute": (c_int, c_void_p, c_void_p),
    "backend_graph_plan_create": (c_void_p, c_void_p, c_void_p),
    "backend_load_all_from_path": (None, c_char_p),
    "backend_reg_get_proc_address": (c_void_p, c_void_p, c_char_p),
    "backend_tensor_set": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "build_forward_expand": (None, c_void_p, c_void_p),
    "get_data": (c_void_p, c_void_p),
    "init": (c_void_p, InitParams),
    "mul_inplace": (c_void_p, c_void_p, c_void_p, c_void_p),
    "mul_mat_id": (c_void_p, c_void_p, c_void_p, c_void_p, c_void_p),
    "nbytes": (c_size_t, c_void_p),
    "new_graph": (c_void_p, c_void_p),
    "new_tensor": (c_void_p, c_void_p, c_int, c_int, POINTER(c_int64)),
    "swiglu": (c_void_p, c_void_p, c_void_p),
    "version": (c_char_p,),
    "view_2d": (c_void_p, c_void_p, c_void_p, c_int64, c_int64, c_size_t, c_size_t),
}


def installed_folder() -> Path | None:
    """Where the package llama-cpp-python keeps llama.cpp's libraries."""
    spec = importlib.util.find_spec("llama_cpp")
    return None if spec is None or spec.origin is None else Path(spec.origin).parent / "lib"


class Ggml:
    """ggml's CPU back end. Raises OSError if `folder` holds none that can repack weights."""

    def __init__(self, folder: Path, threads: int) -> None:
        self._library = ctypes.CDLL(str(folder.resolve() / "libggml.so"))
        for name, (result, *arguments) in SIGNATURES.items():
            function = getattr(self._library, f"ggml_{name}")
            function.restype, function.argtypes = result, arguments
        self.backend_load_all_from_path(bytes(folder))
        device = self.backend_dev_by_type(CPU_DEVICE)
        if device is None:
            raise OSError(f"{folder} has no CPU back end for this processor")
        registry = self.backend_dev_backend_reg(device)

        def extension(name: str, *signature: Any) -> Any:
            address = self.backend_reg_get_proc_address(registry, f"ggml_backend_{name}".encode())
            return CFUNCTYPE(*signature)(address)

        self.backend = self.backend_dev_init(device, None)
        extension("set_n_threads", None, c_void_p, c_int)(self.backend, threads)
        features = extension("get_features", POINTER(Feature), c_void_p)(registry)
        self.features = [item.name.decode() for item in itertools.takewhile(lambda item: item.name, features)]
        kinds = extension("dev_get_extra_bufts", POINTER(c_void_p), c_void_p)(device)
        buffer_types = {self.backend_buft_name(kind): kind for kind in itertools.takewhile(bool, kinds)}
        # Without these it is several times slower, and so no fair peer.
        if b"CPU_REPACK" not in buffer_types or not {"AVX2", "DOTPROD"} & set(self.features):
            raise OSError(f"the build in {folder} cannot repack weights: it has {', '.join(self.features)}")
        self.repacked = buffer_types[b"CPU_REPACK"]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._library, f"ggml_{name}")

    def context(self) -> int:
        context: int = self.init(InitParams(CONTEXT_BYTES, None, True))
        return context

    def tensor(self, context: int, type: str, *shape: int) -> int:
        """`shape` is in PyTorch's order."""
        sizes = (c_int64 * len(shape))(*reversed(shape))
        tensor: int = self.new_tensor(context, TYPE_IDS[type], len(shape), sizes)
        return tensor

    def view(self, tensor: int, dtype: torch.dtype, *shape: int) -> Tensor:
        memory = (ctypes.c_byte * self.nbytes(tensor)).from_address(self.get_data(tensor))
        return torch.frombuffer(memory, dtype=dtype).view(shape)


def as_blocks(weights: QuantizedWeight) -> Tensor:
    """Each 32 weights as a scale and 16 bytes, which hold the first 16 in their low nibbles."""
    stored = weights.state_dict()
    scales = stored["scales"].half() if weights.format == "int4" else stored["scales"]
    scale_bytes = scales.unsqueeze(-1).view(torch.uint8)
    first, second = stored["values"].unflatten(-1, (-1, 2, 8)).unbind(-2)
    codes = torch.stack([first & 0x0F | second << 4, first >> 4 | second & 0xF0], dim=-1)
    return torch.cat([scale_bytes, codes.flatten(-2)], dim=-1)


@dataclass
class Graph:
    plan: int
    inputs: tuple[Tensor, Tensor, Tensor]
    y: Tensor


class GgmlExperts:
    """The values of mxfp4 weights as MXFP4, or of int4 ones in groups of 32 as Q4_0, repacked."""

    def __init__(self, ggml: Ggml, type: str, gate_up: QuantizedWeight, down: QuantizedWeight) -> None:
        self._ggml = ggml
        self._graphs: dict[torch.Size, Graph] = {}
        context = ggml.context()
        self._gate_up, self._down = (ggml.tensor(context, type, *part.shape) for part in (gate_up, down))
        ggml.backend_alloc_ctx_tensors_from_buft(context, ggml.repacked)
        for tensor, part in ((self._gate_up, gate_up), (self._down, down)):
            blocks = as_blocks(part)
            ggml.backend_tensor_set(tensor, blocks.data_ptr(), 0, blocks.nbytes)
        self.nbytes: int = ggml.nbytes(self._gate_up) + ggml.nbytes(self._down)

    def prepare(self, x: Tensor, ids: Tensor, weights: Tensor) -> Callable[[], Tensor]:
        """Puts the inputs in place, so that the call is left with nothing but the graph to run."""
        if ids.shape not in self._graphs:
            self._graphs[ids.shape] = self._build(len(x), ids.shape[1], x.shape[1])
        graph = self._graphs[ids.shape]
        for place, values in zip(graph.inputs, (x, ids, weights), strict=True):
            place.copy_(values)
        compute, backend = self._ggml.backend_graph_plan_compute, self._ggml.backend

        def run() -> Tensor:
            if status := compute(backend, graph.plan):
                raise RuntimeError(f"ggml's graph failed with status {status}")
            return graph.y

        return run

    def _build(self, tokens: int, top_k: int, hidden: int) -> Graph:
        ggml = self._ggml
        context = ggml.context()
        x = ggml.tensor(context, "F32", tokens, 1, hidden)
        ids = ggml.tensor(context, "I32", tokens, top_k)
        weights = ggml.tensor(context, "F32", tokens, top_k, 1)
        activations = ggml.swiglu(context, ggml.mul_mat_id(context, self._gate_up, x, ids))
        rows = ggml.mul_inplace(context, ggml.mul_mat_id(context, self._down, activations, ids), weights)
        row_bytes = hidden * torch.float32.itemsize
        y, *others = (
            ggml.view_2d(context, rows, hidden, tokens, top_k * row_bytes, slot * row_bytes)
            for slot in range(top_k)
        )
        graph = ggml.new_graph(context)
        # The views come first, so that the sums follow one another.
        for view in (y, *others):
            ggml.build_forward_expand(graph, view)
        for index, view in enumerate(others):
            y = (ggml.add_inplace if index else ggml.add)(context, y, view)
        ggml.build_forward_expand(graph, y)
        ggml.backend_alloc_ctx_tensors(context, ggml.backend)
        inputs = (
            ggml.view(x, torch.float32, tokens, hidden),
            ggml.view(ids, torch.int32, tokens, top_k),
            ggml.view(weights, torch.float32, tokens, top_k),
        )
        plan = ggml.backend_graph_plan_create(ggml.backend, graph)
        return Graph(plan, inputs, ggml.view(y, torch.float32, tokens, hidden))
