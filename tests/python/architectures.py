"""Finds the MoE architectures of the installed transformers, and shrinks each one's default config."""

import copy
import dataclasses
import inspect
import re
from importlib import import_module
from pathlib import Path

import torch
import transformers

from tiny_models import COMMON, HIDDEN, INTER, token_ids

EXPERTS = 8
_MOST_PARAMETERS = 10**7
# A class that uses the experts interface, or whose name says that it holds experts.
_EXPERTS_CLASS = re.compile(
    r"^@use_experts_implementation\b[^:]*?^class (\w+)|^class (\w*(?:Experts|MoE|Moe))\((?:torch\.)?nn\.",
    re.M,
)

# Each is set if the config has such a field. The first pattern that matches wins.
_SIZES = {
    "hidden_size|d_model": HIDDEN,
    "(moe_|expert_|expert_ffn_|ffn_)?(intermediate|hidden)_size|d_ff": INTER,
    r"\w*intermediate_size\w*|share_expert_dim|\w*ffn_dim": 80,
    "num_hidden_layers|num_(decoder_)?layers|n_layers|(en|de)coder_layers": 4,
    "num_attention_heads|num_key_value_heads|n(um)?_heads|(en|de)coder_attention_heads": 4,
    "num_experts|num_local_experts|n_routed_experts|moe_num_experts": EXPERTS,
    "num_experts_per_tok(en)?|top_k_experts|moe_topk|moe_top_k|moe_k": 2,
    "n_group|topk_group|first_k_dense_replace|num_dense_layers": 1,
    r"\w*lora_rank|moe_latent_size": 32,
    r"(unpadded_)?vocab_size\w*": COMMON["vocab_size"],
    "(pad|bos|eos)_token_id": 0,
    r"linear_\w*head_dim|(\w*_)?(ssm_state_size|d_state)": 16,
    r"(linear|mamba|index)_(n|num)_\w*heads": 4,
    r"\w*chunk_size": 32,
    # Low enough for the experts to reach it.
    "swiglu_limit": 3.0,
}
_INDEXER = {"n_heads": 2, "kv_heads": 1, "head_dim": 256, "budget": 32, "compress_ratio": 4}
# Where the defaults have no experts, or make no model with the sizes above.
_SETTINGS = {
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "clip_qkv": 8},
        "ffn_config": {"ffn_hidden_size": INTER, "moe_num_experts": EXPERTS, "moe_top_k": 2},
    },
    "deepseek_ocr2": {"mlp_layer_types": ["dense", "sparse"] * 2},
    "doge": {"is_moe": True},
    "dots1": {"n_shared_experts": 1},
    "dots3_note": {"layer_types": ["indexed_attention"] * 4},
    "ernie4_5_vl_moe": {
        "moe_intermediate_size": [INTER, 32],
        "rope_parameters": {"mrope_section": [3, 3, 2]},
    },
    "gemma4": {"enable_moe_block": True},
    "glm4v_moe": {"rope_parameters": {"mrope_section": [2, 1, 1]}},
    "hunyuan_v1_moe": {"head_dim": 16},
    "kolibri1_1": {"num_key_value_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "nemotron_h": {"n_groups": 2},
    "qwen3_omni_moe": {"shared_expert_intermediate_size": 80},
    "qwen4_exp": {f"indexer_{name}": size for name, size in _INDEXER.items()},
    "step3p7": {"sliding_window": 16},
    "vitpose_backbone": {"part_features": 16},
    "zaya": {"num_experts_per_tok": 1},
}


def moe_packages():
    """Reads the sources, as importing every model would take minutes."""
    files = sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py"))
    return [file.parent.name for file in files if _EXPERTS_CLASS.search(file.read_text())]


def tiny_architectures(package):
    """Tiny models with their inputs, which between them hold each of the package's classes of experts."""
    source = import_module(f"transformers.models.{package}.modeling_{package}")
    found = _EXPERTS_CLASS.findall(inspect.getsource(source))
    wanted = {name for name, _ in found if name} or {name for _, name in found}
    models, failures = [], []
    for kind in _text_models(source):
        try:
            with torch.device("meta"):
                outline = kind._from_config(_tiny_config(kind.config_class, _SETTINGS.get(package, {})))
        except Exception as error:
            failures.append(f"{kind.__name__}: {error!r}")
            continue
        if held := wanted & {type(module).__name__ for module in outline.modules()}:
            assert outline.num_parameters() < _MOST_PARAMETERS, f"{kind.__name__} needs settings of its own"
            models.append((_randomized(kind, outline.config), _inputs(kind)))
            wanted -= held
        if not wanted:
            return models
    raise AssertionError(f"no tiny model holds {wanted}: {failures}")


def _text_models(source):
    """Those with a language-model head first, and those with a vision or audio tower last."""
    kinds = [
        kind
        for kind in vars(source).values()
        if isinstance(kind, type)
        and issubclass(kind, transformers.PreTrainedModel)
        and kind.__module__ == source.__name__
        and not kind.__name__.endswith("PreTrainedModel")
    ]
    heads = ("ForCausalLM", "ForTokenClassification", "ForConditionalGeneration")
    return sorted(kinds, key=lambda k: (len(k.config_class.sub_configs), not k.__name__.endswith(heads)))


def _tiny_config(kind, own_settings):
    settings = {}
    for field in dataclasses.fields(kind):
        size = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, field.name)), None)
        if size is not None:
            settings[field.name] = size
    return kind(**settings | copy.deepcopy(own_settings))


@torch.no_grad()
def _randomized(kind, config):
    """Large enough for the experts to reach their clamps, and to weigh in the logits."""
    model = kind._from_config(config, experts_implementation="eager", attn_implementation="eager")
    for name, tensor in model.named_parameters():
        if name.endswith("bias"):
            tensor.normal_(0, 0.1)
        elif (tensor.dim() == 3 and "conv" not in name) or name.endswith((".w1", ".v1", ".w2")):
            tensor.normal_(0, (0.25 if re.search("down|w2|fc2|output_linear", name) else 3) / HIDDEN**0.5)
        elif tensor.dim() == 2:
            tensor.normal_(0, tensor.shape[1] ** -0.5)
    return model.eval()


def _inputs(kind):
    takes = inspect.signature(kind.forward).parameters
    inputs = {name: token_ids(24) for name in ("input_ids", "decoder_input_ids") if name in takes}
    if "moe_mm_token_type_ids" in takes:
        # ERNIE has other experts for an image's tokens.
        inputs["moe_mm_token_type_ids"] = token_ids(24) % 2
    if "Talker" in kind.__name__:
        inputs = {"inputs_embeds": torch.randn(1, 24, HIDDEN)}
    return inputs | {"use_cache": False}
