"""Small, whole, seeded transformers models of each MoE family.

Every weight, bias and router bias is random, and scaled so that the experts reach their clamps.
"""

from dataclasses import dataclass, field

import pytest
import torch
import transformers

VOCAB = 97
HIDDEN = 64
INTER = 48
# The experts are within 1e-5 in fp32, and so is the loop that they replace. Later layers add to that.
FP32_LOGIT_ERROR = 1e-4

COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": HIDDEN,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "max_position_embeddings": 128,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
MIXTRAL = {"intermediate_size": INTER, "num_local_experts": 8, "num_experts_per_tok": 2}
QWEN = {"moe_intermediate_size": INTER, "num_experts": 8, "num_experts_per_tok": 3, "head_dim": 16}
DENSE = {"intermediate_size": 80}
QWEN_HYBRID = {
    "shared_expert_intermediate_size": 144,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
LATENT_ATTENTION = {
    "q_lora_rank": 32,
    "kv_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 16,
}
INDEXER = {"index_n_heads": 2, "index_head_dim": 16, "index_topk": 128}
GROUPED = {
    **DENSE,
    "moe_intermediate_size": INTER,
    "n_routed_experts": 16,
    "num_experts_per_tok": 4,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
}
DEEPSEEK = {**GROUPED, **LATENT_ATTENTION, "first_k_dense_replace": 1, "n_shared_experts": 2}
NEMOTRON = {
    **GROUPED,
    "num_hidden_layers": None,
    "head_dim": 16,
    "layers_block_type": ["full_attention", "moe"],
    "moe_shared_expert_intermediate_size": 144,
}


@dataclass(frozen=True)
class Family:
    model_type: str
    # Added to COMMON. None removes a setting.
    settings: dict
    # An MoE layer, and the name of its block within the decoder layer. Gemma 4 has no such module.
    layer: int = 1
    block: str = "mlp"
    # The model that holds this text model, where transformers has no causal LM of the text model alone.
    multimodal_type: str | None = None
    vision: dict = field(default_factory=dict)


DEEPSEEK_V4 = {
    "moe_intermediate_size": INTER,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "q_lora_rank": 32,
    "o_groups": 2,
    "o_lora_rank": 16,
    "partial_rotary_factor": 0.25,
    "layer_types": ["sliding_attention"] * 2,
    "mlp_layer_types": ["hash_moe", "moe"],
    "swiglu_limit": 3.0,
    **INDEXER,
}
SMALL_VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}

