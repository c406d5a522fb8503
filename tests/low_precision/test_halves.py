"""Products of float16 and bfloat16."""

import numpy as np
import pytest
import tvm
from onnx_models import cnn, reference, transformer
from support import (
    HOST,
    IS_X86,
    TARGETS,
    check,
    half_matmul,
    long_after,
    pick,
    random_dense_knobs,
    run_model,
    seeds,
)
from tvm import relax

import schedlib
from schedlib.base.options import Options
from schedlib.pipeline import Pipeline
from schedlib.pipeline.modules import as_module

ZEN_4 = "llvm -mtriple=x86_64-linux-gnu -mcpu=znver4 -num-cores 2"


def operands(rng, func):
    shapes = [[int(n) for n in param.ty.shape] for param in func.params[:2]]
    return [rng.standard_normal(shape).astype(str(func.params[0].ty.dtype)) for shape in shapes]


@pytest.mark.parametrize("seed", seeds(8))
def test_sums_are_float32_whatever_the_knobs(seed):
    rng, dtype = np.random.default_rng(seed), ["float16", "bfloat16"][seed % 2]
    sizes = pick(rng, [1, 7, 37]), pick(rng, [5, 48, 67]), pick(rng, [3, 64, 301])
    func, wanted = half_matmul(*sizes, dtype, is_turned=rng.integers(2))
    target, knobs = pick(rng, TARGETS[:2]), random_dense_knobs(rng) if seed > 3 else {}
    x, w = operands(rng, func)
    check(
        schedlib.apply_schedule(func, target=target, **knobs), [x, w], wanted(x, w), target=target
    )


def test_vdpbf16ps_by_its_assembly_and_its_portable_spelling():
    func, wanted = half_matmul(37, 70, 45, "bfloat16")
    target = schedlib.resolve_target(ZEN_4)
    mod = schedlib.apply_schedule(func, target=target)
    assert schedlib.explain(mod)[0].knobs["instruction"] == "vdpbf16ps"
    assembly = tvm.compile(mod, target).mod.inspect_source("s")
    assert "vdpbf16ps" in assembly and "call\tschedlib" not in assembly.replace("callq", "call")
    if IS_X86:
        x, w = operands(np.random.default_rng(0), func)
        portable = Pipeline(as_module(func), Options(target, portable=True)).decide().result()
        for built_for in (HOST, "llvm"):
            check(portable, [x, w], wanted(x, w), target=built_for)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_relax_product_is_rounded_only_once(dtype):
    rng = np.random.default_rng(0)
    x, w = (rng.standard_normal(shape).astype(dtype) for shape in ((16, 2048), (2048, 40)))
    builder, data = relax.BlockBuilder(), relax.Var("x", relax.TensorType(x.shape, dtype))
    with builder.function("main", [data]):
        builder.emit_func_output(relax.op.matmul(data, relax.const(tvm.runtime.tensor(w), dtype)))
    got = run_model(schedlib.compile(builder.get()), x)
    assert got.dtype == dtype
    step = 2.0 ** (-11 if dtype == "float16" else -8)
    np.testing.assert_allclose(np.float64(got), np.float64(x) @ np.float64(w), step, 1e-3)


@pytest.mark.parametrize(
    ("make", "has_instruction"),
    long_after(1, [(cnn, True), (transformer, True), (transformer, False)]),
)
def test_precision_rounds_a_float32_models_operands(make, has_instruction, monkeypatch):
    monkeypatch.setattr("schedlib.graph.multiplies_bfloat16", lambda _: has_instruction)
    mod = schedlib.from_onnx(model := make())
    shape = [int(n) for n in mod["main"].params[0].ty.shape]
    x = np.random.default_rng(0).standard_normal(shape, "float32")
    got, wanted = run_model(schedlib.compile(mod, precision="bfloat16"), x), reference(model, x)[0]
    assert 1e-4 < np.linalg.norm(got - wanted) / np.linalg.norm(wanted) < 2e-2


def test_an_unknown_precision_is_refused():
    with pytest.raises(schedlib.SchedlibError, match="precision must be one of"):
        schedlib.compile(half_matmul(2, 2, 2, "float16")[0], precision="bf16")
