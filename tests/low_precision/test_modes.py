"""The quantizer's modes, its names for layers, and models that are awkward for it."""

import numpy as np
import pytest
import tvm
from onnx_models import Net
from support import long_after, run_model
from tvm import relax, tirx

import schedlib
from schedlib import QConfig
from schedlib.analysis.ir import find
from schedlib.graph.rewriter import as_constant, constant
from schedlib.quantization import Annotate, report

RANDOM, op = np.random.default_rng(0), relax.op


def normal(*shape, dtype="float32"):
    return RANDOM.standard_normal(shape).astype(dtype)


def function(body, shape, dtype="float32"):
    builder, x = relax.BlockBuilder(), relax.Var("x", relax.TensorType(shape, dtype))
    with builder.function("main", [x]):
        builder.emit_func_output(body(x))
    return builder.get()


def decibels(mod, quantized, x):
    wanted, got = (run_model(schedlib.compile(m), x) for m in (mod, quantized))
    assert got.dtype == wanted.dtype
    wanted, got = np.float64(wanted), np.float64(got)
    return 20 * np.log10(np.linalg.norm(wanted) / np.linalg.norm(got - wanted))


def constant_bytes(mod):
    return sum(
        constant(c).nbytes
        for c in find(mod["main"], tvm.ir.GenericConst)
        if constant(c) is not None
    )


def named_layers():
    n = Net("tokens", 64)
    y = n("MatMul", n("Relu", n("MatMul", "x", n.weight(64, 64))), n.weight(64, 64))
    model = n.model(n("Add", y, n("Gemm", "x", n.weight(64, 64), transB=1)))
    for position, name in ((0, "/block/up"), (2, "/block/down"), (3, "/side[0]")):
        model.graph.node[position].name = name
    return schedlib.from_onnx(model)


@pytest.mark.parametrize(
    ("settings", "floor", "share"),
    long_after(
        1,
        [
            ({"mode": "dynamic"}, 36, 0.27),
            ({"mode": "dynamic", "use_unsigned": False, "per_channel": False}, 32, 0.27),
            ({"mode": "weights"}, 38, 0.3),
            ({"mode": "weights", "nbit_weight": 4, "round_inputs": True}, 18, 0.17),
        ],
    ),
)
def test_a_lookup_and_a_product_with_no_calibration(settings, floor, share):
    table, w = normal(30, 96) * np.float32(10.0 ** RANDOM.integers(-3, 3, (30, 1))), normal(96, 500)
    table[0] = 0
    mod = function(
        lambda x: op.matmul(op.take(as_constant(table), x, 0), as_constant(w)),
        [tirx.Var("n", "int64")],
        "int64",
    )
    quantized = schedlib.quantize(mod, config=QConfig(**settings))
    assert [layer.name for layer in report(quantized)] == ["embedding 0", "dense 0"]
    assert constant_bytes(quantized) < 1.1 * share * constant_bytes(mod)
    got, wanted = run_model(schedlib.compile(quantized), np.arange(30)), table @ w
    errors = np.linalg.norm(got - wanted, axis=1)
    assert (errors <= np.linalg.norm(wanted, axis=1) * 10 ** (-floor / 20)).all()


def test_smoothing_rescues_outlier_channels():
    outliers = np.where(np.arange(64) % 32, 1, 60).astype("float32")
    x, w = normal(64, 64) * outliers, as_constant(normal(64, 32) / outliers[:, None])
    mod = function(lambda x: op.matmul(x, w), x.shape)
    plain, smooth = (
        decibels(mod, schedlib.quantize(mod, iter([x]), QConfig(smoothing=s)), x)
        for s in (None, 0.5)
    )
    assert plain < 20 and smooth > 35


@pytest.mark.parametrize("mode", long_after(1, ["static", "dynamic"]))
def test_layers_are_named_and_skipped_as_the_model_names_them(mode):
    mod, data = named_layers(), [normal(9, 64)]
    layers = report(schedlib.quantize(mod, data, QConfig(mode=mode)), mod, data)
    assert sorted(layers.worst_first()) == ["/block/down", "/block/up", "/side[0]"]
    assert 0.002 < layers.error < 0.03 and f"{layers.error:.2%}" in str(layers)
    for skip, left in ((["/block/*"], ["/side[0]"]), (["/side[0]", "dense 0"], ["/block/down"])):
        quantized = schedlib.quantize(mod, data, QConfig(mode=mode, skip=skip))
        assert [layer.name for layer in report(quantized)] == left
    with pytest.raises(schedlib.SchedlibError, match="'head' matches no layer.*/block/up"):
        schedlib.quantize(mod, data, QConfig(mode=mode, skip="head"))


def test_the_noisiest_layer_comes_first():
    spiky = normal(64, 64)
    spiky[0] *= 50
    mod = function(
        lambda x: op.matmul(op.matmul(x, as_constant(normal(64, 64))), as_constant(spiky)), (4, 64)
    )
    assert (
        report(schedlib.quantize(mod, config=QConfig(mode="dynamic"))).worst_first()[0] == "dense 1"
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mode": "int4"}, "mode must be one of"),
        ({"mode": "weights", "group_size": 12}, "multiple of 8"),
        ({"round_inputs": True}, "round_inputs must be left out in static mode"),
        ({"mode": "dynamic", "smoothing": 0.5}, "smoothing must be left out"),
        ({"skip": [3]}, "skip must be a list of names"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(schedlib.SchedlibError, match=message):
        QConfig(**settings)


def test_the_passes_are_for_static_mode():
    with pytest.raises(schedlib.SchedlibError, match="static mode"):
        Annotate(QConfig(mode="dynamic"))(named_layers())


@pytest.mark.parametrize(
    ("dtype", "mode"), [("float16", "static"), ("bfloat16", "static"), ("float16", "dynamic")]
)
def test_a_model_of_16_bit_floats(dtype, mode):
    x, w = normal(32, 256, dtype=dtype), as_constant(normal(256, 64, dtype=dtype))
    mod = function(lambda x: op.nn.relu(op.matmul(x, w)), x.shape, dtype)
    assert 30 < decibels(mod, schedlib.quantize(mod, [x], QConfig(mode=mode)), x) < 50


@pytest.mark.parametrize("fill", [-1e4, np.finfo("float32").min])
def test_a_constant_mask(fill):
    x, w, mask = (
        normal(32, 64),
        as_constant(normal(64, 32) / 8),
        np.triu(np.full((32, 32), fill, "f"), 1),
    )
    mod = function(
        lambda x: op.nn.softmax(op.reshape(op.matmul(x, w) + as_constant(mask), (2, 16, 32))),
        x.shape,
    )
    assert decibels(mod, schedlib.quantize(mod, [x]), x) > 30


def test_a_mean_of_any_length():
    w = as_constant(abs(normal(64, 32)))
    mod = function(lambda x: op.mean(op.nn.relu(op.matmul(x, w)), 0), (tirx.Var("n", "int64"), 64))
    assert decibels(mod, schedlib.quantize(mod, [abs(normal(64, 64))]), abs(normal(50000, 64))) > 30


@pytest.mark.parametrize("then", [op.nn.relu, lambda y: op.reshape(y, (4, 8)) + relax.const(0.5)])
def test_arithmetic_after_a_mean(then):
    x, w = normal(16, 64) + 1, as_constant(normal(64, 32))
    mod = function(lambda x: then(op.mean(op.matmul(x, w), 0)), x.shape)
    assert decibels(mod, schedlib.quantize(mod, [x]), x) > 30