FAMILIES = {
    "mixtral": Family("mixtral", MIXTRAL),
    "phimoe": Family("phimoe", {**MIXTRAL, "router_jitter_noise": 0.2}),
    "olmoe": Family("olmoe", {"intermediate_size": INTER, "num_experts": 8, "num_experts_per_tok": 3}),
    "qwen2_moe": Family("qwen2_moe", {**QWEN, **DENSE, "shared_expert_intermediate_size": 144}),
    "qwen3_moe": Family("qwen3_moe", {**QWEN, **DENSE, "norm_topk_prob": True, "decoder_sparse_step": 2}),
    "qwen3_vl_moe": Family(
        "qwen3_vl_moe_text",
        {**QWEN, **DENSE, "rope_parameters": {"rope_theta": 1e4, "mrope_section": [4, 2, 2]}},
        multimodal_type="qwen3_vl_moe",
        vision={
            "depth": 1,
            "hidden_size": 32,
            "intermediate_size": 32,
            "num_heads": 2,
            "out_hidden_size": HIDDEN,
        }
        | {"num_position_embeddings": 4, "patch_size": 2, "deepstack_visual_indexes": []},
    ),
    "qwen3_next": Family("qwen3_next", {**QWEN, **DENSE, **QWEN_HYBRID}),
    "qwen3_5_moe": Family("qwen3_5_moe_text", {**QWEN, **QWEN_HYBRID}),
    "deepseek_v2": Family(
        "deepseek_v2", {**DEEPSEEK, "topk_method": "group_limited_greedy", "mlp_bias": True}
    ),
    "deepseek_v3": Family("deepseek_v3", DEEPSEEK),
    "deepseek_v32": Family("deepseek_v32", {**DEEPSEEK, **INDEXER}),
    "glm4_moe": Family("glm4_moe", {**GROUPED, "head_dim": 16, "n_group": 1, "topk_group": 1}),
    "glm4_moe_lite": Family("glm4_moe_lite", {**GROUPED, **LATENT_ATTENTION, "norm_topk_prob": False}),
    "glm_moe_dsa": Family("glm_moe_dsa", {**DEEPSEEK, **INDEXER}),
    "kimi_k25": Family(
        "deepseek_v3",
        {**DEEPSEEK, "n_group": 1, "topk_group": 1},
        multimodal_type="kimi_k25",
        vision=SMALL_VISION,
    ),
    "mistral4": Family("mistral4", DEEPSEEK, multimodal_type="mistral3", vision=SMALL_VISION),
    "deepseek_v4": Family("deepseek_v4", DEEPSEEK_V4),
    "deepseek_v4_hash": Family("deepseek_v4", DEEPSEEK_V4, layer=0),
    "kimi_linear": Family(
        "kimi_linear",
        {**DEEPSEEK, "n_routed_experts": None, "num_experts": 16, "q_lora_rank": None}
        | {
            "layer_types": ["linear_attention", "full_attention"],
            "linear_head_dim": 16,
            "linear_num_heads": 2,
        },
    ),
    "nemotron_h": Family("nemotron_h", NEMOTRON, block="mixer"),
    "nemotron_h_latent": Family(
        "nemotron_h", {**NEMOTRON, "moe_latent_size": 32, "mlp_bias": True}, block="mixer"
    ),
    "minimax_m2": Family("minimax_m2", {**MIXTRAL, "head_dim": 16}),
    "minimax_m3": Family(
        "minimax_m3_vl_text",
        {**MIXTRAL, "head_dim": 16, "rotary_dim": 8, "dense_intermediate_size": 80, "swiglu_limit": 3.0}
        | {"shared_intermediate_size": 144, "mlp_layer_types": ["dense", "sparse"]},
        multimodal_type="minimax_m3_vl",
        vision=SMALL_VISION,
    ),
    "step3p7": Family(
        "step3p5",
        {**DENSE, "moe_intermediate_size": INTER, "n_routed_experts": 8, "num_experts_per_tok": 3}
        | {"head_dim": 16, "sliding_window": 64, "share_expert_dim": 144, "moe_router_scaling_factor": 3.0}
        | {"mlp_layer_types": ["dense", "sparse"], "swiglu_limits": [0, 2], "swiglu_limits_shared": [0, 3]},
        multimodal_type="step3p7",
        vision={"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 56},
    ),
    "gpt_oss": Family("gpt_oss", {**MIXTRAL, "head_dim": 16}),
    "llama4": Family(
        "llama4_text",
        {**MIXTRAL, "head_dim": 16, "intermediate_size_mlp": 80, "interleave_moe_layer_step": 2},
        block="feed_forward",
    ),
    "granitemoe": Family("granitemoe", MIXTRAL, block="block_sparse_moe"),
    "gemma4": Family(
        "gemma4_text",
        {**DENSE, "enable_moe_block": True, "num_experts": 8, "top_k_experts": 3, "head_dim": 16}
        | {"moe_intermediate_size": INTER, "global_head_dim": 16, "hidden_size_per_layer_input": 0}
        | {"layer_types": ["sliding_attention", "full_attention"]},
        block="",
    ),
    "ernie4_5_moe": Family(
        "ernie4_5_moe",
        {**DENSE, "moe_intermediate_size": INTER, "moe_num_experts": 8, "moe_k": 3, "use_bias": True},
    ),
    "longcat_flash": Family(
        "longcat_flash",
        {**LATENT_ATTENTION, "num_layers": 2, "num_hidden_layers": 4, "head_dim": 8, "ffn_hidden_size": 80}
        | {"expert_ffn_hidden_size": INTER, "n_routed_experts": 8, "zero_expert_num": 4, "moe_topk": 3},
    ),
}


def tiny_config(name, **overrides):
    """The family's config. Skips the test if this transformers lacks the family."""
    family = FAMILIES[name]
    model_type = family.multimodal_type or family.model_type
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {model_type}")
    settings = {
        key: value for key, value in (COMMON | family.settings | overrides).items() if value is not None
    }
    if family.multimodal_type is None:
        return transformers.AutoConfig.for_model(model_type, **settings)
    text = {"model_type": family.model_type, **settings}
    return transformers.AutoConfig.for_model(model_type, text_config=text, vision_config=dict(family.vision))


def tiny_model(name, dtype=torch.float32, seed=0, **overrides):
    """The family's model in eval mode, with transformers' own loop over the experts.

    It takes `input_ids` and gives `logits`. `overrides` replace settings of the text model's config.
    """
    config = tiny_config(name, **overrides)
    multimodal = FAMILIES[name].multimodal_type is not None
    auto = transformers.AutoModelForImageTextToText if multimodal else transformers.AutoModelForCausalLM
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = auto.from_config(config, dtype=dtype, experts_implementation="eager")
        for tensor_name, tensor in model.state_dict().items():
            _randomize(tensor_name, tensor, config)
    return model.eval()


def _randomize(name, tensor, config):
    if name.endswith("tid2eid"):
        tensor.copy_(torch.rand(len(tensor), config.n_routed_experts).argsort()[:, : tensor.shape[1]])
    elif name.endswith("e_score_correction_bias"):
        tensor.normal_(0, 0.1)
    elif name.endswith(("router.scale", "per_expert_scale")):
        tensor.uniform_(1, 4)
    elif name.endswith(("proj.bias", "proj_bias", "router.bias")):
        tensor.normal_(0, 0.5)
    elif "expert" in name and ("up_proj" in name or "gate_proj" in name):
        # Sums of unit inputs then have a deviation of 3, which passes every clamp now and then.
        tensor.normal_(0, 3 / HIDDEN**0.5)
    elif name.endswith(("down_proj", "down_proj.weight")):
        tensor.normal_(0, 0.25 / INTER**0.5)
    elif tensor.dim() == 2 and name.endswith(".weight"):
        tensor.normal_(0, 1 / tensor.shape[1] ** 0.5)


def moe_block(model, name):
    """The module of the family's MoE layer; for Gemma 4, the decoder layer with `router` and `experts`."""
    family = FAMILIES[name]
    text_model = getattr(model.model, "language_model", model.model)
    return text_model.layers[family.layer].get_submodule(family.block)


def token_ids(count, seed=0):
    """[1, count], for the model's `input_ids`."""
    return torch.randint(3, VOCAB, (1, count), generator=torch.Generator().manual_seed(seed))


def logits_of(model):
    with torch.no_grad():
        return model(input_ids=token_ids(24).to(model.device), use_cache=False).logits


def count_layers(model):
    return sum(name.endswith(".experts") for name, _ in model.named_modules())
