import numpy as np
import pytest
import tvm
from support import HOST, TARGETS, check, run, run_model, scheduled
from tvm import relax, te, topi

import schedlib

RNG = np.random.default_rng(0)


def with_nans(shape, dtype="float32", share=0.03):
    values = np.where(RNG.random(shape) < share, np.nan, RNG.integers(-4, 5, shape))
    return values.astype(dtype)


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16"])
def test_elementwise(dtype):
    a, b = te.placeholder((7, 45), dtype), te.placeholder((7, 45), dtype)
    x, y = with_nans((7, 45), dtype, 0.3), with_nans((7, 45), dtype, 0.3)
    outputs = {
        topi.nn.relu(a): np.maximum(x, 0),
        topi.maximum(te.const(1, dtype), a): np.maximum(x, 1),
        topi.clip(a, -1, 2): np.clip(x, -1, 2),
        topi.maximum(a, b): np.maximum(x, y),
        topi.minimum(a, b): np.minimum(x, y),
    }
    mod = scheduled(te.create_prim_func([a, b, *outputs]), "elementwise")
    check(mod, [x, y], *outputs.values())


@pytest.mark.parametrize("variant", ["outer", "dot"])
@pytest.mark.parametrize("name", ["max", "min", "argmax", "argmin"])
def test_reductions_and_the_first_nan(name, variant):
    a, x = te.placeholder((19, 70)), with_nans((19, 70), share=0.02)
    func, target = (
        te.create_prim_func([a, getattr(topi, name)(a, 1)]),
        TARGETS[len(name) % len(TARGETS)],
    )
    mod = scheduled(func, "reduction", target, variant=variant)
    check(mod, [x], getattr(np, name)(x, 1), target=target)


def test_the_last_nan_if_the_last_index_is_asked_for():
    a, x = te.placeholder((19, 70)), with_nans((19, 70))
    func = te.create_prim_func([a, topi.argmax(a, 1, select_last_index=True)])
    check(scheduled(func, "reduction"), [x], 69 - x[:, ::-1].argmax(1))


def test_a_clamp_before_a_cast_to_integers_keeps_an_index_in_range():
    a, table = te.placeholder((40,)), te.placeholder((5,))
    out = te.compute((40,), lambda i: table[te.max(te.min(a[i], 4.0), 0.0).astype("int32")])
    kernel = tvm.compile(scheduled(te.create_prim_func([a, table, out]), "elementwise"), HOST)[
        "main"
    ]
    values = np.float32([1, 2, 3, 4, 5])
    assert set(run(kernel, [with_nans(40, share=0.5), values], [((40,), "float32")])[0]) <= set(
        values
    )


def test_through_a_model_with_a_pool():
    builder, x = relax.BlockBuilder(), relax.Var("x", relax.TensorType((1, 3, 8, 20), "float32"))
    with builder.function("main", [x]):
        builder.emit_func_output(relax.op.nn.max_pool2d(relax.op.nn.relu(x), 2, 2))
    data = with_nans((1, 3, 8, 20), share=0.1)
    wanted = np.maximum(data, 0).reshape(1, 3, 4, 2, 10, 2).max((3, 5))
    np.testing.assert_array_equal(run_model(schedlib.compile(builder.get()), data), wanted)


@pytest.mark.parametrize("low", [0.0, np.nan])
def test_a_clip_between_constants_is_free_and_keeps_nans(low):
    builder, x = relax.BlockBuilder(), relax.Var("x", relax.TensorType((7, 45), "float32"))
    with builder.function("main", [x]):
        above = relax.op.maximum(x, relax.const(low, "float32"))
        builder.emit_func_output(relax.op.minimum(above, relax.const(2, "float32")))
    mod, data = schedlib.apply_schedule(builder.get()), with_nans((7, 45), share=0.2)
    np.testing.assert_array_equal(run_model(mod, data), np.clip(data, low, 2))
    assert 'float32("inf")' not in mod.script()  # with which a test for NaN compares


@pytest.mark.parametrize(("name", "worst"), [("argmax", -np.inf), ("argmin", np.inf)])
def test_the_first_of_equals_at_any_open_length(name, worst):
    a = te.placeholder((40, te.var("length", "int64")))
    func = te.create_prim_func([a, getattr(topi, name)(a, 1)])
    model, random = schedlib.load(schedlib.compile(func)), np.random.default_rng(0)
    for length in (1, 3, 16, 17, 100):
        x = np.float32(random.choice([worst, worst, worst, 0.0, -0.0], (40, length)))
        x[0], x[1, 1:], x[2, length // 2 :], x[3, -1] = worst, np.nan, -np.nan, -worst
        assert np.array_equal(model(x)[0], getattr(np, name)(x, 1))
