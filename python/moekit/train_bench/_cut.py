"""Cuts a config down: fewer layers, fewer experts, or tiny widths. Each function edits the text model's."""

from collections import Counter
from typing import Any

Config = dict[str, Any]
# The kinds of block in a layer, as `moekit.flops` names them.
Layer = tuple[str, ...]

_EXPERT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_TOP_K_KEYS = ("num_experts_per_tok", "experts_per_token", "moe_top_k", "moe_k")
_PER_LAYER_KEYS = (
    *("layer_types", "mlp_layer_types", "layers_block_type", "hybrid_override_pattern", "moe_layer_freq"),
    *("rope_theta", "partial_rotary_factors", "swiglu_limits", "swiglu_limits_shared", "attn_type_list"),
)
_LAYER_TYPES = {
    "gated_deltanet": "linear_attention",
    "sliding_attention": "sliding_attention",
    "chunked_attention": "chunked_attention",
}
# Head sizes stay, since RoPE's settings depend on them.
_TINY = {
    **dict.fromkeys(("hidden_size", "intermediate_size", "intermediate_size_mlp"), 64),
    **dict.fromkeys(("moe_intermediate_size", "moe_latent_size", "q_lora_rank", "kv_lora_rank"), 32),
    **dict.fromkeys(("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size"), 48),
    **dict.fromkeys(("num_attention_heads", "num_key_value_heads", "num_attention_groups"), 2),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads", "index_n_heads", "n_groups"), 2),
    **dict.fromkeys(("mamba_num_heads", "num_sliding_attention_heads"), 4),
    "share_expert_dim": 48,
    "chunk_size": 16,
    "vocab_size": 256,
}


def experts_of(config: Config) -> int:
    return next((config[key] for key in _EXPERT_KEYS if config.get(key)), 0)


def top_k_of(config: Config) -> int:
    return next((config[key] for key in _TOP_K_KEYS if config.get(key)), 0)


def fewest_layers(layers: list[Layer]) -> list[Layer]:
    """Layers that hold every kind of block between them, the commonest ones first."""
    common = [layer for layer, _ in Counter(layers).most_common()]
    missing = {block for layer in common for block in layer}
    chosen: list[Layer] = []
    while missing:
        chosen.append(max(common, key=lambda layer: len(missing.intersection(layer))))
        missing -= set(chosen[-1])
    return chosen


def choose_layers(layers: list[Layer], count: int) -> list[int]:
    """Indices: every kind of block, then every kind of layer, then the model's own proportions."""
    kept = Counter(fewest_layers(layers))
    if not len(kept) <= count <= len(layers):
        raise ValueError(
            f"--layers must be from {len(kept)}, which keeps a layer of each kind, "
            f"to {len(layers)}, got {count}"
        )
    present = Counter(layers)
    while kept.total() < count:
        left = [layer for layer in present if kept[layer] < present[layer]]
        kept[max(left, key=lambda layer: (kept[layer] == 0, present[layer] / (kept[layer] + 1)))] += 1
    places = {kind: [index for index, layer in enumerate(layers) if layer == kind] for kind in kept}
    return sorted(index for kind in kept for index in places[kind][: kept[kind]])


def keep_layers(config: Config, layers: list[Layer], indices: list[int]) -> None:
    config["num_hidden_layers"] = len(indices)
    config.pop("per_layer_config", None)
    for key in _PER_LAYER_KEYS:
        if isinstance(entries := config.get(key), list | str) and len(entries) >= len(layers):
            kept_entries = [entries[index] for index in indices]
            config[key] = "".join(kept_entries) if isinstance(entries, str) else kept_entries
    kept = [layers[index] for index in indices]
    _restate_experts(config, kept)
    _restate_attention(config, kept)


def _restate_experts(config: Config, layers: list[Layer]) -> None:
    """A rule that goes by a layer's number no longer holds."""
    sparse = [index for index, layer in enumerate(layers) if "experts" in layer]
    if "first_k_dense_replace" in config:
        config["first_k_dense_replace"] = min(sparse, default=len(layers))
    if "moe_layer_start_index" in config:
        config |= {"moe_layer_start_index": min(sparse), "moe_layer_end_index": max(sparse)}
    if "decoder_sparse_step" in config or "mlp_only_layers" in config:
        dense = [index for index in range(len(layers)) if index not in sparse]
        config |= {"decoder_sparse_step": 1, "mlp_only_layers": dense}
    if "moe_layers_enum" in config:
        config["moe_layers_enum"] = ",".join(map(str, sparse))
    if "interleave_moe_layer_step" in config:
        config["moe_layers"] = sparse


def _restate_attention(config: Config, layers: list[Layer]) -> None:
    types = [_LAYER_TYPES.get(layer[0], "full_attention") for layer in layers]
    if len(set(types)) > 1:
        config["layer_types"] = types
    if "chunked_attention" in types:
        config["no_rope_layers"] = [int(kind == "chunked_attention") for kind in types]
    if config["model_type"] == "glm_moe_dsa":
        config["indexer_types"] = ["full" if "indexer" in layer else "shared" for layer in layers]


def keep_experts(config: Config, count: int) -> list[str]:
    """Returns what else had to change."""
    if not 1 <= count <= experts_of(config):
        raise ValueError(f"--experts must be at most the model's {experts_of(config)}, got {count}")
    notes = []
    config |= {key: count for key in _EXPERT_KEYS if key in config}
    if top_k_of(config) > count:
        notes.append(f"Top-k falls from {top_k_of(config)} to {count}, the number of experts.")
        config |= {key: count for key in _TOP_K_KEYS if key in config}
    if groups := config.get("n_group"):
        # A group is scored by its two best experts.
        if count < 2:
            raise ValueError("--experts must be at least 2 for this model's router")
        size = count // groups
        if count % groups or size < 2 or size * config["topk_group"] < top_k_of(config):
            notes.append(f"The router's {groups} groups become one, as {count} experts do not fill them.")
            config |= {"n_group": 1, "topk_group": 1}
    return notes


def make_tiny(config: Config) -> None:
    config |= {key: min(size, config[key]) for key, size in _TINY.items() if config.get(key)}
    config |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0)
    if other := config.get("attention_other_setting"):
        other["num_attention_heads"] = _TINY["num_sliding_attention_heads"]
