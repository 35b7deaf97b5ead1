from typing import TypeAlias

# A DLPack capsule, which one call uses up.
_Array: TypeAlias = object

version: str
default_chunk_tokens: int

class ExpertsCall:
    def workspace_bytes(self) -> int: ...
    def run(self, workspace: int, threads: int, /) -> None: ...
    def layer(self) -> str: ...
    def kernel(self) -> str: ...
    def tactics(self) -> dict[str, str | None]: ...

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
) -> ExpertsCall: ...
def last_kernel() -> str | None: ...
def activate(activation: str, gate: list[float], up: list[float], /) -> list[float]: ...
def is_gated(activation: str, /) -> bool: ...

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
