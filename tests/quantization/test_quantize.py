import threading

import numpy as np
import pytest
from onnx_models import cnn, reference, transformer
from support import HOST, long_after, pick, random_array, run_model, seeds
from tvm import relax
from tvm.relax.frontend.onnx import from_onnx

import schedlib
from schedlib import QConfig, SchedlibError, SchedlibWarning
from schedlib.quantization import Annotate, Calibrate, Realize, report
from schedlib.quantization.histogram import Histogram

RNG = np.random.default_rng(0)
SHAPE = (2, 6, 8, 8)
op = relax.op


def model(body, *shapes):
    builder = relax.BlockBuilder()
    inputs = [
        relax.Var(name, relax.TensorType(shape, "float32"))
        for name, shape in zip("xw", shapes or [SHAPE])
    ]
    with builder.function("main", inputs):
        with builder.dataflow():
            result = builder.emit_output(body(builder.emit, *inputs))
        builder.emit_func_output(result)
    return builder.get()


def constant(rng, *shape, scale=1):
    return relax.const(random_array(rng, shape) * np.float32(scale))


def conv(rng, x):
    return op.nn.conv2d(x, constant(rng, 6, 6, 3, 3, scale=pick(rng, [0.01, 0.15])), padding=1)


LAYERS = {
    "bias": lambda r, y, x: y + constant(r, 1, 6, 1, 1),
    "relu": lambda r, y, x: op.nn.relu(y),
    "add": lambda r, y, x: y + conv(r, x),
    "multiply": lambda r, y, x: y * constant(r, 6, 1, 1),
    "clip": lambda r, y, x: op.clip(y, -0.3, 0.7),
    "concatenate": lambda r, y, x: op.concat([y, conv(r, x)], 1),
    "max pool": lambda r, y, x: op.nn.max_pool2d(y, 3, 2, 1),
    "average pool": lambda r, y, x: op.nn.avg_pool2d(y, 2, 2),
    "mean": lambda r, y, x: op.mean(y, [2, 3]),
    "moves": lambda r, y, x: op.strided_slice(
        op.permute_dims(op.reshape(y, (12, 64))), [0], [3], [40]
    ),
    "product": lambda r, y, x: y * conv(r, x),
    "other": lambda r, y, x: op.tanh(y),
}


@pytest.mark.parametrize("seed", long_after(4, seeds(len(LAYERS))))
def test_the_realized_layer_is_within_one_step_of_the_simulated_one(seed):
    """The layer feeds an identity matmul, whose output is the next layer's input, in steps."""
    rng, (name, layer) = np.random.default_rng(seed), list(LAYERS.items())[seed % len(LAYERS)]

    def body(emit, x):
        y = emit(layer(rng, emit(conv(rng, x)), x))
        return op.matmul(y, relax.const(np.eye(int(y.ty.shape[-1]), dtype="float32")))

    config = QConfig(
        skip_conv_layers=[],
        calibrate_mode=pick(rng, ["global_scale", "max", "percentile", "kl_divergence"]),
        weight_scale=pick(rng, ["max", "power2"]),
        per_channel=bool(rng.integers(2)),
        rounding=pick(rng, ["round", "round", "floor", "ceil"]),
        round_for_shift=bool(rng.integers(2)),
        store_lowbit_output=seed < len(LAYERS),
    )
    x = random_array(rng, SHAPE)
    simulated = Calibrate([x], config)(Annotate(config)(model(body)))
    realized = Realize(config)(simulated)
    assert "simulated" not in realized.script()
    floats = [line for line in realized["main"].script().splitlines() if '"float32") = ' in line]
    assert len(floats) <= 2 or name == "other"
    difference = np.abs(run_model(realized, x) - run_model(simulated, x))
    steps = [row.input_scale for row in report(realized)]
    # Where the layer narrows its input too, a tie there moves the output by one of those steps.
    allowed = steps[-1] * 1.01
    assert np.quantile(difference, 0.98 if name in ("product", "concatenate") else 1) <= allowed


