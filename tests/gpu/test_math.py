"""TVM compiles CUDA with `--use_fast_math`, which no result may show."""

import re

import numpy as np
import pytest
import tvm
from gpu_kernels import Kernels, run_on_gpu
from machine_code import compiled
from math_cases import BINARY, FUNCTIONS, elementwise
from tvm import te, tirx

import schedlib


def built(func, target, vector_math):
    target = schedlib.resolve_target(target)
    mod = schedlib.apply_schedule(func, target=target, vector_math=vector_math)
    return Kernels(mod, target, vector_math)


@pytest.mark.gpu
@pytest.mark.skipif(not tvm.cuda().exist, reason="there is no GPU")
@pytest.mark.parametrize("vector_math", [True, False])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_function_is_within_a_few_units_in_the_last_place(name, vector_math):
    func, values, wanted = elementwise(name)
    (got,) = run_on_gpu(built(func, "cuda", vector_math), [values])
    units = 4 + (vector_math and name in ("exp", "sigmoid")) * 1.2 * np.abs(values)
    errors = np.abs(got - wanted) / np.spacing(np.abs(np.float32(wanted)))
    assert (errors <= units).all(), f"{errors.max()} at {values[errors.argmax()]}"


@pytest.mark.gpu
@pytest.mark.skipif(not tvm.cuda().exist, reason="there is no GPU")
def test_accurate_math_keeps_subnormals():
    x = te.placeholder((2,))
    func = te.create_prim_func([x, te.compute((2,), lambda i: tirx.log(x[i] * 0.5))])
    (got,) = run_on_gpu(built(func, "cuda", False), [values := np.float32([2.0**-130, 2.0**-140])])
    np.testing.assert_allclose(got, np.log(np.float64(values) / 2), 1e-6)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_every_function_builds_in_every_type(check_cuda, dtype):
    x, values = te.placeholder((64,), dtype), np.linspace(0.1, 0.9, 64).astype(dtype)
    names = sorted(FUNCTIONS.keys() - {"acosh", "quotient", "fmod"})
    names = [name for name in names if dtype != "bfloat16" or name not in BINARY]
    outputs = te.compute((64,), lambda i: tuple(FUNCTIONS[name][0](x(i)) for name in names))
    wanted = [FUNCTIONS[name][1](np.float64(values)) for name in names]
    compiled(check_cuda(te.create_prim_func([x, *outputs]), "elementwise", [values], *wanted))


def test_the_compiler_is_left_no_function_to_replace():
    x = te.placeholder((64,))
    outputs = te.compute((64,), lambda i: tuple(entry[0](x(i)) for entry in FUNCTIONS.values()))
    func = te.create_prim_func([x, *outputs])
    exact = {"floorf", "ceilf", "nearbyintf", "truncf", "if"}
    for vector_math, allowed in ((False, set()), (True, {"expf"})):
        kernel = built(func, "cuda -arch=sm_80", vector_math).source.rpartition("__global__")[2]
        assert set(re.findall(r"\b([a-z0-9]+f)\(", kernel)) - exact == allowed
        assert " / " not in kernel
