from collections.abc import Sequence
from typing import TypeAlias

from torch import Tensor

_Array: TypeAlias = Tensor

version: str
default_chunk_tokens: int
whole: int
max_adapter_rank: int

class ExpertsCall:
    def workspace_bytes(self) -> int: ...
    def run(self, workspace: int, threads: int, /) -> None: ...
    def layer(self) -> str: ...
    def choice(self) -> tuple[str, str, str]: ...
    def tactics(self) -> dict[str, str | None]: ...

class TrainingCall:
    def __init__(
        self,
        call: ExpertsCall,
        tactic: str,
        transposed: bool,
        interleaved: bool,
        gate_up_a: Tensor | None,
        gate_up_b: Tensor | None,
        gate_up_scale: float,
        down_a: Tensor | None,
        down_b: Tensor | None,
        down_scale: float,
    ) -> None: ...
    def workspace_bytes(self, backward: bool) -> int: ...
    def forward(self, saved: Tensor | None, workspace: int, threads: int) -> None: ...
    def backward(
        self,
        y_gradient: Tensor,
        saved: Tensor,
        gradients: Sequence[Tensor | None],
        workspace: int,
        threads: int,
        /,
    ) -> None: ...

class QuantizedArguments: ...

def flops(
    name: str,
    text: str | None,
    lengths: list[int],
    batch: int,
    mtp: bool,
    lora_rank: int | None,
    moe_rank_scaling: bool,
    lora_targets: list[str],
    step_time: float | None,
    devices: int,
    gpu: str,
    peak_tflops: float | None,
) -> str: ...
def quantized_arguments(
    format: str, input_format: str, layouts: Sequence[int], tensors: Sequence[_Array | None], /
) -> QuantizedArguments: ...
def prepare_experts(
    x: _Array,
    w_gate_up: _Array,
    w_down: _Array,
    topk_ids: _Array,
    topk_weights: _Array,
    y: _Array,
    addend: _Array | None,
    b_gate_up: _Array | None,
    b_down: _Array | None,
    w_up: _Array | None,
    b_up: _Array | None,
    activation: str,
    transposed: bool,
    interleaved: bool,
    weight_on_input: bool,
    first_expert: int,
    first_identity: int,
    identity_count: int,
    tactic: str,
    chunk_tokens: int,
    stream: int,
    quantized: QuantizedArguments | None,
    batch_invariant: bool = False,
) -> ExpertsCall: ...
def last_kernel() -> str | None: ...
def activate(activation: str, gate: list[float], up: list[float], /) -> list[float]: ...
def is_gated(activation: str, /) -> bool: ...
def linear(x: _Array, weight: _Array, bias: _Array | None, y: _Array, stream: int, threads: int) -> None: ...
def rms_norm(x: _Array, weight: _Array, y: _Array, epsilon: float, stream: int, threads: int, /) -> None: ...

class PlainMatrices:
    def __init__(
        self,
        format: str,
        layout: Sequence[int],
        values: _Array,
        scales: _Array | None,
        zero_points: _Array | None,
        global_scales: _Array | None,
    ) -> None: ...
    def quantize_from(self, weight: _Array, stream: int, threads: int, /) -> None: ...
    def dequantize_into(self, weight: _Array, stream: int, threads: int, /) -> None: ...
    def unpack_from(self, packed: _Array, threads: int, /) -> None: ...
    def pack_into(self, packed: _Array, stream: int, /) -> None: ...

def quantized_layout(
    format: str, outputs: int, inputs: int, group_size: int, zero_points: bool, /
) -> tuple[list[tuple[str, list[int]] | None], tuple[int, int]]: ...
def gpu_packed_bytes(format: str, outputs: int, inputs: int, /) -> int: ...
def input_formats(format: str, /) -> list[str]: ...

class Routing:
    def __init__(
        self,
        experts: int,
        top_k: int,
        method: str,
        renormalize: bool | None,
        scale: float,
        groups: int,
        kept_groups: int | None,
        jitter: float | None,
        fused_shared: int,
    ) -> None: ...
    def run(
        self,
        logits: _Array,
        topk_ids: _Array,
        topk_weights: _Array,
        selection_bias: _Array | None,
        expert_scale: _Array | None,
        token_ids: _Array | None,
        expert_table: _Array | None,
        shared_gate_logits: _Array | None,
        stream: int,
        threads: int,
    ) -> None: ...

def routing_methods() -> dict[str, tuple[str, bool, float, float]]: ...
def sort_workspace_bytes(topk_ids: _Array, experts: int, /) -> int: ...
def sort_by_expert(
    topk_ids: _Array,
    offsets: _Array,
    slots: _Array,
    positions: _Array,
    first_expert: int,
    experts: int,
    workspace: int,
    stream: int,
    threads: int,
    /,
) -> None: ...
