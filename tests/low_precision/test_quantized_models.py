"""Models that others have quantized, against ONNX Runtime and exact integer arithmetic."""

import numpy as np
import onnx
import pytest
from onnx_models import one_node, peer, statically_quantized, transformer
from onnxruntime import quantization
from support import HOST, long_after, pick, run_model, seeds

import schedlib
from schedlib.analysis.ir import prim_funcs
from schedlib.analysis.reductions import is_contraction
from schedlib.base.options import Options
from schedlib.graph.regions import open_stages
from schedlib.pipeline import Pipeline

U8, S8 = quantization.QuantType.QUInt8, quantization.QuantType.QInt8


def has_product(func):
    return any(map(is_contraction, open_stages(func)))


def random_bytes(rng, dtype, *shape):
    return rng.integers(0, 256, shape).astype(dtype)


def product_inputs(mod):
    prepared = Pipeline(mod, Options(HOST)).mod
    return [str(f.params[0].ty.dtype) for f in prim_funcs(prepared).values() if has_product(f)]


@pytest.fixture(params=[None, "uint8", "int8"])
def input_type(request, monkeypatch):
    """The rewrite that each kind of CPU gets is right on any CPU."""
    monkeypatch.setattr("schedlib.forms.integers.best_input_type", lambda _: request.param)
    return request.param


@pytest.mark.parametrize("seed", seeds(2))
def test_integer_convolutions_are_exact_at_their_borders(seed, input_type):
    seed = 3 * seed + [None, "uint8", "int8"].index(input_type)
    rng = np.random.default_rng(seed)
    types = [pick(rng, ["int8", "uint8"]) for _ in "xw"]
    groups, ins, outs = [(1, 5, 19), (6, 1, 1), (2, 4, 9), (1, 8, 16)][seed % 4]
    stride, pads = int(rng.integers(1, 3)), rng.integers(0, 3, 4).tolist()
    x = random_bytes(rng, types[0], 2, groups * ins, 7, 6)
    w = random_bytes(rng, types[1], groups * outs, ins, 3, 2)
    zx, zw = random_bytes(rng, types[0]), random_bytes(rng, types[1], *[len(w)] * (seed % 2))
    model = one_node("ConvInteger", x, w, zx, zw, group=groups, pads=pads, strides=[stride] * 2)
    padded = np.pad(np.int64(x) - zx, [(0, 0), (0, 0), pads[::2], pads[1::2]])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 2), (2, 3))
    windows = windows[:, :, ::stride, ::stride]
    centred = (np.int64(w) - zw.reshape(-1, 1, 1, 1)).reshape(groups, outs, ins, 3, 2)
    wanted = np.einsum(
        "ngchwij,gocij->ngohw", windows.reshape(2, groups, ins, *windows.shape[2:]), centred
    )
    mod = schedlib.from_onnx(model)
    assert set(product_inputs(mod)) == {input_type or types[0]}
    got = run_model(schedlib.compile(mod), x)
    np.testing.assert_array_equal(got, wanted.reshape(got.shape))


@pytest.mark.parametrize("types", ["uint8 int8", "int8 uint8"])
def test_integer_matmuls_are_exact_over_the_whole_range(types, input_type):
    rng, types = np.random.default_rng(0), types.split()
    x, w = random_bytes(rng, types[0], 2, 9, 67), random_bytes(rng, types[1], 67, 21)
    x[0], w[:, 0] = np.iinfo(types[0]).max, np.iinfo(types[1]).min
    zx, zw = random_bytes(rng, types[0]), random_bytes(rng, types[1], 21)
    mod = schedlib.from_onnx(one_node("MatMulInteger", x, w, zx, zw))
    assert product_inputs(mod) == [input_type or types[0]]
    wanted = (np.int64(x) - zx) @ (np.int64(w) - zw)
    np.testing.assert_array_equal(run_model(schedlib.compile(mod), x), wanted)


@pytest.mark.parametrize(
    ("style", "activations", "input_type"),
    long_after(1, [("QDQ", U8, None), ("QDQ", S8, "uint8"), ("QOperator", U8, "int8")]),
    indirect=["input_type"],
)
def test_a_statically_quantized_network_runs_in_bytes(tmp_path, style, activations, input_type):
    x = np.random.default_rng(0).standard_normal((1, 3, 14, 12), "float32")
    settings = {"quant_format": quantization.QuantFormat[style], "activation_type": activations}
    model = statically_quantized(tmp_path, x, per_channel=True, reduce_range=True, **settings)
    mod, wanted = schedlib.from_onnx(model), peer(model, x)
    assert product_inputs(mod) == [input_type or "uint8"] * 4
    step = np.ptp(wanted) / 255
    np.testing.assert_allclose(run_model(schedlib.compile(mod), x), wanted, atol=2.1 * step)


def test_a_dynamically_quantized_encoder_of_any_length(tmp_path):
    onnx.save(transformer("length"), tmp_path / "float.onnx")
    quantization.quantize_dynamic(tmp_path / "float.onnx", tmp_path / "q.onnx", reduce_range=True)
    mod = schedlib.from_onnx(model := onnx.load(tmp_path / "q.onnx"))
    assert Pipeline(mod, Options(HOST)).forms.changes[0].form.name == "integers"
    built = schedlib.compile(mod)
    for length in (1, 19):
        x = np.random.default_rng(0).standard_normal((2, length, 48), "float32")
        np.testing.assert_allclose(run_model(built, x), peer(model, x), atol=0.05)


@pytest.mark.parametrize(
    "operator", ["DynamicQuantizeMatMul", "MatMulIntegerToFloat", "QLinearMul"]
)
def test_operators_that_onnx_runtimes_optimizer_writes(operator):
    rng = np.random.default_rng(0)
    x, w = random_bytes(rng, "uint8", 5, 33), rng.integers(-60, 60, (33, 20)).astype("int8")
    scales, bias, scale = rng.random(20, "float32"), rng.random(20, "float32"), np.float32(0.02)
    x, *constants = {
        "DynamicQuantizeMatMul": [np.float32(x) - 99, w, scales, None, bias],
        "MatMulIntegerToFloat": [x, w, scale, scales, np.uint8(7), None, bias],
        "QLinearMul": [x, scale, np.uint8(9), x[0], scale, np.uint8(99), scale * 5, np.uint8(80)],
    }[operator]
    model = one_node(operator, x, *constants, domain="com.microsoft")
    got = run_model(schedlib.compile(schedlib.from_onnx(model)), x)
    np.testing.assert_allclose(np.float64(got), peer(model, x), 1e-4, operator == "QLinearMul")


@pytest.mark.long
def test_a_work_dir_that_knows_the_model_in_float_keeps_finding_it(tmp_path):
    x = np.random.default_rng(0).standard_normal((1, 3, 14, 12), "float32")
    mod = schedlib.from_onnx(statically_quantized(tmp_path, x))
    as_written = schedlib.prepare(mod)
    name = next(name for name, func in prim_funcs(as_written).items() if has_product(func))
    schedlib.tune(as_written, work_dir=tmp_path / "old", functions=name, max_trials=1)
    with pytest.warns(schedlib.SchedlibWarning, match="no record"):
        loaded = schedlib.load_tuning(mod, tmp_path / "old")
    assert [row.function for row in schedlib.explain(loaded) if row.origin == "tuned"] == [name]
