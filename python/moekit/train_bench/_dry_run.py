"""What each pipeline stage would hold and pass on, from a model on the meta device."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from moekit.train_bench._layout import Layout
from moekit.train_bench._model import LOSS_BUFFERS, TORCH_DTYPES, LanguageModel
from moekit.train_bench._recipe import Recipe
from moekit.train_bench._text_config import TextConfig

_GIB = 2**30
_MEMORY = ("weights", "gradients", "optimizer", "gathered", "activations", "total")


def plan(recipe: Recipe, config: TextConfig, layout: Layout, model: LanguageModel) -> dict[str, Any]:
    cluster = layout.cluster
    ids = layout.ids_shape(recipe)
    hidden, logits = [*ids, model.lm_head.in_features], [*ids, model.lm_head.out_features]
    last = len(layout.stages) - 1
    stages = [
        {
            "stage": index,
            "rank": index % cluster.pp,
            "layers": list(layers),
            "input": ids if index == 0 else hidden,
            "output": logits if index == last else hidden,
            "params": sum(tensor.numel() for tensor in _parameters(_modules_of(model, layout, index))),
        }
        for index, layers in enumerate(layout.stages)
    ]
    experts: Any = next(iter(model.experts().values()), nn.Module())
    return {
        "gpus": cluster.gpus,
        "dp": layout.dp,
        "tp": cluster.tp,
        "cp": cluster.cp,
        "pp": cluster.pp,
        "ep": cluster.ep,
        "accumulation": layout.accumulation,
        "expert_shapes": {
            name: [len(tensor) // cluster.ep, *tensor.shape[1:]]
            for name, tensor in experts.named_parameters(recurse=False)
        },
        "stages": stages,
        "memory_bytes": [_memory(recipe, config, layout, model, rank) for rank in range(cluster.pp)],
    }


def plan_lines(planned: dict[str, Any]) -> Iterator[str]:
    sizes = ", ".join(f"{kind.upper()} {planned[kind]}" for kind in ("dp", "tp", "cp", "pp", "ep"))
    yield f"GPUs: {planned['gpus']}, as {sizes}; local batches a step: {planned['accumulation']}"
    if shapes := planned["expert_shapes"]:
        yield f"A GPU's experts: {', '.join(f'{name} {shape}' for name, shape in shapes.items())}"
    yield f"\n{'stage':>5}{'rank':>6}  {'layers':<9}{'parameters':>16}  input -> output"
    for stage in planned["stages"]:
        layers = f"{stage['layers'][0]}-{stage['layers'][-1]}"
        yield (
            f"{stage['stage']:>5}{stage['rank']:>6}  {layers:<9}{stage['params']:>16,}  "
            f"{stage['input']} -> {stage['output']}"
        )
    yield "\nEstimated GiB on each GPU of a pipeline rank"
    yield f"{'rank':>5}" + "".join(f"{name:>13}" for name in _MEMORY)
    for rank, memory in enumerate(planned["memory_bytes"]):
        yield f"{rank:>5}" + "".join(f"{memory[name] / _GIB:>13.2f}" for name in _MEMORY)


def _modules_of(model: LanguageModel, layout: Layout, stage: int) -> list[nn.Module]:
    decoder = model.model
    table = decoder.get_input_embeddings()
    modules = [decoder.layers[index] for index in layout.stages[stage]]
    if stage == 0:
        modules.append(table)
    if stage == len(layout.stages) - 1:
        modules += [child for child in decoder.children() if child not in (table, decoder.layers)]
        modules.append(model.lm_head)
    return modules


def _parameters(modules: Iterable[nn.Module]) -> list[Tensor]:
    """A tied head counts once."""
    return list(nn.ModuleList(modules).parameters())


def _memory(
    recipe: Recipe, config: TextConfig, layout: Layout, model: LanguageModel, rank: int
) -> dict[str, int]:
    cluster = layout.cluster
    size = TORCH_DTYPES[recipe.dtype].itemsize
    stages = range(rank, len(layout.stages), cluster.pp)
    modules = [module for stage in stages for module in _modules_of(model, layout, stage)]
    shards = cluster.gpus // cluster.pp if cluster.sharded else 1

    def elements(parts: list[nn.Module], sharded: bool, trainable: bool = False) -> int:
        """What one GPU stores of them, or computes with."""
        return sum(
            tensor.numel() // (shards if sharded else cluster.ep if ".experts." in name else cluster.tp)
            for name, tensor in nn.ModuleList(parts).named_parameters()
            if tensor.requires_grad or not trainable
        )

    gradients = elements(modules, cluster.sharded, trainable=True)
    largest = max(elements([module], False) + elements([module], False, True) for module in modules)

    # A whole local batch may be in flight.
    tokens = recipe.local_batch * recipe.seq_len // cluster.cp
    layers = [model.model.layers[index] for stage in stages for index in layout.stages[stage]]
    saved = [_saved_width(layer, config) // cluster.tp for layer in layers]
    kept = len(layers) * model.lm_head.in_features if recipe.checkpointing else sum(saved)
    logits = model.lm_head.out_features if rank == cluster.pp - 1 else 0
    loss = LOSS_BUFFERS * logits * (4 if recipe.fp32_loss else size)
    passing = tokens if cluster.pp == 1 else tokens * cluster.microbatch // recipe.local_batch
    parts = {
        "weights": size * elements(modules, cluster.sharded),
        "gradients": size * gradients,
        "optimizer": 2 * size * gradients,
        "gathered": size * largest if shards > 1 else 0,
        "activations": tokens * kept * size + passing * max(loss, 2 * max(saved) * size),
    }
    return parts | {"total": sum(parts.values())}


def _saved_width(layer: nn.Module, config: TextConfig) -> int:
    """The values that a layer keeps for each token: about the input and output of each matrix."""
    linear = [
        module
        for name, module in layer.named_modules()
        if isinstance(module, nn.Linear) and "lora_" not in name
    ]
    stacks = [tensor for name, tensor in layer.named_parameters() if name.endswith("down_proj")]
    width = sum(module.in_features + module.out_features for module in linear)
    return width + sum(2 * config.top_k * (tensor.shape[1] + tensor.shape[2]) for tensor in stacks)
