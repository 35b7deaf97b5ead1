"""Makes this rank's part of a model: its stages, its experts, and its shard of their weights."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard
from torch.nn.parallel import DistributedDataParallel

from moekit import parallel
from moekit.train_bench._layout import Layout
from moekit.train_bench._model import LanguageModel
from moekit.train_bench._recipe import Recipe
from moekit.train_bench._stages import stage_of
from moekit.train_bench._weights import draw_weights


@dataclass(frozen=True)
class Share:
    stages: dict[int, nn.Module]
    """By their index among all stages. Without a pipeline, the one stage is the model."""
    dp_rank: int
    pipeline: dist.ProcessGroup | None


def distribute(whole: LanguageModel, layout: Layout, recipe: Recipe, device: torch.device) -> Share:
    """`whole` is on the meta device. Gradients will be summed over the ranks, in fp32."""
    if layout.is_replicated:
        _materialize(whole, recipe.seed, device, None)
        if layout.dp == 1:
            return Share({0: whole}, 0, None)
        replica = DistributedDataParallel(whole, gradient_as_bucket_view=True)
        replica.register_comm_hook(None, _sum_in_fp32)
        return Share({0: replica}, dist.get_rank(), None)

    meshes = _Meshes(layout, device, timedelta(minutes=recipe.timeout_minutes))
    stages: dict[int, nn.Module] = {}
    for index in range(meshes.pipeline.get_local_rank(), len(layout.stages), layout.cluster.pp):
        stage = stages[index] = stage_of(whole, layout.stages[index])
        if layout.cluster.ep > 1 and stage.experts():
            parallel.shard(stage.model, parallel.AllToAll(), group=meshes.expert_parallel.get_group())
        # A stage on one rank has nothing to share.
        alone = layout.dp == 1 and layout.cluster.pp > 1
        _materialize(stage, recipe.seed, device, None if alone else _Fsdp(meshes, layout))
    return Share(stages, dist.get_rank() % layout.dp, meshes.pipeline.get_group())


class _Meshes:
    """Neighbouring ranks exchange tokens, and the stages lie farthest apart."""

    def __init__(self, layout: Layout, device: torch.device, timeout: timedelta) -> None:
        pp, ep = layout.cluster.pp, layout.cluster.ep

        def mesh(**sizes: int) -> tuple[DeviceMesh, DeviceMesh]:
            """All of it, and the ranks that hold the same weights. DDP is FSDP2 with shards of one rank."""
            shard = {} if layout.cluster.sharded else {"shard": 1}
            whole = init_device_mesh(
                device.type, (*sizes.values(), *shard.values()), mesh_dim_names=(*sizes, *shard)
            )
            # A new group does not inherit it.
            for group in whole.get_all_groups():
                group.set_timeout(timeout)
            return whole, whole[("dp", *shard)]

        whole, self.dense = mesh(pp=pp, dp=layout.dp)
        self.pipeline = whole["pp"]
        if ep > 1:
            whole, self.experts = mesh(pp=pp, dp=layout.dp // ep, ep=ep)
            self.expert_parallel = whole["ep"]


class _Fsdp:
    """Shards the modules of one stage, from the leaves up."""

    def __init__(self, meshes: _Meshes, layout: Layout) -> None:
        self._meshes = meshes
        self._cluster = layout.cluster
        # The experts of which no other rank has a copy.
        self._unshared: set[nn.Parameter] = set()

    def shard_experts(self, experts: nn.Module) -> None:
        if self._cluster.ep == 1:
            return
        mesh = self._meshes.experts
        if mesh.size() == 1:
            self._unshared.update(experts.parameters())
            return

        def split(stack: nn.Parameter) -> Shard:
            # A rank may have fewer experts than ranks to share them with.
            ranks = mesh.shape[-1]
            return Shard(1 if len(stack) % ranks and stack.shape[1] % ranks == 0 else 0)

        self._wrap(experts, mesh=mesh, shard_placement_fn=split)

    def shard(self, module: nn.Module) -> None:
        self._wrap(module, mesh=self._meshes.dense, ignored_params=self._unshared)

    def _wrap(self, module: Any, **options: Any) -> None:
        # Otherwise a pipeline would gather the weights again for each microbatch.
        if self._cluster.pp > 1 or not self._cluster.sharded:
            options["reshard_after_forward"] = False
        fully_shard(module, mp_policy=MixedPrecisionPolicy(reduce_dtype=torch.float32), **options)
        # The loss is divided by the tokens of all ranks already.
        module.set_gradient_divide_factor(1.0)
        module.set_force_sum_reduction_for_comms(True)


def _materialize(stage: LanguageModel, seed: int, device: torch.device, fsdp: _Fsdp | None) -> None:
    """A layer is sharded before the next is drawn."""
    decoder, experts = stage.model, stage.experts()
    table, decoder_type = decoder.get_input_embeddings(), decoder.config.dtype
    tied = stage.is_last and stage.lm_head.weight is getattr(table, "weight", None)
    for name, module in decoder.named_children():
        if module is not decoder.layers:
            draw_weights(stage, f"model.{name}", seed, device)
    if tied:
        stage.lm_head.weight = table.weight
    elif stage.is_last:
        draw_weights(stage, "lm_head", seed, device)
    for index, layer in enumerate(decoder.layers):
        if not list(layer.parameters()):
            continue
        draw_weights(stage, path := f"model.layers.{index}", seed, device)
        if fsdp is not None:
            for name in [name for name in experts if name.startswith(f"{path}.")]:
                fsdp.shard_experts(experts[name])
            for module in _of_another_type(layer, decoder_type):
                fsdp.shard(module)
            fsdp.shard(layer)
    if fsdp is not None:
        if isinstance(table, nn.Embedding) and not tied:
            fsdp.shard(table)
        fsdp.shard(stage)


def _of_another_type(layer: nn.Module, dtype: torch.dtype) -> list[nn.Module]:
    """Such as a router in fp32. FSDP2 reduces the gradients of one type together."""
    return [
        module
        for module in layer.modules()
        if any(tensor.requires_grad and tensor.dtype != dtype for tensor in module.parameters(recurse=False))
    ]


def _sum_in_fp32(_state: None, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:  # type: ignore[name-defined]
    gradients = bucket.buffer()
    work: Any = dist.all_reduce(gradients.float(), async_op=True)
    summed: torch.futures.Future[Tensor] = work.get_future().then(
        lambda done: gradients.copy_(done.value()[0])
    )
    return summed
