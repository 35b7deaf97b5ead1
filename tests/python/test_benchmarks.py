"""The scripts of benchmarks/ that run in PyTorch, on the CPU and at tiny sizes."""

import importlib
import json
import sys
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
import torch

import moekit
from bench_support import ROOT

pytestmark = pytest.mark.usefixtures("one_thread")

TINY = ["--device", "cpu", "--shapes", "4x2x128x128", "--tokens", "1,70", "--time-ms", "1"]


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs a script in this process, and returns its exit code and what it printed."""

    def run_script(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        code = importlib.import_module(name).main()
        return code, capsys.readouterr()

    return run_script


def saved_peers(folder, format):
    return json.loads((folder / f"4x2x128x128.{format}.json").read_text())["peers"]


def test_training_is_timed_and_checked_against_transformers(run):
    code, printed = run("training", *TINY[:4], "--tokens", "70", "--time-ms", "1", "--transformers")
    assert code == 0, printed
    shape, tokens, _, _, saved, _, _, error = printed.out.splitlines()[3].split()
    assert (shape, tokens) == ("4x2x128x128", "70")
    # x and GEMM 1's output take 1280 bytes a token, and the routing 16.
    assert saved == f"{1296 / 1280:.3f}x"
    assert 0 < float(error) < 2e-2
    assert "The targets are for" in printed.out


def test_training_takes_adapters_and_names_bad_input(run):
    code, printed = run("training", *TINY, "--format", "mxfp4", "--rank", "4")
    assert code == 0, printed
    assert printed.out.count("4x2x128x128") == 2
    code, printed = run("training", *TINY, "--format", "fp3")
    assert code == 2
    assert "fp3" in printed.err


def test_one_command_times_checks_and_writes_the_page(run, tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "Before\n<!-- begin peers-bf16-zipf-presets -->\nstale\n<!-- end peers-bf16-zipf-presets -->\nAfter\n"
    )
    options = [*TINY, "--format", "bf16,fp8,mxfp4", "--docs", page]
    code, printed = run("grid", *options, "--peers", "--zipf", "1", "--save", tmp_path)
    assert code == 0, printed
    for format in ("bf16", "fp8", "mxfp4"):
        timed = [row for row in saved_peers(tmp_path, format) if row["status"] == "ok"]
        assert [row["engine"] for row in timed] == ["torch", "transformers"] * 2
        assert all(0 < row["error"] < 0.1 for row in timed)
    assert "vllm skipped: it needs a GPU" in printed.out

    text = page.read_text()
    assert "stale" not in text
    assert (
        text.index("Before")
        < text.index("| 4x2x128x128 | 70 |")
        < text.index("After")
        < text.index("peers-fp8")
    )
    plot = ElementTree.parse(tmp_path / "plots/peers-bf16-zipf-presets.svg")
    assert "4x2x128x128" in "".join(plot.getroot().itertext())
    assert run("grid", *options, "--load", tmp_path)[1].out == printed.out
    assert page.read_text() == text


def test_a_peer_that_disagrees_fails_and_gets_no_time(run, tmp_path, monkeypatch):
    adapter = importlib.import_module("comparison.engines.torch")
    right = adapter.settings

    def wrong(layer, tokens):
        (call,) = right(layer, tokens).values()
        return {"swapped weights": lambda batch: call(batch._replace(weights=batch.weights.flip(1)))}

    monkeypatch.setattr(adapter, "settings", wrong)
    code, printed = run("grid", *TINY, "--peers", "torch", "--save", tmp_path)
    assert code == 1
    assert "torch failed: a row of its output is" in printed.out
    assert not any("time_us" in row for row in saved_peers(tmp_path, "bf16"))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--peers", "fastest"], "there is no peer 'fastest'"),
        (["--peers", "--device", "tpu"], "PyTorch has no device tpu"),
        (["--shapes", "../pyproject"], "a shape is EXPERTSxTOP_KxHIDDENxINTER or one of"),
        (["--shapes", "2x4x8x8"], "has a top-k above its experts"),
        (["--tokens", "0"], "--tokens takes counts from 1"),
        (["--zipf", "nan"], "--zipf must be from 0 to 4, got nan"),
    ],
)
def test_bad_options_name_their_cause(run, options, cause):
    code, printed = run("grid", *TINY, *options)
    assert code == 2
    assert cause in printed.err


def test_zipf_routing_is_skewed_and_keeps_a_tokens_experts_distinct():
    layer = importlib.import_module("comparison.workload").Layer((64, 4, 8, 8), "bf16", torch.device("cpu"))
    uniform, skewed = (layer.batches(4096, zipf)[0].ids for zipf in (None, 1))
    assert uniform.flatten().bincount().max() < 1.3 * 256 < 2000 < skewed.flatten().bincount().max()
    assert (skewed.sort().values.diff() > 0).all()


@pytest.mark.parametrize("format", ["bf16", "fp8"])
def test_the_steps_round_deepgemm(format, run, monkeypatch):
    """A stand-in multiplies as its contiguous layout says: each 16 rows have the expert of their first."""

    def multiply(rows, weights, output, experts):
        output.copy_((weights[experts[::16].repeat_interleave(16)].float() @ rows.float()[..., None])[..., 0])

    def scaled(rows, weights, *others):
        blocks = weights[1].repeat_interleave(128, 1).repeat_interleave(128, 2)
        multiply(rows[0].float() * rows[1].repeat_interleave(128, 1), weights[0].float() * blocks, *others)

    stand_in = SimpleNamespace(
        m_grouped_bf16_gemm_nt_contiguous=multiply,
        m_grouped_fp8_gemm_nt_contiguous=scaled,
        get_mk_alignment_for_contiguous_layout=lambda: 16,
    )
    monkeypatch.setitem(sys.modules, "deep_gemm", stand_in)
    monkeypatch.delitem(sys.modules, "comparison.engines.deepgemm", raising=False)
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    engines = importlib.import_module("comparison.engines")
    monkeypatch.setattr(
        engines, "ENGINES", [engines.Engine("deepgemm", "deep_gemm", (format,), needs_gpu=False)]
    )
    code, printed = run("grid", *TINY, "--peers", "--format", format)
    assert code == 0, printed.out
    assert "deepgemm ran beside moekit" in printed.out


def test_a_whole_model(run, monkeypatch):
    sizes = {
        "vocab_size": 256,
        "hidden_size": 64,
        "num_experts": 8,
        "moe_intermediate_size": 32,
        "head_dim": 8,
    }
    script = importlib.import_module("whole_model")
    monkeypatch.setattr(script, "CONFIG", script.CONFIG | sizes)
    code, printed = run("whole_model", "--layers", 2, "--prefill", 70, "--decode", 2, "--steps", 1)
    assert code == 0
    rows = {line.split(" | ")[0]: line.split(" | ")[1:4] for line in printed.out.splitlines()}
    assert [rate == "-" for rate in rows["| Prefill of 70"]] == [False, False, True]
    assert all(float(rate.replace(",", "")) > 0 for rate in rows["| Decode of 2, eager"])


@pytest.mark.parametrize("options", [[], ["--cold"]])
def test_the_hosts_time_is_given_for_each_format(run, monkeypatch, options):
    monkeypatch.setattr("host_time.SIZES", (4, 2, 128, 128))
    monkeypatch.setattr("host_time.ROUNDS", 2)
    code, printed = run("host_time", "--device", "cpu", *options)
    rows = [line.strip("| ").split(" | ") for line in printed.out.splitlines()[-3:]]
    assert code == 0
    assert [name for name, time in rows if float(time) > 0] == ["bf16", "fp8", "mxfp4"]


@pytest.fixture
def cpu_peers(run, monkeypatch):
    monkeypatch.setattr("cpu_peers.sgemm_rate", lambda: 1e11)
    return lambda *options: run("cpu_peers", "--shape", "16x2x96x160", "--seconds", 0, *options)


def test_the_cpus_peers_are_timed_and_checked_on_any_shape(cpu_peers):
    code, printed = cpu_peers("--tokens", 1, 200, "--zipf", 1, "--peers", "transformers")
    assert code == 0, printed
    assert "16x2x96x160, SwiGLU without biases, Zipf routing with exponent 1.0" in printed.out
    lines = [line.split("|")[1:-1] for line in printed.out.splitlines() if line.startswith("|")]
    errors = {(int(cells[0]), cells[1].strip()): float(cells[-1]) for cells in lines[2:]}
    # Seven formats, and three implementations in two types.
    assert len(errors) == 2 * (7 + 6)
    assert errors[200, "eager fp32"] < 1e-5 < errors[200, "moekit int4_g32"] < 1e-2


def test_the_cpus_comparison_names_and_checks_the_kernel_that_it_times(cpu_peers, monkeypatch):
    right = moekit.fused_experts
    kernels = {}

    def recorded(x, *tensors, **options):
        y = right(x, *tensors, **options)
        kernels[len(x)] = moekit.last_kernel()
        return y

    monkeypatch.setattr(moekit, "fused_experts", recorded)
    options = ["--shape", "16x2x128x128", "--tokens", 64, "--formats", "mxfp4", "--no-peers"]
    code, printed = cpu_peers(*options)
    assert code == 0, printed
    assert set(kernels) == {1, 64}
    assert printed.out.splitlines()[-1].split("|")[3].strip() == kernels[64]


def test_a_wrong_output_fails_the_cpus_comparison(cpu_peers, monkeypatch):
    right = moekit.fused_experts
    monkeypatch.setattr(
        moekit, "fused_experts", lambda *tensors, **options: 1.05 * right(*tensors, **options)
    )
    code, printed = cpu_peers("--tokens", 1, "--formats", "--no-peers")
    assert code == 1
    assert "A row error is over its limit" in printed.err


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--shape", "qwen"], "a shape is EXPERTSxTOP_KxHIDDENxINTER or one of"),
        (["--shape", "4096x8x65536x65536"], "this shape needs about 738872 GB of memory"),
        (["--shape", "64x33x32x32"], "must be from 1 to 32, got 33"),
        (["--zipf", "-1"], "--zipf must be from 0 to 4"),
    ],
)
def test_the_cpus_comparison_names_bad_options(cpu_peers, capsys, options, cause):
    with pytest.raises(SystemExit, match="2"):
        cpu_peers("--no-peers", *options)
    assert cause in capsys.readouterr().err.splitlines()[-1]


def test_the_cpus_skewed_routings_favour_different_experts():
    script = importlib.import_module("cpu_peers")
    torch.manual_seed(0)
    counts = [script.draw_routing(script.Shape(64, 4, 8, 8), 512, 1).flatten().bincount() for _ in range(8)]
    assert all(rows.max() > 8 * 32 for rows in counts)
    assert len({int(rows.argmax()) for rows in counts}) > 4
