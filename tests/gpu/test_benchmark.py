"""Rehearsals of benchmarks/gpu.py on an emulated machine, so that no GPU's time goes on its typos."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from unittest.mock import Mock, create_autospec

import pytest
from simt.machine import emulated_machine

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
KERNELS = ["float32 fma", "int8 dp4a"]
KERNELS += [f"{t} {unit}" for t in ("int8", "float16", "bfloat16") for unit in ("mma", "wgmma")]
KERNELS = sorted(f"{name} 40×72×128" for name in KERNELS)

pytestmark = pytest.mark.long


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)


def rehearse(out, environment, *options):
    """(its exit status, its rows)"""
    command = [BENCHMARKS / "gpu.py", "--rehearse", "--out", out, "--seconds", "9000", *options]
    done = subprocess.run([sys.executable, *command], env=environment, stderr=subprocess.PIPE)
    assert not done.stderr, done.stderr.decode()
    return done.returncode, [*map(json.loads, (out / "results.jsonl").read_text().splitlines())]


def named(rows, part, column):
    return sorted(row["name"] for row in rows if row["part"] == part and column in row)


def test_every_part_runs_in_order(tmp_path):
    if pytest.importorskip("torch").version.cuda:
        pytest.skip("this PyTorch needs more of CUDA than the emulator has")
    environment = emulated_machine(tmp_path)
    (tmp_path / "site/triton.py").write_text("raise ModuleNotFoundError(name='triton')")
    status, rows = rehearse(out := tmp_path / "out", environment)
    assert not [row for row in rows if row["status"] not in ("ok", "missing")] and status == 0
    parts = ["host", "check", "time", "sweep", "tune", "model", "cpu"]
    assert list(dict.fromkeys(row["part"] for row in rows)) == parts
    assert named(rows, "check", "error") == named(rows, "time", "TOPS") == KERNELS
    assert named(rows, "time", "against cuBLAS") == KERNELS
    assert named(rows, "time", "against PyTorch") == ["float32 fma 40×72×128"]
    assert {row["status"] for row in rows if row.get("peer") == "Triton"} == {"missing"}
    assert named(rows, "sweep", "against the default") == KERNELS
    tuned, loaded = (row for row in rows if row["part"] == "tune")
    assert tuned["knobs"] == loaded["knobs"] and "against the default" in loaded
    for column in ("ms", "against dlight", "against prepared dlight"):
        assert named(rows, "model", column) == ["tiny CNN"]
    counts = [n for n in (1, 4, 16) if n <= len(os.sched_getaffinity(0))]
    models = [f"tiny {model} on {n:2} cores" for model in ("CNN", "encoder") for n in counts]
    assert named(rows, "cpu", "against ONNX Runtime") == models
    assert all(f"== {part}\n" in (out / "summary.txt").read_text() for part in parts)
    assert len([path for path in out.rglob("*") if path.is_file()]) <= 8


def test_a_kernel_that_crashes_or_is_wrong_costs_only_itself(tmp_path):
    faults = {
        "schedlib_dp4a_int8_int8((": "abort(), schedlib_dp4a_int8_int8((",
        "0x0p+0f": "0x1p+0f",
    }
    environment = emulated_machine(tmp_path, faults)
    status, rows = rehearse(tmp_path / "out", environment, "--only", "check")
    outcomes = {row["name"]: row["status"] for row in rows if row["part"] != "host"}
    spoiled = {"int8 dp4a 40×72×128": "failed", "float32 fma 40×72×128": "wrong"}
    assert outcomes == dict.fromkeys(KERNELS, "ok") | spoiled and status == 1
    assert any("died of SIG" in row.get("why", "") for row in rows)


def test_a_host_with_no_gpu_is_told_so(tmp_path):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    status, rows = rehearse(tmp_path, environment, "--only", "sweep")
    outcomes = [(row["part"], row["status"]) for row in rows]
    assert outcomes == [("host", "missing"), ("host", "ok"), ("sweep", "failed")] and status == 1


def test_a_hang_an_error_and_a_deadline_are_recorded_at_once(tmp_path):
    from gpu_parts.log import Log
    from gpu_parts.run import REHEARSAL, Run

    def part(run):
        (worker,) = run.pool(1).workers
        run.record(run.attempt(worker, {"name": "hangs"}, time.sleep, 9000, timeout=0.1))
        run.record(run.attempt(worker, {"name": "raises"}, int, "x"))
        run.record(run.attempt(worker, {"name": "works"}, dict))
        run.budget.seconds = run.budget.elapsed + 0.1
        run.attempt(worker, {"name": "is late"}, time.sleep, 9000)

    run = Run(REHEARSAL, tmp_path, Log(tmp_path, 0))
    run.part("first", part, 9000)
    run.part("second", part, -1)
    rows = [*map(json.loads, (tmp_path / "results.jsonl").read_text().splitlines())]
    assert [row["status"] for row in rows] == ["hung", "failed", "ok", *["out of time"] * 3]
    assert "ValueError" in rows[1]["traceback"] and rows[-1]["part"] == "second"


def test_a_peers_graph_is_timed_by_the_call():
    """Against the signatures of PyTorch's own classes, which only a GPU can run."""
    torch = pytest.importorskip("torch")
    from gpu_parts.peers import graph_timer
    from gpu_parts.run import FULL

    names = ("Stream", "CUDAGraph", "Event", "graph", "synchronize")
    cuda = Mock(**{name: create_autospec(getattr(torch.cuda, name)) for name in names})
    cuda.stream = lambda stream: create_autospec(torch.cuda.StreamContext)(stream)
    cuda.Event.return_value.elapsed_time.side_effect = [2.0, 10.0]  # ms, of 10 calls and of 50
    assert graph_timer(cuda, call := Mock(), FULL)() == pytest.approx(200e-6)
    assert call.call_count == 1 + 10
    assert cuda.CUDAGraph.return_value.replay.call_count == (1 + 1) + (1 + 5)
