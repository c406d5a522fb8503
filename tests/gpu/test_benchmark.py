"""A rehearsal of benchmarks/gpu.py, so that time on a GPU is not spent on its typos."""

import io
import json
from pathlib import Path

import pytest
from gpu_kernels import Kernels
from simt import emulate

import schedlib


@pytest.mark.long
def test_the_benchmark_checks_times_and_logs_each_row(monkeypatch):
    torch = pytest.importorskip("torch")
    pytest.importorskip("threadpoolctl")
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    import gpu

    target = schedlib.resolve_target("cuda -arch=sm_90a")

    class Emulated(gpu.Bench):
        def __init__(self):
            self.torch, self.device = torch, "cpu"

        def kernel(self, variant, arguments):
            *inputs, output = (
                x.view(torch.uint8).numpy().view(str(x.dtype).removeprefix("torch."))
                for x in arguments
            )
            return lambda: output.__setitem__(
                ..., next(emulate(Kernels(variant.mod, target), inputs))[0]
            )

        def timer(self, call):
            return lambda: 1e-6

    neighbours = gpu.neighbours
    monkeypatch.setattr(
        gpu, "neighbours", lambda knobs: neighbours(knobs)[:1] + neighbours(knobs)[-1:]
    )
    rows = gpu.run(
        Emulated(), "cuda -arch=sm_90a", [(64, 72, 128)], log := io.StringIO(), sweeps=True
    )
    assert [row["work"] for row in rows if row["best swept"] == 1] == list(gpu.WORK)
    assert len([*map(json.loads, log.getvalue().splitlines())]) >= 2 * len(rows)
