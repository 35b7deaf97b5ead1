from collections.abc import Sequence

from torch import Tensor

version: str
whole: int
max_adapter_rank: int

class ExpertsCall:
    def workspace_bytes(self) -> int: ...
    def run(self) -> None: ...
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
def prepare_experts(*operator_arguments: object) -> tuple[ExpertsCall, Tensor]: ...
def are_plain(arguments: tuple[object, ...], for_autograd: bool, /) -> bool: ...
def try_experts(given: tuple[object, ...], weight_type: type, transform_type: type, /) -> Tensor | None: ...
def last_kernel() -> str | None: ...
def activate(activation: str, gate: list[float], up: list[float], /) -> list[float]: ...
def is_gated(activation: str, /) -> bool: ...
def linear(x: Tensor, weight: Tensor, bias: Tensor | None, y: Tensor, stream: int, threads: int) -> None: ...
def rms_norm(x: Tensor, weight: Tensor, y: Tensor, epsilon: float, stream: int, threads: int, /) -> None: ...

class PlainMatrices:
    def __init__(
        self,
        format: str,
        layout: Sequence[int],
        values: Tensor,
        scales: Tensor | None,
        zero_points: Tensor | None,
        global_scales: Tensor | None,
    ) -> None: ...
    def quantize_from(self, weight: Tensor, stream: int, threads: int, /) -> None: ...
    def dequantize_into(self, weight: Tensor, stream: int, threads: int, /) -> None: ...
    def unpack_from(self, packed: Tensor, threads: int, /) -> None: ...
    def pack_into(self, packed: Tensor, stream: int, /) -> None: ...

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
        logits: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor,
        selection_bias: Tensor | None,
        expert_scale: Tensor | None,
        token_ids: Tensor | None,
        expert_table: Tensor | None,
        shared_gate_logits: Tensor | None,
        stream: int,
        threads: int,
    ) -> None: ...

def routing_methods() -> dict[str, tuple[str, bool, float, float]]: ...
def sort_workspace_bytes(topk_ids: Tensor, experts: int, /) -> int: ...
def sort_by_expert(
    topk_ids: Tensor,
    offsets: Tensor,
    slots: Tensor,
    positions: Tensor,
    first_expert: int,
    experts: int,
    workspace: int,
    stream: int,
    threads: int,
    /,
) -> None: ...
