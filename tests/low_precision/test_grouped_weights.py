"""Weights of 4 and 8 bits, in groups."""

import ml_dtypes
import numpy as np
import onnx
import pytest
import tvm
from grouped_cases import model_of, random_weights
from onnx import helper
from onnx_models import one_node, peer
from support import HOST, TARGETS, long_after, pick, random_dense_knobs, run_model, seeds
from tvm import tirx

import schedlib
from schedlib.analysis.ir import prim_funcs
from schedlib.graph.grouped import GroupedWeights


def on_the_int8_grid(rng, rows, depth):
    """Each block of 32 reaches ±127 steps, so rounding it changes nothing."""
    x = rng.integers(-127, 128, (rows, depth))
    x[:, ::32] = 127 * rng.choice([-1, 1], x[:, ::32].shape)
    return np.float32(
        x * np.repeat(2.0 ** rng.integers(-9, -5, x[:, ::32].shape), 32, 1)[:, :depth]
    )


@pytest.mark.parametrize("seed", long_after(3, seeds(10)))
def test_awkward_shapes_and_knobs(seed):
    rng, rounds_inputs = np.random.default_rng(seed), seed % 2
    rows, depth, columns = (
        pick(rng, [1, 3, 14]),
        pick(rng, [32, 70, 256]),
        pick(rng, [1, 9, 50, 64]),
    )
    bits, group = (
        (4, pick(rng, [32, 128])) if rounds_inputs else (pick(rng, [4, 8]), pick(rng, [16, 24, 64]))
    )
    weights = random_weights(rng, depth, columns, bits, group, has_zeros=seed % 3)
    mod = model_of(weights, tirx.Var("n", "int64") if seed % 4 > 1 else rows, rounds_inputs)
    target, x = pick(rng, TARGETS), on_the_int8_grid(rng, rows, depth)
    if seed < 6:
        built = schedlib.compile(mod, target)
    else:
        built = schedlib.apply_schedule(mod, target=target, **random_dense_knobs(rng))
    steps = np.float64(weights.codes) - (
        np.repeat(weights.zeros, group, 0)[:depth] if seed % 3 else 2 ** (bits - 1)
    )
    wanted = x @ (steps * np.repeat(weights.scales, group, 0)[:depth])
    np.testing.assert_allclose(run_model(built, x, target=target), wanted, 1e-4, 1e-4)


def test_the_largest_products_do_not_saturate_and_nan_spreads():
    weights = GroupedWeights(np.full((64, 16), 15, "uint8"), np.ones((2, 16), "f"), None, 4, 32)
    x = np.float32([[-1] * 64, [0] * 64, [np.nan] + [1] * 63])
    got = run_model(schedlib.compile(model_of(weights, 3, True)), x)
    np.testing.assert_allclose(got, x @ weights.dequantized(), 1e-6)


@pytest.mark.parametrize(
    ("target", "kernel", "instruction"),
    [
        ("x86_64-linux-gnu -mcpu=haswell", "pmaddubsw4", "vpmaddubsw"),
        ("x86_64-linux-gnu -mcpu=znver4", "vpdpbusd4", "vpdpbusd"),
        ("aarch64-linux-gnu -mcpu=cortex-a76", "sdot4", "sdot"),
    ],
)
@pytest.mark.parametrize("has_zeros", [False, True])
def test_each_cpu_takes_its_instruction(target, kernel, instruction, has_zeros):
    target = schedlib.resolve_target(f"llvm -mtriple={target} -num-cores 2")
    mod = model_of(random_weights(np.random.default_rng(0), 256, 64, has_zeros=has_zeros), 1, True)
    mod = schedlib.apply_schedule(mod, target=target)
    assert kernel in [row.knobs.get("instruction") for row in schedlib.explain(mod)]
    func = prim_funcs(mod)["grouped_matmul"].with_attr("global_symbol", "main")
    assert instruction in tvm.compile(func, target).mod.inspect_source("s")


@pytest.mark.parametrize(("bits", "level", "tolerance"), [(4, 0, 1e-4), (4, 4, 0.05), (8, 0, 1e-4)])
def test_matmul_n_bits(bits, level, tolerance):
    rng, (depth, columns) = np.random.default_rng(0), (80, 21)
    x, bias = rng.standard_normal((2, 3, depth), "float32"), rng.random(columns, "float32")
    codes = rng.integers(0, 256, (columns, 3, 4 * bits)).astype("uint8")
    zeros = rng.integers(0, 256, (columns, 2 if bits == 4 else 3)).astype("uint8")
    scales = rng.random((columns, 3), "float32") / 2**bits
    sizes = {"K": depth, "N": columns, "bits": bits, "block_size": 32, "domain": "com.microsoft"}
    exact, model = (
        one_node("MatMulNBits", x, codes, scales, zeros, None, bias, accuracy_level=n, **sizes)
        for n in (0, level)
    )
    got = run_model(schedlib.compile(schedlib.from_onnx(model)), x)
    np.testing.assert_allclose(got, peer(exact, x), atol=tolerance)


@pytest.mark.parametrize(
    ("dtype", "is_turned"), [(ml_dtypes.int4, 0), (ml_dtypes.uint4, 1), ("int8", 0)]
)
def test_blocked_dequantize_stays_packed(dtype, is_turned):
    rng = np.random.default_rng(0)
    x, scales = rng.standard_normal((3, 64), "float32"), rng.random((4, 24), "float32")
    codes, zeros = (rng.integers(0, 256, s).astype(dtype) for s in ((64, 24), (4, 24)))
    wanted = x @ (
        (np.float64(codes) - np.repeat(np.float64(zeros), 16, 0)) * np.repeat(scales, 16, 0)
    )
    parts = [part.T if is_turned else part for part in (codes, scales, zeros)]
    model = one_node("DequantizeLinear", x, *parts, axis=is_turned, block_size=16)
    model.graph.node[0].input.remove("x")
    model.graph.node[0].output[0] = "w"
    turn = {"transB": 1} if is_turned else {}
    model.graph.node.append(
        helper.make_node("Gemm" if is_turned else "MatMul", ["x", "w"], ["y"], **turn)
    )
    mod = schedlib.from_onnx(onnx.ModelProto.FromString(model.SerializeToString()))
    assert any("grouped_matmul" in name for name in prim_funcs(schedlib.prepare(mod, HOST)))
    np.testing.assert_allclose(run_model(schedlib.compile(mod), x), wanted, 1e-4, 1e-3)
