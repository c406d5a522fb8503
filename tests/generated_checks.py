"""Scheduling a generated program and checking it. Run this file to try many seeds:

python tests/generated_checks.py te 0 5000
"""

import faulthandler
import random
import sys
import traceback
import warnings

import numpy as np
import tvm
from gpu_kernels import Kernels
from irregular_programs import Irregular
from machine_code import compiled
from relax_programs import Graph
from simt import emulate
from support import TARGETS, poison, run_model
from te_programs import Program

import schedlib
from schedlib.analysis.ir import dtype_of, find

PLAIN = tvm.target.Target({"kind": "llvm", "opt-level": 1, "mcpu": TARGETS[0].attrs["mcpu"]})
KNOBS = {
    "variant": ["outer", "transposed", "dot"],
    "tile_m": [1, 2, 3, 5, 8],
    "tile_n": [4, 1, 3, 8, 16, 20, 32],
    "tile_k": [1, 2, 3],
    "block_m": [1, 7, 40],
    "block_n": [1, 24, 64],
    "block_k": [1, 6, 20],
    "vectors": [1, 2, 4],
    **{name: [True, True, False] for name in ("blocking", "reorder", "vectorize", "unroll")},
    **{name: [True, False] for name in ("parallel", "packed", "prefetch")},
    "split": ["columns", "rows"],
}


def random_settings(chance):
    """(target, keyword arguments for `apply_schedule`)"""
    share = chance.choice([0, 0, 3, 8])
    knobs = {
        name: chance.choice(KNOBS[name]) for name in KNOBS if chance.randrange(10) >= 10 - share
    }
    # Small functions default to one thread, which would leave threads untried.
    knobs |= {"parallel": True} if chance.randrange(3) == 2 else {}
    return chance.choice(TARGETS), {"vector_math": chance.randrange(8) < 7, **knobs}


def check_irregular_program(chance, say=print):
    check_te_program(chance, say, Irregular)


def check_te_program(chance, say=print, make=Program):
    program = make(chance)
    target, settings = random_settings(chance)
    sizes = {dim.extent.name: dim.size for dim in program.symbols}
    say(f"{program.func.script()}\n{sizes} {target.attrs['mcpu']} {settings}")
    with warnings.catch_warnings():
        warnings.simplefilter("error", schedlib.SchedlibWarning)
        mod = schedlib.apply_schedule(program.func, target=target, **settings)
    assert schedlib.explain(mod)[0].origin == "default"
    got = run_program(tvm.compile(mod, target)["main"], program)
    compare(got, [value.data for value in program.outputs], program, 1)
    if stock_is_right(program):
        compare(got, run_program(tvm.compile(program.func, PLAIN)["main"], program), program, 2)


def stock_is_right(program):
    """It is not for NaN, for reductions of nothing, or in bfloat16 and float8."""
    types = {dtype_of(node) for node in find(program.func, (tvm.ir.TensorLoad, tvm.tirx.Cast))}
    is_narrow = any(dtype.startswith(("bfloat", "float8")) for dtype in types)
    is_empty = any(value.data.size == 0 for value in program.inputs + program.values)
    return not (program.has_nans or is_empty or is_narrow)


def run_program(kernel, program, device=None):
    inputs = [value.data.astype(value.dtype, order="C") for value in program.inputs]
    outputs = [poison(value.data.shape, value.dtype) for value in program.outputs]
    tensors = [tvm.runtime.tensor(array, device) for array in inputs + outputs]
    kernel(*tensors)
    for tensor, original in zip(tensors, inputs):
        assert tensor.numpy().tobytes() == original.tobytes(), "an input was changed"
    return [tensor.numpy() for tensor in tensors[len(inputs) :]]


def compare(got, wanted, program, errors):
    for ours, theirs, value in zip(got, wanted, program.outputs, strict=True):
        ours, theirs = ours.astype("float64"), theirs.astype("float64")
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=errors * value.error)


def check_cuda_program(chance, say=print):
    """Its CUDA source, in the emulator."""
    program = Program(chance, floats=["float32"] * 3 + ["float64"], symbolic=False)
    say(program.func.script())
    target = schedlib.resolve_target(f"cuda -arch={chance.choice(['sm_90a', 'sm_70'])}")
    with warnings.catch_warnings():
        warnings.simplefilter("error", schedlib.SchedlibWarning)
        mod = schedlib.apply_schedule(program.func.with_attr("tirx.noalias", True), target=target)
    if any(value.data.size for value in program.outputs):
        inputs = [value.data.astype(value.dtype, order="C") for value in program.inputs]
        for got in emulate(Kernels(mod, target), inputs):
            compare(got, [value.data for value in program.outputs], program, 1)


def check_program_on_gpu(chance, say=print):
    """With no GPU, it is only compiled."""
    program, target = Program(chance), schedlib.resolve_target("cuda")
    say(program.func.script())
    with warnings.catch_warnings():
        warnings.simplefilter("error", schedlib.SchedlibWarning)
        kernels = Kernels(schedlib.apply_schedule(program.func, target=target), target)
    if tvm.cuda().exist:
        got = run_program(kernels.executable["main"], program, tvm.cuda())
        compare(got, [value.data for value in program.outputs], program, 1)
    elif kernels.source:
        compiled(kernels, "ptx")


def check_relax_graph(chance, say=print):
    graph = Graph(chance)
    target, settings = random_settings(chance)
    say(f"{graph.mod.script()}\n{graph.input.shape} {target.attrs['mcpu']} {settings}")
    with warnings.catch_warnings():
        warnings.simplefilter("error", schedlib.SchedlibWarning)
        if len(settings) == 1:
            built = schedlib.compile(graph.mod, target, **settings)
        else:
            built = schedlib.apply_schedule(graph.mod, target=target, **settings)
    got = run_model(built, graph.input, target=target)
    tolerance = {"float16": 5e-2, "float32": 2e-4, "float64": 1e-6}[graph.dtype]
    for ours, theirs in zip(got, run_model(graph.mod, graph.input, target=PLAIN), strict=True):
        scale = np.abs(theirs).max(initial=1)
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * scale, equal_nan=False)


def hunt(check, seeds):
    """Each seed is printed before it runs, so that the last one names a crash or a hang."""
    failed = []
    for seed in seeds:
        print(f"seed {seed}", flush=True)
        faulthandler.dump_traceback_later(120, exit=True)
        try:
            check(random.Random(seed), say=print if len(seeds) == 1 else lambda _: None)
        except Exception:  # noqa: BLE001 - Each is reported, and the hunt goes on.
            failed.append(seed)
            print(f"FAILED {seed}", traceback.format_exc(), flush=True)
    print(f"{len(failed)} of {len(seeds)} failed: {failed}")
    return bool(failed)


if __name__ == "__main__":
    kind, first, count = sys.argv[1], *map(int, sys.argv[2:])
    checks = {
        "te": check_te_program,
        "irregular": check_irregular_program,
        "relax": check_relax_graph,
    }
    checks |= {"cuda": check_cuda_program, "gpu": check_program_on_gpu}
    sys.exit(hunt(checks[kind], range(first, first + count)))
