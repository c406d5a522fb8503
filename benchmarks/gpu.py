"""CUDA matrix products beside PyTorch's cuBLAS and cuBLASLt, with TF32 off. Needs a GPU."""

import argparse
from statistics import median

import common
import torch
import tvm
from tvm import te

import schedlib
from schedlib.cli.timing import speed_ratio, time_in_turns

SHAPES = [(2048,) * 3, (4096,) * 3, (1000, 1336, 1528)]
LAUNCHES = 20  # between synchronizations


def cases(m, n, k):
    """name: (function, knobs, the peer, as a function of the same tensors)"""
    a, b, c = (te.placeholder(shape) for shape in ((m, k), (k, n), (m, n)))
    fused = te.create_prim_func([a, b, c, schedlib.ops.gemm_relu_add(a, b, c)])
    int8 = common.matmul(m, n, k, "NT", ("int8", "int8", "int32"))
    half = common.matmul(m, n, k, "NT", ("float16", "float16", "float32"))
    return {
        "float32 + ReLU + add": (fused, {}, lambda x, y, z: (x @ y).relu() + z),
        "int8 on dp4a": (int8, {"instruction": "dp4a"}, lambda x, y: torch._int_mm(x, y.T)),
        "int8 on mma": (int8, {"instruction": "mma"}, lambda x, y: torch._int_mm(x, y.T)),
        "float16 on mma": (half, {"instruction": "mma"}, lambda x, y: x @ y.T),
    }


def launches(function, arguments):
    def call():
        for _ in range(LAUNCHES):
            function(*arguments)
        torch.cuda.synchronize()

    return call


def measure(shape, name, func, knobs, peer, options):
    target = schedlib.resolve_target("cuda")
    mods = {"untuned": schedlib.apply_schedule(func, target=target, **knobs)}
    if options.tune:
        mods["tuned"] = schedlib.tune(
            func, target, work_dir=options.work_dir, time_budget=options.tune, **knobs
        )
    tensors = common.random_tensors(func, tvm.cuda())
    *inputs, output = map(torch.from_dlpack, tensors)
    wanted, rivals = peer(*inputs).to(output.dtype), {"peer": launches(peer, inputs)}
    for version, mod in mods.items():
        output.fill_(77)
        rivals[version] = launches(tvm.compile(mod, target)["main"], tensors)
        rivals[version]()
        exact = not output.is_floating_point()
        torch.testing.assert_close(
            output, wanted, rtol=0 if exact else 1e-2, atol=0 if exact else 0.1
        )
    times = time_in_turns(rivals)
    operations = 2e-12 * shape[0] * shape[1] * shape[2] * LAUNCHES
    row = {"work": name, "shape": "×".join(map(str, shape)), "GPU": torch.cuda.get_device_name()}
    row |= {f"{side} TOPS": operations / median(rounds) for side, rounds in times.items()}
    return row | {version: speed_ratio(times, version, "peer") for version in mods}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tune", type=float, default=0, metavar="SECONDS", help="for each row")
    parser.add_argument("--work-dir", default="work_dirs/benchmark-gpu")
    options = parser.parse_args()
    torch.backends.cuda.matmul.allow_tf32 = False
    rows = [measure(s, name, *case, options) for s in SHAPES for name, case in cases(*s).items()]
    common.report("gpu", rows, target="cuda")
