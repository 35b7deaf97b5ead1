"""A recipe: NeMo Automodel's benchmark YAML, read as data. A `_target_` is never imported."""

from dataclasses import dataclass
from pathlib import Path

from moekit.train_bench._fields import Fields

GPUS_PER_NODE = 8
DTYPES = {"bfloat16": "bf16", "float32": "fp32"}


@dataclass(frozen=True)
class Optimizer:
    name: str
    lr: float
    betas: tuple[float, float]
    eps: float
    weight_decay: float


@dataclass(frozen=True)
class Lora:
    rank: int
    alpha: float
    moe_rank_scaling: bool
    # Module names, or patterns with `*`.
    targets: tuple[str, ...]
    excluded: tuple[str, ...]


@dataclass(frozen=True)
class Cluster:
    gpus: int = 1
    tp: int = 1
    cp: int = 1
    pp: int = 1
    ep: int = 1
    sharded: bool = True
    schedule: str = "1f1b"
    microbatch: int = 1
    # Zero leaves the number of stages to the schedule.
    layers_per_stage: int = 0
    rounding: str = "none"


@dataclass(frozen=True)
class Recipe:
    path: Path
    model: str
    dtype: str
    seed: int
    warmup_steps: int
    # The warm-up steps are among them.
    steps: int
    peak_tflops: float
    global_batch: int
    local_batch: int
    seq_len: int
    packed: bool
    balanced_router: bool
    checkpointing: bool
    fp32_loss: bool
    timeout_minutes: int
    optimizer: Optimizer
    lora: Lora | None
    cluster: Cluster
    # The keys that nothing reads, and those that only `cluster` does.
    ignored_keys: tuple[str, ...]
    cluster_keys: tuple[str, ...]


def read_recipe(path: Path) -> Recipe:
    fields = Fields(path)
    every_key = fields.unread()
    cluster = _cluster(fields)
    cluster_keys = set(every_key) - set(fields.unread())
    packed_size = fields.integer("packed_sequence.packed_sequence_size", 0, lowest=0)
    return Recipe(
        path=path,
        model=_model_name(fields),
        dtype=_dtype(fields),
        seed=fields.integer("seed", 0, lowest=0),
        warmup_steps=fields.integer("benchmark.warmup_steps", lowest=0),
        steps=fields.integer("step_scheduler.max_steps"),
        peak_tflops=fields.number("benchmark.peak_tflops"),
        global_batch=fields.integer("step_scheduler.global_batch_size"),
        local_batch=fields.integer("step_scheduler.local_batch_size"),
        seq_len=packed_size or fields.integer("dataset.seq_len"),
        packed=packed_size > 0,
        balanced_router=fields.flag("model.backend.fake_balanced_gate", False),
        checkpointing=fields.flag("distributed.activation_checkpointing", False),
        fp32_loss=fields.flag("loss_fn.fp32_upcast", True),
        timeout_minutes=fields.integer("dist_env.timeout_minutes", 10),
        optimizer=_optimizer(fields),
        lora=_lora(fields) if fields.has_section("peft") else None,
        cluster=cluster,
        ignored_keys=tuple(fields.unread()),
        cluster_keys=tuple(key for key in every_key if key in cluster_keys),
    )


def _model_name(fields: Fields) -> str:
    """Empty if the recipe names none, which leaves it to --config."""
    name = "pretrained_model_name_or_path"
    return fields.text(f"model.config.{name}", "") or fields.text(f"model.{name}", "")


def _dtype(fields: Fields) -> str:
    spellings = {
        spelling: short for name, short in DTYPES.items() for spelling in (name, f"torch.{name}", short)
    }
    return spellings[fields.text("model.torch_dtype", "bfloat16", list(spellings))]


def _optimizer(fields: Fields) -> Optimizer:
    # Any other target is left unread, and so is named among the ignored keys.
    name = "Adam"
    if fields.peek("optimizer._target_") in ("torch.optim.Adam", "torch.optim.AdamW"):
        name = fields.text("optimizer._target_").removeprefix("torch.optim.")
    return Optimizer(
        name=name,
        lr=fields.number("optimizer.lr", 1e-4),
        betas=fields.pair("optimizer.betas", (0.9, 0.999)),
        eps=fields.number("optimizer.eps", 1e-8),
        weight_decay=fields.number("optimizer.weight_decay", 0.01 if name == "AdamW" else 0),
    )


def _lora(fields: Fields) -> Lora:
    # The adapters have no dropout, so any other value is among the ignored keys.
    if fields.peek("peft.dropout") == 0:
        fields.number("peft.dropout")
    excluded = fields.texts("peft.exclude_modules")
    targets = ("*",) if fields.flag("peft.match_all_linear", False) else fields.texts("peft.target_modules")
    if not targets and not excluded:
        fields.refuse("peft.target_modules", "a list of names")
    return Lora(
        rank=fields.integer("peft.dim"),
        alpha=fields.number("peft.alpha"),
        moe_rank_scaling=fields.flag("peft.moe_rank_scaling", False),
        targets=targets or ("*",),
        excluded=excluded,
    )


def _cluster(fields: Fields) -> Cluster:
    tp, cp, pp, ep = (fields.integer(f"distributed.{kind}_size", 1) for kind in ("tp", "cp", "pp", "ep"))
    pipeline = "distributed.pipeline"
    return Cluster(
        gpus=GPUS_PER_NODE * fields.integer("benchmark.num_nodes", 1),
        tp=tp,
        cp=cp,
        pp=pp,
        ep=ep,
        sharded=fields.text("distributed.strategy", "fsdp2", ("fsdp2", "megatron_fsdp", "ddp")) != "ddp",
        schedule=fields.text(f"{pipeline}.pp_schedule", "1f1b").lower(),
        microbatch=fields.integer(f"{pipeline}.pp_microbatch_size", 1),
        layers_per_stage=fields.integer(f"{pipeline}.layers_per_stage", 0, lowest=0),
        rounding=fields.text(
            f"{pipeline}.round_virtual_stages_to_pp_multiple", "none", ("up", "down", "none")
        ),
    )
