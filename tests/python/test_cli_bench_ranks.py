"""`moekit bench` on the real ranks of mpirun, and its estimates for ranks that are not at hand."""

import csv
import json
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

from bench_support import PLANTED, QUICK, ROOT, bench
from run_support import PROGRAM, moekit

# Wide enough that a few copies of the weights leave the cache.
LAYER = ["--experts", "9", "--top-k", "4", "--hidden", "512", "--inter", "1024", "--device", "cpu"]
# Open MPI 4 and 5 otherwise refuse root, and more ranks than cores.
ENVIRONMENT = os.environ | {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}


def launcher(name="mpirun"):
    return shutil.which(name) or pytest.skip(f"there is no {name}")


def on_ranks(ranks, *arguments, program=PROGRAM):
    return ["-n", str(ranks), program, "bench", *LAYER, *QUICK, *map(str, arguments)]


def launch(*command, **variables):
    return subprocess.run(command, capture_output=True, text=True, timeout=300, env=ENVIRONMENT | variables)


def report_of(process):
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


def test_real_ranks_search_exchanges_and_layouts():
    process = launch(
        launcher(), *on_ranks(4, "--search", "comm,parallel", "--tokens", 66, "--bias", "--json", "-")
    )
    report = report_of(process)
    rows = report["results"]
    assert {(row["tp"], row["ep"], row["experts"]) for row in rows} == {(4, 1, 9), (2, 2, 5), (1, 4, 3)}
    assert len({(row["tp"], row["comm"]) for row in rows}) == len(rows) == 30
    assert all(row["status"] == "ok" and row["error"] < 1e-2 and not row["estimate"] for row in rows)
    assert sorted(row["rank"] for row in rows) == list(range(1, 31))
    assert (report["method"]["ranks"], report["method"]["transport"]) == (4, "mpi")
    assert process.stderr.count("measured on 4 real ranks over MPI") == 1


@pytest.mark.parametrize("name", ["mpirun.openmpi", "mpirun.mpich"])
def test_either_family_of_mpi_runs_quantised_shards_and_ranks_with_no_tokens(name):
    options = ["--tp", 2, "--format", "fp8,mxfp4", "--comm", "all_gather,all_to_all:fp8", "--tokens", 3]
    rows = report_of(launch(launcher(name), *on_ranks(4, *options, "--json", "-")))["results"]
    assert [(row["tp"], row["ep"], row["status"]) for row in rows] == [(2, 2, "ok")] * 4


def test_a_wrong_kernel_fails_its_row_on_every_rank():
    process = launch(
        launcher(),
        *on_ranks(2, "--tactic", "planted.wrong,auto", "--tokens", 8, "--json", "-", program=PLANTED),
    )
    assert process.returncode == 1
    assert [row["status"] for row in json.loads(process.stdout)["results"]] == ["failed", "ok"]


@pytest.mark.skipif(os.geteuid() != 0, reason="making network namespaces needs root")
def test_ranks_on_hosts_of_their_own():
    launcher("mpirun.openmpi")
    if not shutil.which("ip") or launch("unshare", "--net", "--mount", "--uts", "true").returncode != 0:
        pytest.skip("network namespaces cannot be made here")
    options = [
        "--tp",
        2,
        "--comm",
        "all_gather,all_to_all:chunks=2",
        "--tokens",
        64,
        "--threads",
        1,
        "--json",
        "-",
    ]
    process = launch(ROOT / "tests" / "namespaces.sh", "--mpi", *on_ranks(4, *options)[1:])
    rows = report_of(process)["results"]
    assert [row["status"] for row in rows] == ["ok", "ok"]
    sent = [int(line.split()[2]) for line in process.stderr.splitlines() if " sent " in line]
    assert len(sent) == 4
    assert min(sent) > sum(row["exchange_bytes"] for row in rows)


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ([], ["--tokens", 9], "the ranks disagree on --tokens: rank 0 has 1,8,64,512, and rank 1 has 9"),
        ([], ["--activation", "geglu"], "the ranks disagree on the layer"),
        ([], ["--trace", "absent.safetensors"], "on rank 1: absent.safetensors"),
        (["--tp", 1, "--ep", 1],) * 2 + ("--tp 1 and --ep 1 do not fit the 2 ranks",),
        (["--link-gb-per-s", 50],) * 2 + ("the link model is for estimates",),
        (["--transport", "nccl"],) * 2 + ("NCCL needs a GPU, got cpu",),
    ],
)
def test_ranks_refuse_together_and_say_so_once(first, second, message):
    process = launch(launcher(), *on_ranks(1, *first), ":", *on_ranks(1, *second))
    assert process.returncode == 2
    assert process.stderr.count(message) == 1, process.stderr


