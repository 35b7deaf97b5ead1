"""A whole MoE block as a torch module."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, overload

import torch
from torch import Tensor, nn

from moekit import _core
from moekit._dense import fp32_linear, invariant_linear, invariant_rms_norm
from moekit._experts import fused_experts
from moekit._input_transform import InputTransform
from moekit._lora.factors import add_lora_options
from moekit._quantize import QuantizedGateUp, quantize
from moekit._quantized_experts import QuantizedExperts, check_input_format
from moekit._quantized_weight import QuantizedWeight
from moekit._routing import route
from moekit._storage import on_behalf_of
from moekit._tensors import real_tokens


class RouterOutput(NamedTuple):
    """What a block's router did: for its losses, or to be replayed."""

    logits: Tensor
    topk_ids: Tensor
    topk_weights: Tensor


class Experts(nn.Module):
    """Stacked expert weights, in the default layout of `fused_experts`."""

    def __init__(
        self, experts: int, hidden: int, inter: int, activation: str, bias: bool, **factory: Any
    ) -> None:
        super().__init__()
        self.activation = activation
        rows = 2 * inter if _core.is_gated(activation) else inter
        self.w_gate_up = nn.Parameter(torch.empty(experts, rows, hidden, **factory))
        self.w_down = nn.Parameter(torch.empty(experts, hidden, inter, **factory))
        self.b_gate_up = nn.Parameter(torch.empty(experts, rows, **factory)) if bias else None
        self.b_down = nn.Parameter(torch.empty(experts, hidden, **factory)) if bias else None
        self.quantized: QuantizedExperts | None = None
        self.sizes = (experts, rows, hidden, inter)
        self.reset_parameters()

    @property
    def num_experts(self) -> int:
        """How many the ids choose among, under transformers' name for it."""
        return self.sizes[0]

    def reset_parameters(self) -> None:
        """Starts each expert as `nn.Linear` starts."""
        for weight, bias in ((self.w_gate_up, self.b_gate_up), (self.w_down, self.b_down)):
            bound = weight.shape[2] ** -0.5
            nn.init.uniform_(weight, -bound, bound)
            if bias is not None:
                nn.init.uniform_(bias, -bound, bound)

    def forward(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor, **options: Any) -> Tensor:
        options = {"b_gate_up": self.b_gate_up, "b_down": self.b_down, **options}
        add_lora_options(self, options)
        if self.quantized is not None:
            return self.quantized.forward(x, topk_ids, topk_weights, self.activation, **options)
        return fused_experts(
            x, self.w_gate_up, self.w_down, topk_ids, topk_weights, self.activation, **options
        )

    def replace_weights(self, quantized: QuantizedExperts) -> None:
        experts, rows, hidden, inter = self.sizes
        parts = [part for part in (quantized.gate, quantized.up) if part is not None]
        wanted = [[experts, rows // len(parts), hidden]] * len(parts) + [[experts, hidden, inter]]
        shapes = [list(part.shape) for part in (*parts, quantized.down)]
        if shapes != wanted:
            raise ValueError(f"the weights must have the shapes {wanted}, got {shapes}")
        if self.quantized is None:
            del self.w_gate_up, self.w_down
        self.quantized = quantized

    def extra_repr(self) -> str:
        experts, _, hidden, inter = self.sizes
        return (
            f"{experts=}, {hidden=}, {inter=}, activation={self.activation}, bias={self.b_down is not None}"
        )


class MoE(nn.Module):
    """A router and its experts, with an optional shared expert and latent projections.

    Args:
        experts: The number of routed experts.
        top_k: How many each token takes.
        hidden: The width of the input and the output.
        inter: A routed expert's intermediate size.
        activation: As for `fused_experts`.
        routing: A method of `route`; `renormalize`, `scale`, `groups` and `kept_groups` go there too.
        router_bias: The router's linear layer has a bias.
        selection_bias: Adds an fp32 buffer of that name, which steers the choice alone.
        identity_experts: Further router outputs, whose slots add `weight · x`.
        weight_on_input: The routing weight multiplies an expert's input, not its output.
        bias: The experts, the shared one too, have biases.
        shared_inter: The intermediate size of a dense MLP that every token takes. `scale` leaves it alone.
        shared_gated: That MLP's output is multiplied by `sigmoid(shared_gate(x))`.
        latent: The routed experts work at this width, between `latent_in` and `latent_out`.
        latent_norm_eps: Their sum is RMS-normalised before `latent_out`, with this epsilon.
        batch_invariant: A token's output has the same bits in any batch. The attribute may be set later too.
    """

    selection_bias: Tensor | None
    # For modules that were pickled without it.
    batch_invariant = False

    def __init__(
        self,
        experts: int,
        top_k: int,
        hidden: int,
        inter: int,
        activation: str = "swiglu",
        *,
        routing: str = "renormalize",
        renormalize: bool | None = None,
        scale: float = 1.0,
        groups: int = 1,
        kept_groups: int | None = None,
        router_bias: bool = False,
        selection_bias: bool = False,
        identity_experts: int = 0,
        weight_on_input: bool = False,
        bias: bool = False,
        shared_inter: int | None = None,
        shared_gated: bool = False,
        latent: int | None = None,
        latent_norm_eps: float | None = None,
        batch_invariant: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        _require_positive(
            experts=experts, hidden=hidden, inter=inter, shared_inter=shared_inter, latent=latent
        )
        if identity_experts < 0:
            raise ValueError(f"MoE: identity_experts cannot be negative, got {identity_experts}")
        if shared_gated and shared_inter is None:
            raise ValueError("MoE: shared_gated needs shared_inter")
        if latent_norm_eps is not None and latent is None:
            raise ValueError("MoE: latent_norm_eps needs latent")
        outputs = experts + identity_experts
        # Refuses bad settings before any weight is allocated.
        _core.Routing(outputs, top_k, routing, renormalize, scale, groups, kept_groups, None, 0)

        self.top_k = top_k
        self.routing = routing
        self.renormalize = renormalize
        self.scale = scale
        self.groups = groups
        self.kept_groups = kept_groups
        self.identity_ids = range(experts, outputs) if identity_experts else None
        self.weight_on_input = weight_on_input
        self.batch_invariant = batch_invariant

        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        self.router = nn.Linear(hidden, outputs, bias=router_bias, **factory)
        self.register_buffer(
            "selection_bias",
            torch.zeros(outputs, device=device, dtype=torch.float32) if selection_bias else None,
        )
        self.experts = Experts(experts, latent or hidden, inter, activation, bias, **factory)
        self.shared = Experts(1, hidden, shared_inter, activation, bias, **factory) if shared_inter else None
        self.shared_gate = nn.Linear(hidden, 1, bias=False, **factory) if shared_gated else None
        self.latent_in = nn.Linear(hidden, latent, bias=False, **factory) if latent else None
        self.latent_norm = (
            nn.RMSNorm(latent, latent_norm_eps, **factory) if latent and latent_norm_eps is not None else None
        )
        self.latent_out = nn.Linear(latent, hidden, bias=False, **factory) if latent else None

    @overload
    def forward(
        self,
        x: Tensor,
        *,
        token_mask: Tensor | None = None,
        topk_ids: Tensor | None = None,
        return_routing: Literal[False] = False,
    ) -> Tensor: ...

    @overload
    def forward(
        self,
        x: Tensor,
        *,
        token_mask: Tensor | None = None,
        topk_ids: Tensor | None = None,
        return_routing: Literal[True],
    ) -> tuple[Tensor, RouterOutput]: ...

    def forward(
        self,
        x: Tensor,
        *,
        token_mask: Tensor | None = None,
        topk_ids: Tensor | None = None,
        return_routing: bool = False,
    ) -> Tensor | tuple[Tensor, RouterOutput]:
        """Maps `[..., hidden]`, in the parameters' type, to the same shape.

        Args:
            x: The tokens.
            token_mask: `[...]`, false or 0 for padding, which reaches no expert and gives rows of zeros.
            topk_ids: Recorded routing to replay, as for `route`.
            return_routing: Returns a `RouterOutput` too.
        """
        if x.dim() == 0 or x.shape[-1] != self.router.in_features:
            raise ValueError(f"MoE: x must be [..., {self.router.in_features}], got {list(x.shape)}")
        real = None
        if token_mask is not None:
            real = real_tokens("MoE", token_mask, x.shape[:-1]).view(*x.shape[:-1], 1)
            # A NaN in padding would reach the gradients of the linear layers.
            x = torch.where(real, x, 0)
        logits = self._logits(self.router, x)
        ids, weights = route(
            logits,
            self.top_k,
            self.routing,
            renormalize=self.renormalize,
            scale=self.scale,
            groups=self.groups,
            kept_groups=self.kept_groups,
            selection_bias=self.selection_bias,
            topk_ids=topk_ids,
            token_mask=token_mask,
        )
        options = {
            "identity_ids": self.identity_ids,
            "weight_on_input": self.weight_on_input,
            "batch_invariant": self.batch_invariant,
        }
        if self.latent_in is None or self.latent_out is None:
            y: Tensor = self.experts(x, ids, weights, **options)
        elif self.batch_invariant:
            y = self.experts(invariant_linear(self.latent_in, x, x.dtype), ids, weights, **options)
            y = y if self.latent_norm is None else invariant_rms_norm(self.latent_norm, y)
            y = invariant_linear(self.latent_out, y, x.dtype)
        else:
            # The casts undo autocast's.
            y = self.experts(self.latent_in(x).to(x.dtype), ids, weights, **options)
            y = self.latent_out(y if self.latent_norm is None else self.latent_norm(y))
            y = y.to(x.dtype)
        if self.shared is not None:
            only_expert = ids.new_zeros((*x.shape[:-1], 1)) if real is None else real.long() - 1
            if self.shared_gate is None:
                gate = weights.new_ones(only_expert.shape)
            elif self.batch_invariant:
                # On the CPU, PyTorch's sigmoid rounds the last few values of a tensor differently.
                _, gate = route(self._logits(self.shared_gate, x), 1, "llama4")
            else:
                gate = self._logits(self.shared_gate, x).sigmoid()
            y = self.shared(x, only_expert, gate, addend=y, batch_invariant=self.batch_invariant)
        return (y, RouterOutput(logits, ids, weights)) if return_routing else y

    def _logits(self, layer: nn.Linear, x: Tensor) -> Tensor:
        return invariant_linear(layer, x, torch.float32) if self.batch_invariant else fp32_linear(layer, x)

    def quantize(
        self,
        format: str,
        *,
        group_size: int | None = None,
        zero_points: bool = False,
        input_format: str = "plain",
        gate_up_input: InputTransform | None = None,
        down_input: InputTransform | None = None,
    ) -> "MoE":
        """Quantises the routed experts in place. The options are those of `quantize` and `fused_experts`."""
        with on_behalf_of("MoE"):
            if self.experts.quantized is not None:
                raise ValueError(f"the experts are {self.experts.quantized.down.format} already")
            check_input_format(format, input_format)
        plain = (self.experts.w_gate_up, self.experts.w_down)
        weights = quantize(plain, format, group_size=group_size, zero_points=zero_points)
        return self.set_experts(
            *weights, input_format=input_format, gate_up_input=gate_up_input, down_input=down_input
        )

    def set_experts(
        self,
        w_gate_up: QuantizedGateUp,
        w_down: QuantizedWeight,
        *,
        input_format: str = "plain",
        gate_up_input: InputTransform | None = None,
        down_input: InputTransform | None = None,
    ) -> "MoE":
        """Replaces the routed experts' weights by quantised ones. Their biases stay."""
        with on_behalf_of("MoE"):
            self.experts.replace_weights(
                QuantizedExperts(w_gate_up, w_down, input_format, gate_up_input, down_input)
            )
        return self

    def extra_repr(self) -> str:
        return f"top_k={self.top_k}, routing={self.routing}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "MoE":
        # `.bfloat16()` must not round the selection bias, whose small differences decide the choice.
        exact = self.selection_bias
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        if exact is not None and self.selection_bias is not None and self.selection_bias.dtype != exact.dtype:
            self.selection_bias = exact.to(self.selection_bias.device)
        return self


def _require_positive(**sizes: int | None) -> None:
    for name, size in sizes.items():
        if size is not None and size < 1:
            raise ValueError(f"MoE: {name} must be positive, got {size}")
