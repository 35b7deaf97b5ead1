"""vLLM's whole engine, which its wheel can start only on a GPU."""

import pytest
import torch

import vllm_support  # noqa: F401
from plain_torch import row_errors
from test_quantized_checkpoints import write_gpt_oss
from tiny_models import VOCAB, tiny_model, token_ids

pytestmark = pytest.mark.gpu


def write_qwen(folder, **overrides):
    model = tiny_model("qwen3_moe", decoder_sparse_step=1, **overrides)
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("compiled", [False, True], ids=["whole graphs", "compiled"])
@pytest.mark.parametrize("write", [write_qwen, write_gpt_oss], ids=["bf16", "mxfp4"])
def test_generation_under_cuda_graphs_follows_transformers(write, compiled, tmp_path, capfd):
    from vllm import LLM, SamplingParams

    model = write(tmp_path, head_dim=64)
    graphs = {} if compiled else {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}
    llm = LLM(
        str(tmp_path),
        dtype="bfloat16",
        skip_tokenizer_init=True,
        attention_backend="TRITON_ATTN",
        compilation_config=graphs | {"cudagraph_capture_sizes": [1, 4]},
        kernel_config={"enable_jit_warmup": False, "enable_cutedsl_warmup": False},
        max_num_seqs=4,
        max_num_batched_tokens=128,
        max_logprobs=VOCAB,
        logprobs_mode="raw_logits",
        gpu_memory_utilization=0.02,
        kv_cache_memory_bytes=1 << 24,
    )
    # Three sequences leave a padding token in the graph of four.
    prompts = [token_ids(5 + seed, seed)[0].tolist() for seed in range(3)]
    sampling = SamplingParams(temperature=0, max_tokens=16, ignore_eos=True, logprobs=VOCAB, detokenize=False)
    results = [
        result.outputs[0] for result in llm.generate([{"prompt_token_ids": p} for p in prompts], sampling)
    ]
    served = torch.tensor([[step[t].logprob for t in range(VOCAB)] for r in results for step in r.logprobs])

    def logits(model):
        sequences = [torch.tensor([[*p, *r.token_ids[:-1]]]) for p, r in zip(prompts, results, strict=True)]
        with torch.no_grad():
            return torch.cat([model(ids).logits[0, -16:] for ids in sequences])

    exact = logits(model)
    errors = [row_errors(rounded, exact).median() for rounded in (served, logits(model.bfloat16()))]
    # In bf16 a few tokens choose other experts, in transformers too.
    assert errors[0] < 2 * errors[1]
    assert "moekit ran " in capfd.readouterr().out