@pytest.mark.parametrize("fault", [signal.SIGSTOP, signal.SIGKILL], ids=["stalled", "dead"])
def test_a_lost_rank_ends_the_job_and_keeps_the_finished_rows(tmp_path, device, fault):
    saved, pid = tmp_path / "run.json", tmp_path / "pid"
    tokens = ",".join(["64"] * 256)
    options = ["--comm", "all_to_all:fixed", "--tokens", tokens, "--timeout", "5", "--json", saved]
    # NCCL lets ranks share a GPU only if it takes them for different hosts.
    wrapper = ["-n", "1", "sh", "-c", 'echo $$ >"$0" && NCCL_HOSTID=$$ NCCL_SOCKET_IFNAME=lo exec "$@"']
    rank = [PROGRAM, "bench", *LAYER[:-1], device, *QUICK, *options]
    command = [launcher(), *wrapper, os.devnull, *rank, ":", *wrapper, pid, *rank]
    with subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, env=ENVIRONMENT
    ) as job:
        while job.poll() is None and not saved.exists():
            time.sleep(0.01)
        if job.poll() is not None and "NCCL could not be loaded" in (errors := job.stderr.read()):
            pytest.skip(errors)
        os.kill(int(pid.read_text()), fault)
        try:
            _, errors = job.communicate(timeout=60)
        finally:
            job.terminate()
    assert job.returncode != 0
    assert fault == signal.SIGKILL or "waited 5 s" in errors
    report = json.loads(saved.read_text())
    assert (report["complete"], report["results"][0]["status"]) == (False, "ok")
    assert not Path("/proc", pid.read_text().strip(), "exe").exists()


def test_without_an_mpi_library_only_mpirun_is_refused():
    absent = {"MOEKIT_MPI_LIBRARY": "absent.so"}
    process = launch(launcher(), *on_ranks(2), **absent)
    assert process.returncode == 2
    assert "MPI could not be loaded (absent.so" in process.stderr
    alone = report_of(launch(launcher(), *on_ranks(1, "--tp", 2, "--tokens", 8, "--json", "-"), **absent))
    assert (alone["format_version"], alone["results"][0]["inter"]) == (1, 512)
    assert "comm" not in alone["results"][0]


def test_an_estimate_is_the_shard_plus_the_stated_link():
    link = ["--link-gb-per-s", "2", "--link-latency-us", "7"]
    report = bench(*LAYER, "--tp", "4", "--search", "comm,parallel", "--tokens", "64", "--hot", "1", *link)
    rows = {(row["ep"], row["comm"]): row for row in report["results"]}
    # A token is 1024 bytes, or 512 and 4 scales, with 4 ids and weights, padded to 128. A term is 1024.
    plain, fp8 = 1152 + 1024, 640 + 1024
    # Each rank has 16 tokens, and all take experts 0 to 3, which lie on the first EP rank, or on two of four.
    expected = {
        (1, "all_gather"): (48 * plain, 3),
        (4, "all_gather:fixed"): (48 * plain, 2),
        (2, "all_to_all"): (48 * plain, 3),
        (4, "all_to_all:fp8"): (48 * fp8, 3),
    }
    for key, (size, transfers) in expected.items():
        shard, modelled = (stage["time_us"] for stage in rows[key]["stages"])
        assert rows[key]["exchange_bytes"] == size
        assert modelled == pytest.approx(7 * transfers + size / 2000)
        assert rows[key]["time_us"] == pytest.approx(shard + modelled)
    assert len(rows) == 18
    assert all(row["estimate"] for row in rows.values())


def test_an_all_to_all_sends_a_token_only_where_it_is_wanted():
    layer = ["--experts", "8", "--top-k", "1", *LAYER[4:], "--ep", "8", "--routing", "balanced"]
    rows = bench(*layer, "--tokens", "64", "--comm", "all_gather,all_to_all")["results"]
    assert [row["exchange_bytes"] for row in rows] == [56 * (1152 + 1024), 7 * (1152 + 1024)]


def test_an_estimate_says_so_everywhere_and_is_never_compared_with_a_measurement(tmp_path):
    estimate, shard, table, page = (tmp_path / name for name in ["e.json", "s.json", "e.csv", "e.html"])
    options = [*LAYER, *QUICK, "--tp", "8", "--tokens", "64"]
    shown = moekit("bench", *options, "--comm", "all_to_all", "--json", estimate, "--csv", table).stdout
    assert "ESTIMATES for 8 ranks" in shown
    assert "all_to_all, estimate" in shown
    (row,) = csv.DictReader(table.read_text().splitlines())
    assert (row["estimate"], row["link_gb_per_s"], row["format_version"]) == ("true", "450", "2")
    assert moekit("report", estimate, "--output", page).returncode == 0
    assert "estimated time (µs)" in page.read_text()

    same = moekit("compare", estimate, estimate)
    assert same.returncode == 0
    assert "both runs hold estimates" in same.stderr
    moekit("bench", *options, "--json", shard)
    mixed = moekit("compare", shard, estimate)
    assert mixed.returncode == 2
    assert "the new run holds estimates and the old one measurements" in mixed.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--comm", "all_to_all"], "an exchange needs ranks"),
        (["--ep", "2", "--comm", "ring"], "got 'ring'"),
        (["--ep", "2", "--comm", "all_gather:fp8"], "all_gather takes only :fixed"),
        (["--ep", "2", "--comm", "all_to_all:chunks=65"], "from 1 to 64 chunks"),
        (["--ep", "2", "--comm", "all_to_all:chunks=2"], "needs real ranks"),
        (["--ep", "2", "--link-gb-per-s", "0"], "--link-gb-per-s must be"),
        (["--ep", "2", "--link-latency-us", "nan"], "--link-latency-us must be"),
        (["--ep", "3", "--transport", "mpi"], "it needs mpirun"),
        (["--ep", "16", "--comm", "all_gather"], "each rank must hold an expert"),
        (["--tp", "4096", "--comm", "all_gather"], "--tp must be from 1 to 1024"),
    ],
)
def test_bad_estimates_are_refused(arguments, message):
    process = moekit("bench", *LAYER, *arguments)
    assert process.returncode == 2
    assert message in process.stderr
