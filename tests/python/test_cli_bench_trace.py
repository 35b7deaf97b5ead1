import pytest
import torch
from safetensors.torch import load_file, save_file

import moekit
from bench_support import QUICK, SMALL, bench
from run_support import moekit as program
from tiny_models import FAMILIES, tiny_model, token_ids


def run(model, tokens):
    with torch.no_grad():
        return model(input_ids=token_ids(tokens).to(model.device), use_cache=False).logits


def save_trace(path, *layers, experts=8, version=1):
    tensors = {f"ids.{index}": torch.tensor(ids) for index, ids in enumerate(layers)}
    counts = torch.tensor([experts] * len(layers))
    save_file({"trace_version": torch.tensor([version]), "experts": counts, **tensors}, path)
    return path


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_is_recorded_without_a_change(name, tmp_path):
    model = tiny_model(name)
    expected = run(model, 12)
    with moekit.trace.record(model) as trace:
        assert torch.equal(run(model, 12), expected)
    run(model, 5)
    assert list(trace.ids()) == [name for name, _ in model.named_modules() if name.endswith(".experts")]
    for ids in trace.ids().values():
        assert [len(set(token)) for token in ids.tolist()] == [ids.shape[1]] * 12
    trace.save(tmp_path / "trace")
    assert [file.name for file in tmp_path.iterdir()] == ["trace"]


def test_a_recorded_model_replays_its_own_choices(device, tmp_path):
    model = tiny_model("mixtral").to(device)
    moekit.patch(model)
    with moekit.trace.record(model, max_tokens=3) as trace, torch.no_grad():
        output = model(input_ids=token_ids(2).to(device), output_router_logits=True)
        run(model, 7)
    trace.save(tmp_path / "trace")
    ids = load_file(tmp_path / "trace")["ids.0"]
    assert ids.shape == (3, 2)
    assert ids[:2].tolist() == output.router_logits[0].topk(2).indices.tolist()

    options = ["--trace", tmp_path / "trace", "--trace-layer", "0", "--tokens", "3,100", "--device", device]
    rows = bench(*SMALL, *options)["results"]
    assert [row["experts_touched"] for row in rows] == [len(ids.unique())] * 2


def test_a_replay_takes_its_routings_from_all_layers(tmp_path):
    trace = save_trace(tmp_path / "trace", [[0, 0]] * 2, [[0, 1], [2, 7]])
    (row,) = bench(*SMALL, "--trace", trace, "--tokens", "2")["results"]
    # Eight routings from each layer, taken in turn until every copy of the weights has had as many calls.
    calls = 16 + -16 % row["weight_copies"]
    touched = [1 if call % 16 < 8 else 4 for call in range(calls)]
    assert row["experts_touched"] == pytest.approx(sum(touched) / calls)


def test_what_cannot_be_recorded_is_refused(tmp_path):
    with pytest.raises(ValueError, match="has no MoE layer"), moekit.trace.record(torch.nn.Linear(1, 1)):
        pass
    with moekit.trace.record(tiny_model("mixtral")) as trace, pytest.raises(ValueError, match="is empty"):
        trace.save(tmp_path / "trace")


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda path: save_trace(path, [[0, 1]], version=2), "version 2"),
        (lambda path: save_trace(path, [[0, 8]]), "holds 8"),
        (lambda path: save_trace(path, [[0, -1]]), "holds -1"),
        (lambda path: save_trace(path, [[0, 2**32]]), "holds 4294967296"),
        (lambda path: save_trace(path, [0, 1]), "must have 2 dimensions"),
        (lambda path: save_trace(path, [[0.0, 1.0]]), "must be I32 or I64"),
        (lambda path: save_trace(path, [[0, 1, 2]]), "a layer of 8 experts, top-3"),
        (lambda path: save_trace(path, [[0, 1]], experts=16), "a layer of 16 experts"),
        (lambda path: save_file({"x": torch.zeros(1)}, path), "is no routing trace"),
        (lambda path: path.write_bytes(save_trace(path, [[0, 1]]).read_bytes()[:-1]), "truncated"),
    ],
)
def test_a_bad_trace_is_refused_by_name(tmp_path, write, cause):
    write(tmp_path / "bad.trace")
    process = program("bench", *SMALL, *QUICK, "--trace", tmp_path / "bad.trace")
    assert (process.returncode, process.stdout) == (2, "")
    assert "bad.trace" in process.stderr
    assert cause in process.stderr