@pytest.mark.parametrize(
    ("build", "shape"), long_after(1, [(transformer, (2, 19, 48)), (cnn, (1, 3, 20, 18))])
)
def test_a_quantized_model_is_close_and_runs_in_int8(build, shape):
    original = build()
    batches = (random_array(RNG, shape) for _ in range(8))
    mod = schedlib.quantize(from_onnx(original), batches)
    x = random_array(RNG, shape)
    got, (wanted,) = run_model(schedlib.compile(mod), x), reference(original, x)
    assert np.linalg.norm(got - wanted) < 0.06 * np.linalg.norm(wanted)
    assert all(25 < min(layer.input_snr, layer.weight_snr) < 60 for layer in report(mod))
    assert "conv 0" not in str(report(mod)) and "dense 0" in str(report(mod))
    for target in (HOST, "cuda -arch=sm_80"):
        rows = schedlib.explain(schedlib.apply_schedule(mod, target=target))
        assert not any(row.reason for row in rows)
        assert {row.knobs.get("instruction") for row in rows} - {None, "plain", "fma"}


def two_convs(emit, x):
    return conv(RNG, emit(op.nn.relu(emit(conv(RNG, x)))))


def test_tensors_between_kernels_are_bytes():
    def body(emit, x):
        y = emit(op.nn.relu(emit(conv(RNG, x))))
        return conv(RNG, emit(emit(conv(RNG, y)) + y))

    def stored_types(**options):
        mod = schedlib.prepare(
            schedlib.quantize(model(body), config=QConfig(skip_conv_layers=[], **options))
        )
        return {str(mod[row.function].params[-1].ty.dtype) for row in schedlib.explain(mod)}

    assert "int32" not in stored_types()
    assert "int32" in stored_types(store_lowbit_output=False)


@pytest.mark.parametrize(
    ("options", "present", "absent"),
    [
        ({"weight_scale": "power2", "per_channel": False}, "right_shift", "int64"),
        ({}, "int64", "simulated"),
        ({"do_simulation": True}, "simulated_quantize", "right_shift"),
        ({"debug_enabled_ops": ["nn.conv2d"]}, "nn.relu", "right_shift"),
    ],
)
def test_how_a_layer_is_requantized(options, present, absent):
    with QConfig(skip_conv_layers=None, **options):
        script = schedlib.quantize(model(two_convs))["main"].script()
    assert present in script and absent not in script


def test_scopes_nest_and_belong_to_their_thread():
    seen = []
    with QConfig(nbit_input=6) as outer:
        with QConfig(nbit_input=4):
            thread = threading.Thread(target=lambda: seen.append(QConfig.current().nbit_input))
            thread.start()
            thread.join()
            seen.append(QConfig.current().nbit_input)
        assert QConfig.current() is outer
    assert seen == [8, 4]
    assert "global_scale=8.0" in str(outer)
    with pytest.raises(AttributeError):
        outer.nbit_input = 3
    with pytest.raises(SchedlibError, match="nbit_weight must be from 2 to 8, to fit int8"):
        QConfig(nbit_weight=9)


@pytest.mark.parametrize(
    ("calibration", "message"),
    [
        ([], "empty.*'x'"),
        ([np.full(SHAPE, np.nan)], "'x' of calibration batch 0 holds NaN"),
        ([np.ones(SHAPE), np.ones((3, 3))], r"'x' of calibration batch 1 has the shape \[3, 3\]"),
        ([{"y": np.ones(SHAPE)}], "lacks the input 'x'"),
        (3, "iterable of batches"),
    ],
)
def test_bad_calibration_data_names_the_input(calibration, message):
    with pytest.raises(SchedlibError, match=message):
        schedlib.quantize(model(two_convs), calibration)


def test_unbound_weights_zeros_and_long_sums():
    with pytest.raises(SchedlibError, match="weights 'w' are an input"):
        schedlib.quantize(model(lambda _, x, w: op.matmul(x, w), (4, 5), (5, 6)))

    zeros = model(
        lambda emit, x: emit(op.matmul(x, constant(RNG, 5, 6, scale=0))) + relax.const(2.0), (4, 5)
    )
    x = np.zeros((4, 5), "float32")
    np.testing.assert_allclose(run_model(schedlib.quantize(zeros, [{"x": x}]), x), 2, rtol=1e-3)

    long = model(lambda _, x: op.matmul(x, constant(RNG, 140_000, 2)), (1, 140_000))
    with pytest.warns(SchedlibWarning) as caught:
        schedlib.quantize(long)
    assert "140000 products, which could overflow" in str(caught[0].message)


def test_a_histogram_grows_its_range_and_ignores_an_outlier():
    histogram = Histogram()
    for scale in (0.01, 1, 0.5):
        histogram.add(RNG.standard_normal(100_000) * scale)
    histogram.add(np.array([30.0]))
    assert histogram.largest == 30
    assert 2.5 < histogram.percentile(99.9) < 3.5
    assert histogram.least_divergent(128) < 15
