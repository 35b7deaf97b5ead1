"""Checks a recipe's parallel sizes, and deals its layers out to pipeline stages."""

import math
from dataclasses import dataclass

from moekit.train_bench._recipe import Cluster, Recipe
from moekit.train_bench._text_config import TextConfig

_ONE_STAGE_A_RANK = ("1f1b", "gpipe")
_LOOPED = ("interleaved1f1b", "loopedbfs", "interleavedzerobubble")


@dataclass(frozen=True)
class Layout:
    cluster: Cluster
    dp: int
    # The local batches of one rank in a step.
    accumulation: int
    # The layers of each stage. Stage i is on pipeline rank i mod pp.
    stages: list[range]

    @property
    def is_replicated(self) -> bool:
        """Each process holds the whole model."""
        return not self.cluster.sharded and self.cluster.pp == self.cluster.ep == 1

    @property
    def description(self) -> str:
        cluster = self.cluster
        parts = [f"{'FSDP2' if cluster.sharded else 'DDP'} {self.dp}"] + [f"EP {cluster.ep}"] * (
            cluster.ep > 1
        )
        if cluster.pp > 1:
            details = f"{cluster.schedule}, {len(self.stages)} stages, microbatches of {cluster.microbatch}"
            parts.append(f"PP {cluster.pp} ({details})")
        return ", ".join(parts)

    def rows_at_once(self, recipe: Recipe) -> int:
        return self.cluster.microbatch if self.cluster.pp > 1 else recipe.local_batch

    def ids_shape(self, recipe: Recipe) -> list[int]:
        """Of one forward pass."""
        rows, tokens = self.rows_at_once(recipe), recipe.seq_len // self.cluster.cp
        return [1, rows * tokens] if recipe.packed else [rows, tokens]


def lay_out(recipe: Recipe, cluster: Cluster, config: TextConfig) -> Layout:
    """Raises ValueError, with every rule that the sizes break."""
    gpus, tp, cp, pp, ep = cluster.gpus, cluster.tp, cluster.cp, cluster.pp, cluster.ep
    if gpus % (tp * cp * pp):
        raise ValueError(f"tp_size × cp_size × pp_size, {tp * cp * pp}, must divide the {gpus} GPUs")
    dp = gpus // (tp * cp * pp)
    local, heads = recipe.local_batch, config.fields["num_attention_heads"]
    rules = {
        f"local_batch_size × the data-parallel size, {local} × {dp}, must divide global_batch_size, "
        f"{recipe.global_batch}": recipe.global_batch % (local * dp) == 0,
        f"ep_size, {ep}, must divide the {gpus // pp} GPUs of a pipeline stage": gpus // pp % ep == 0,
        f"ep_size, {ep}, must divide the {config.experts} experts": (config.experts or 1) % ep == 0,
        f"tp_size, {tp}, must divide the {heads} attention heads": heads % tp == 0,
        f"2 × cp_size, {2 * cp}, must divide the sequence length, {recipe.seq_len}": (
            cp == 1 or recipe.seq_len % (2 * cp) == 0
        ),
        f"pp_microbatch_size, {cluster.microbatch}, must divide local_batch_size, {local}": (
            pp == 1 or local % cluster.microbatch == 0
        ),
        f"{local // cluster.microbatch} microbatches are too few to fill {pp} pipeline ranks": (
            pp == 1 or local // cluster.microbatch >= pp
        ),
    }
    if broken := [rule for rule, holds in rules.items() if not holds]:
        raise ValueError("; ".join(broken))
    stages = _split(len(config.layers), _count_stages(cluster, len(config.layers)))
    return Layout(cluster, dp, recipe.global_batch // (local * dp), stages)


def lay_out_run(recipe: Recipe, cluster: Cluster, config: TextConfig, experts_implementation: str) -> Layout:
    """As `lay_out`, with the rules that only a real run has."""
    if cluster.tp > 1 or cluster.cp > 1:
        raise ValueError("tp_size and cp_size are planned by --dry-run, but not run")
    if cluster.ep > 1 and experts_implementation != "moekit":
        raise ValueError(f"ep_size, {cluster.ep}, needs moekit's experts, and not {experts_implementation}")
    if cluster.pp > 1 and config.fields.get("tie_word_embeddings"):
        raise ValueError("a pipeline cannot tie the head to the embedding")
    layout = lay_out(recipe, cluster, config)
    for stage in layout.stages[1:]:
        if "sparse_mla" in (first := config.layers[stage.start]) and "indexer" not in first:
            raise ValueError(
                f"no stage can start at layer {stage.start}, which uses an earlier layer's indexer"
            )
    return layout


def _count_stages(cluster: Cluster, layers: int) -> int:
    pp, schedule = cluster.pp, cluster.schedule
    if pp == 1:
        return 1
    if schedule not in _ONE_STAGE_A_RANK + _LOOPED:
        raise ValueError(
            f"pp_schedule must be one of {', '.join(_ONE_STAGE_A_RANK + _LOOPED)}, got {schedule!r}"
        )
    looped = schedule in _LOOPED
    stages = math.ceil(layers / cluster.layers_per_stage) if cluster.layers_per_stage else pp * (1 + looped)
    if stages % pp and cluster.rounding == "none":
        raise ValueError(
            f"layers_per_stage gives {stages} stages, which {pp} pipeline ranks cannot share: "
            "set round_virtual_stages_to_pp_multiple"
        )
    stages = pp * (math.ceil(stages / pp) if cluster.rounding == "up" else stages // pp)
    if (stages < 2 * pp) if looped else (stages != pp):
        raise ValueError(
            f"pp_schedule {schedule} needs {'at least 2 stages' if looped else '1 stage'} on each of the "
            f"{pp} pipeline ranks, but {layers} layers give {stages} stages"
        )
    if stages > layers:
        raise ValueError(f"{layers} layers cannot fill {stages} pipeline stages")
    return stages


def _split(layers: int, stages: int) -> list[range]:
    """The first stages take what is left over."""
    size, extra = divmod(layers, stages)
    starts = [stage * size + min(stage, extra) for stage in range(stages + 1)]
    return [range(starts[stage], starts[stage + 1]) for stage in range(stages)]
