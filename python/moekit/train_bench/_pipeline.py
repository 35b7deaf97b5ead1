"""Runs local batches through this rank's stages, on one of PyTorch's pipeline schedules."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage
from torch.distributed.pipelining.schedules import PipelineScheduleSingle, get_schedule_class

from moekit.train_bench._data import Batch
from moekit.train_bench._distribute import Share
from moekit.train_bench._layout import Layout
from moekit.train_bench._model import TORCH_DTYPES
from moekit.train_bench._recipe import Recipe


class Pipeline:
    """A packed row cannot be split as a tensor can. So the schedule deals out the microbatches' numbers."""

    def __init__(
        self, share: Share, layout: Layout, recipe: Recipe, width: int, device: torch.device
    ) -> None:
        self._numbers = torch.arange(recipe.local_batch // layout.cluster.microbatch)
        self._starts = 0 in share.stages
        self._device = device
        self._batches: list[Batch] = []
        self._predicted = 1
        self._graphs: list[object] = []
        shape = (*layout.ids_shape(recipe), width)
        hidden = torch.empty(shape, dtype=TORCH_DTYPES[recipe.dtype], device="meta", requires_grad=True)
        loss = torch.empty(1, dtype=torch.float32, device="meta", requires_grad=True)
        last = len(layout.stages) - 1
        stages = []
        for index, module in share.stages.items():
            # Ahead of FSDP's hook, which would move the number to the GPU.
            module.register_forward_pre_hook(self._fetch, prepend=True, with_kwargs=True)
            if layout.cluster.schedule == "interleavedzerobubble" and torch.__version__ < "2.16":
                module.register_forward_hook(self._keep_graph)
            ends = (hidden if index > 0 else self._numbers[:1], hidden if index < last else loss)
            stages.append(PipelineStage(module, index, last + 1, device, *ends, group=share.pipeline))
        kind: Any = get_schedule_class(layout.cluster.schedule)
        own = stages[0] if issubclass(kind, PipelineScheduleSingle) else stages
        self._schedule = kind(own, len(self._numbers), loss_fn=self._mean, scale_grads=False)

    def run(self, batches: list[Batch], predicted: int) -> Tensor:
        """Both passes of a step's microbatches. Returns this rank's term of the loss."""
        self._predicted = predicted
        numbers, total = self._numbers, torch.zeros((), device=self._device)
        for first in range(0, len(batches), len(numbers)):
            self._batches = batches[first : first + len(numbers)]
            losses: list[Tensor] = []
            self._schedule.step(*[numbers] * self._starts, number=numbers, target=numbers, losses=losses)
            self._graphs.clear()
            total += sum(loss.detach() for loss in losses)
        return total

    def _fetch(self, _module: nn.Module, inputs: tuple[Tensor], options: dict[str, Tensor]) -> Any:
        batch = self._batches[int(options["number"])]
        return (batch, inputs[0] if inputs[0].is_floating_point() else None), {}

    def _keep_graph(self, _module: nn.Module, _inputs: Any, output: Tensor) -> None:
        """An older PyTorch frees the node of a custom operator before the weights' gradients need it."""
        self._graphs.append(output.grad_fn)

    def _mean(self, summed: Tensor, _target: Tensor) -> Tensor:
        return summed.sum() / self._predicted
