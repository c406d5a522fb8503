"""CUDA matrix products beside PyTorch's cuBLAS and cuBLASLt, with TF32 off. Needs a GPU.

Kernels are built on every core. Each is checked before it is timed, and each row is appended to a
file as it comes, so a run that is cut short keeps what it has.
"""

import argparse
import json
import multiprocessing
import tempfile
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median

import common
import tvm
from tvm import te

import schedlib
from schedlib.base.environment import usable_cores
from schedlib.intrinsics.gpu_instructions import INSTRUCTIONS, WGMMA
from schedlib.target.build import build_module

INSTRUCTIONS[WGMMA.name] = WGMMA

SHAPES = [(2048,) * 3, (4096,) * 3, (1000, 1336, 1528)]
# name: (the type of A and B, the instruction)
WORK = {
    "float32 + ReLU + add": ("float32", "fma"),
    "int8 on dp4a": ("int8", "dp4a"),
    **{
        f"{dtype} on {instruction}": (dtype, instruction)
        for dtype, instruction in product(("int8", "float16", "bfloat16"), ("mma", "wgmma"))
    },
}
LAUNCHES, ROUNDS = 10, 9


@dataclass
class Variant:
    mod: tvm.IRModule
    library: str


def function(dtype, m, n, k):
    if dtype != "float32":
        return common.matmul(m, n, k, "NT", (dtype, dtype, "int32" if dtype == "int8" else dtype))
    a, b, c = (te.placeholder(shape) for shape in ((m, k), (k, n), (m, n)))
    return te.create_prim_func([a, b, c, schedlib.ops.gemm_relu_add(a, b, c)])


def neighbours(knobs):
    """Other tiles, and the same tile with one other knob halved, doubled or switched."""
    tiles = product((64, 128, 256), repeat=2)
    found = [{"block_m": m, "block_n": n} for m, n in tiles if 64 * 64 < m * n < 256 * 256]
    tile = {name: knobs[name] for name in ("block_m", "block_n")}
    for name in sorted(knobs.keys() - {"instruction", *tile}):
        value = knobs[name]
        others = [not value] if isinstance(value, bool) else {value // 2, value * 2} - {0}
        found += [tile | {name: other} for other in others]
    return found


def build(folder, target, job):
    """None if the chip cannot take these knobs."""
    index, (name, shape, pinned) = job
    dtype, instruction = WORK[name]
    try:
        mod = schedlib.apply_schedule(
            function(dtype, *shape), target=target, instruction=instruction, **pinned
        )
    except schedlib.SchedlibError as error:
        print(name, pinned, error)
        return None
    path = f"{folder}/{index}.so"
    build_module(mod, schedlib.resolve_target(target), vector_math=True).export_library(path)
    return Variant(mod, path)


class Bench:
    """PyTorch holds the data, checks the results and keeps the time."""

    def __init__(self):
        import torch  # Here, so that the builders do not wait for it.

        torch.backends.cuda.matmul.allow_tf32 = False
        self.torch, self.device = torch, "cuda"
        self.gpu = torch.cuda.get_device_name()

    def operands(self, dtype, m, n, k):
        """(the inputs, the peer on them, the exact result)"""
        torch, device = self.torch, self.device
        if dtype == "float32":
            a, b, c = (torch.randn(shape, device=device) for shape in ((m, k), (k, n), (m, n)))
            return [a, b, c], lambda: (a @ b).relu() + c, (a.double() @ b.double()).relu() + c
        if dtype == "int8":
            a, b = (torch.randint(-128, 128, (x, k), device=device).to(torch.int8) for x in (m, n))
            return [a, b], lambda: torch._int_mm(a, b.T), a.double() @ b.double().T
        a, b = (torch.randn(x, k, device=device).to(getattr(torch, dtype)) for x in (m, n))
        return [a, b], lambda: a @ b.T, a.double() @ b.double().T

    def kernel(self, variant, arguments):
        return partial(
            tvm.runtime.load_module(variant.library)["main"],
            *map(tvm.runtime.from_dlpack, arguments),
        )

    def error(self, output, exact):
        """In units of the output's rounding, against the largest value. Integers must be exact."""
        difference = (output.double() - exact).abs().max().item()
        if not output.is_floating_point():
            return difference and float("inf")
        return difference / exact.abs().max().item() / self.torch.finfo(output.dtype).eps

    def timer(self, call):
        """Seconds a call, replayed from a graph so that Python's own time is not in them."""
        import tvm_ffi

        cuda, graph = self.torch.cuda, self.torch.cuda.CUDAGraph()
        with tvm_ffi.use_torch_stream(cuda.graph(graph)):
            for _ in range(LAUNCHES):
                call()

        def seconds():
            start, end = cuda.Event(enable_timing=True), cuda.Event(enable_timing=True)
            graph.replay(), start.record(), graph.replay(), end.record(), end.synchronize()
            return start.elapsed_time(end) / 1e3 / LAUNCHES

        return seconds


def measure(bench, name, shape, variants):
    """A row for each variant, timed in turns with the peer."""
    inputs, peer, exact = bench.operands(WORK[name][0], *shape)
    output, theirs = peer(), bench.timer(peer)
    for variant in variants:
        knobs = schedlib.explain(variant.mod)[0].knobs
        output.fill_(77)
        (kernel := bench.kernel(variant, [*inputs, output]))()
        error = bench.error(output, exact)
        assert error < (64 if output.element_size() == 4 else 1), (name, shape, knobs, error)
        ours = bench.timer(kernel)
        times = [(ours(), theirs()) for _ in range(ROUNDS)]
        seconds, peer_seconds = map(median, zip(*times, strict=True))
        yield {
            "work": name,
            "shape": "×".join(map(str, shape)),
            "µs": 1e6 * seconds,
            "peer µs": 1e6 * peer_seconds,
            "TOPS": 2e-12 * shape[0] * shape[1] * shape[2] / seconds,
            "against the peer": median(b / a for a, b in times),
            "knobs": knobs,
        }


def run(bench, target, shapes, log, sweeps):
    """The defaults on every shape, and then their neighbours on the first."""
    names = [name for name in WORK if "wgmma" not in name or target.endswith("sm_90a")]
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, context.Pool(usable_cores()) as pool:

        def table(groups):
            jobs = [(*group, pinned) for group, variants in groups.items() for pinned in variants]
            builder = partial(build, tempfile.mkdtemp(dir=folder), target)
            built = iter(pool.map(builder, enumerate(jobs), 1))  # Nothing is timed while they run.
            for group, variants in groups.items():
                for row in measure(bench, *group, [*filter(None, (next(built) for _ in variants))]):
                    print(json.dumps(row, ensure_ascii=False), file=log, flush=True)
                    yield row

        rows = list(table({(name, shape): [{}] for shape in shapes for name in names}))
        firsts = rows[: len(names) * sweeps]
        swept = list(table({(row["work"], shapes[0]): neighbours(row["knobs"]) for row in firsts}))
    for row in firsts:
        row["best swept"] = max(r["against the peer"] for r in swept if r["work"] == row["work"])
    return [{key: value for key, value in row.items() if key != "knobs"} for row in rows]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sweep", action="store_true", help="also time other knobs")
    parser.add_argument("--log", type=Path, default="gpu-benchmark.jsonl", help="for each row")
    options = parser.parse_args()
    bench, target = Bench(), f"cuda -arch={schedlib.resolve_target('cuda').attrs['arch']}"
    with options.log.open("a") as log:
        rows = run(bench, target, SHAPES, log, options.sweep)
    common.report("gpu", rows, target=target, gpu=bench.gpu)
