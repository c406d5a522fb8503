"""OpenCL, Metal and WebGPU. Their drivers and Oclgrind are witnesses that we did not write."""

import numpy as np
import pytest
import tuple_cases
import tvm
from gpu_cases import OPERATORS, gemm_relu_add, operator_case, product, random_knobs
from gpu_kernels import Kernels, outputs_of
from math_cases import FUNCTIONS, elementwise
from onnx_models import cnn, transformer
from other_gpus import find_races, run_opencl, run_webgpu
from support import assert_close, pick, random_inputs, run, scheduled, seeds
from tvm import te
from tvm.relax.frontend.onnx import from_onnx

import schedlib

KINDS = ("opencl", "metal", "webgpu")


def built(func, family, kind, **knobs):
    target = schedlib.resolve_target(kind)
    return Kernels(scheduled(func, family, target, **knobs), target)


def without_races(kernels, inputs):
    outputs, report = find_races(kernels, inputs)
    assert report == ""
    return outputs


RUNNERS = {
    "pocl": ("opencl", run_opencl),
    "oclgrind": ("opencl", without_races),
    "wgpu": ("webgpu", run_webgpu),
}


@pytest.fixture(params=[pytest.param(name, marks=pytest.mark.long) for name in RUNNERS])
def check(request):
    kind, runner = RUNNERS[request.param]

    def check(func, family, inputs, *wanted, **knobs):
        for got, expected in zip(
            runner(built(func, family, kind, **knobs), inputs), wanted, strict=True
        ):
            assert_close(got, expected)

    check.kind = kind
    return check


@pytest.mark.parametrize("name", [name for name in OPERATORS if OPERATORS[name][1] == "float32"])
def test_operator(check, name):
    family, func, inputs, wanted = operator_case(name)
    check(func, family, inputs, wanted)


@pytest.mark.long
@pytest.mark.parametrize("name", [name for name in OPERATORS if OPERATORS[name][1] == "int8"])
def test_int8_in_opencl(name):
    family, func, inputs, wanted = operator_case(name)
    assert_close(run_opencl(built(func, family, "opencl"), inputs)[0], wanted)


@pytest.mark.parametrize("shape", [(200, 136, 100), (9, 20, 700)])
def test_a_product_with_its_epilogue(check, shape):
    a, b, c = inputs = random_inputs(func := gemm_relu_add(*shape), 3)
    check(func, "dense", inputs, np.maximum(np.float64(a) @ b, 0) + c)


@pytest.mark.parametrize("seed", seeds(3))
def test_random_products(check, seed):
    rng = np.random.default_rng(seed)
    sizes = pick(rng, [32, 37]), pick(rng, [64, 50]), pick(rng, [72, 45])
    layouts = pick(rng, ["ik", "ki"]), pick(rng, ["jk", "kj"]), pick(rng, ["ij", "ji"])
    func, inputs, wanted = product(sizes, *layouts, symbolic=pick(rng, ["", "", "ik"]))
    while True:
        try:
            return check(func, "dense", inputs, wanted, **random_knobs(rng, "fma"))
        except schedlib.SchedlibError as error:
            assert "cannot run on" in str(error)


@pytest.mark.parametrize("name", [name for name in tuple_cases.CASES if "16" not in name][::2])
def test_tuple_valued_computes(check, name):
    family, tensors, _ = tuple_cases.CASES[name]()
    func = te.create_prim_func(tensors)
    if check.kind == "webgpu" and any(t.dtype == "float64" for t in tensors):
        pytest.skip("WebGPU has no float64")
    inputs = random_inputs(func, sum(isinstance(t.op, te.PlaceholderOp) for t in tensors))
    check(
        func,
        family,
        inputs,
        *run(tvm.compile(func, "llvm")["main"], inputs, outputs_of(func, inputs)),
    )


@pytest.mark.long
@pytest.mark.parametrize("runner", ["pocl", "wgpu"])
@pytest.mark.parametrize(
    "name", sorted(FUNCTIONS.keys() - {"quotient", "by a constant", "sin", "cos", "tan"})
)
def test_math(runner, name):
    """These APIs promise no exact quotient, and WebGPU no sine beyond π."""
    (kind, runner), (func, values, wanted) = RUNNERS[runner], elementwise(name)
    (got,) = runner(built(func, "elementwise", kind), [values])
    np.testing.assert_allclose(got, wanted, 1e-3, 1e-3)


@pytest.mark.long
def test_oclgrind_sees_a_missing_barrier():
    inputs = random_inputs(func := gemm_relu_add(32, 32, 96), 3)
    kernels = built(func, "dense", "opencl", split_k=1)
    assert find_races(kernels, inputs)[1] == ""
    kernels.source = kernels.source.replace("barrier(CLK_LOCAL_MEM_FENCE);", "", 1)
    assert "data race" in find_races(kernels, inputs)[1]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("model", [cnn(), transformer("n")], ids=["cnn", "symbolic"])
@pytest.mark.long
def test_a_whole_model_builds(kind, model):
    mod = schedlib.apply_schedule(from_onnx(model), target=kind)
    assert {(row.origin, row.reason) for row in schedlib.explain(mod)} == {("default", "")}
    executable = schedlib.compile(from_onnx(model), kind)
    assert "simd_" not in executable.mod.imports[0].imports[0].inspect_source()


@pytest.mark.parametrize(
    ("kind", "limit"),
    [
        ("opencl", 16384),
        ("metal", 32768),
        ("webgpu", 16384),
        ("webgpu -max_shared_memory_per_block=20000", 20000),
    ],
)
def test_each_has_its_own_limits(kind, limit):
    func, tile = gemm_relu_add(2048, 2048, 2048), {"block_m": 128, "block_n": 128}
    with pytest.raises(schedlib.SchedlibError, match=f"shared memory, and the limit is {limit}"):
        built(func, "dense", kind, block_k=64, **tile)
    with pytest.raises(schedlib.SchedlibError, match="512 threads, and the limit is 256"):
        built(func, "dense", kind, threads_m=16, threads_n=32, **tile)
