"""Every MoE architecture of the installed transformers, including those that came after this file."""

import copy
from unittest import mock

import pytest
import torch

import moekit
from architectures import moe_packages, tiny_architectures
from moekit._transformers import weights
from plain_torch import row_errors
from tiny_models import FP32_LOGIT_ERROR

pytestmark = pytest.mark.usefixtures("one_thread")

# docs/transformers.md lists these.
REFUSED = {
    "doge": "each expert is one neuron",
    "vitpose_backbone": "each expert is one linear layer",
    "nllb_moe": "each expert is a module of its own",
    "switch_transformers": "each expert is a module of its own",
}


@torch.no_grad()
def logits_of(model, inputs):
    """The last hidden state, if transformers has no head for the text model alone."""
    output = model(**{name: v.to(model.device) if torch.is_tensor(v) else v for name, v in inputs.items()})
    return output.logits if "logits" in output else output.last_hidden_state


def test_the_search_finds_both_kinds():
    assert {"mixtral", "gpt_oss", "qwen3_omni_moe", "llama4", "dbrx", "jetmoe", *REFUSED} < set(
        moe_packages()
    )


@pytest.mark.parametrize("package", moe_packages())
def test_each_architecture_matches_or_is_refused(package, device, layers_run):
    for model, inputs in tiny_architectures(package):
        if package in REFUSED:
            with pytest.raises(NotImplementedError, match=REFUSED[package]):
                moekit.patch(model)
            continue
        expected = logits_of(model.to(device), inputs)
        assert not layers_run
        ending = ".mlp" if package == "jetmoe" else ".experts"
        layers = [m for name, m in model.named_modules() if hasattr(m, "has_gate") or name.endswith(ending)]
        if hasattr(layers[0], "has_gate"):
            by_name = copy.deepcopy(model)
            by_name.set_experts_implementation("moekit")
            assert row_errors(logits_of(by_name, inputs), expected).max() < FP32_LOGIT_ERROR
            assert len(layers_run) >= len(layers)
            layers_run.clear()

        assert moekit.patch(model) == len(layers)
        assert row_errors(logits_of(model, inputs), expected).max() < FP32_LOGIT_ERROR
        # A looped model runs a layer several times.
        assert len(layers_run) >= len(layers)
        # The comparison would have seen a fault in the experts.
        with mock.patch.object(
            weights, "fused_experts", lambda *a, **k: 1.1 * moekit.fused_experts(*a, **k) + 0.01
        ):
            assert row_errors(logits_of(model, inputs), expected).max() > 10 * FP32_LOGIT_ERROR
        layers_run.clear()
