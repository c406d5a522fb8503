"""The reduction and elementwise families."""

import numpy as np
import pytest
import scipy.special
import tvm
from support import (
    HOST,
    TARGETS,
    assert_close,
    check,
    check_against_unscheduled,
    pick,
    random_array,
    random_dense_knobs,
    random_inputs,
    run,
    scheduled,
    seeds,
)
from tvm import te, topi

EXTENTS = [1, 2, 5, 16, 19, 33, 70, 131]


def random_shape(rng):
    return [pick(rng, EXTENTS[: 8 - rank]) + (rank == 0) for rank in range(rng.integers(1, 4))][
        ::-1
    ]


@pytest.mark.parametrize("seed", seeds(30))
def test_random_reduction(seed):
    rng = np.random.default_rng(seed)
    shape, name = random_shape(rng), pick(rng, ["sum", "max", "min", "argmax", "argmin"])
    axes = rng.permutation(len(shape))[: 1 if "arg" in name else rng.integers(1, len(shape) + 1)]
    axes, keep = tuple(sorted(map(int, axes))), bool(rng.integers(2))
    data = te.placeholder(shape, pick(rng, ["float32", "float32", "float64", "int32"]))
    func = te.create_prim_func([data, getattr(topi, name)(data, axes, keep)])
    # All below zero, with ties: padding with zeros, or breaking a tie late, would show.
    x = (np.round(random_inputs(func, 1, seed)[0] * 2) - 5000).astype(str(data.dtype))
    wanted = getattr(np, name)(x, axis=axes[0] if "arg" in name else axes, keepdims=keep)
    target = pick(rng, TARGETS)
    check(
        scheduled(func, "reduction", target, **random_dense_knobs(rng)), [x], wanted, target=target
    )


def layer_norm(x):
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt((centred**2).mean(-1, keepdims=True) + 1e-5)


@pytest.mark.parametrize("seed", seeds(16))
def test_random_row_operator(seed):
    rng = np.random.default_rng(seed)
    shape = [pick(rng, [1, 3]), *random_shape(rng)]
    data, gain = te.placeholder(shape), te.placeholder(shape[-1:])
    axis = int(rng.integers(len(shape)))
    x, g = random_array(rng, shape), random_array(rng, shape[-1:])
    x64 = np.float64(x)
    out, wanted = [
        lambda: (topi.nn.softmax(data, axis), scipy.special.softmax(x64, axis)),
        lambda: (topi.nn.log_softmax(data * gain), scipy.special.log_softmax(x64 * g, -1)),
        lambda: (topi.nn.layer_norm(data, gain, gain, [-1]), layer_norm(x64) * g + g),
        lambda: (
            topi.nn.rms_norm(data, gain, [-1]),
            x64 / np.sqrt((x64**2).mean(-1, keepdims=True) + 1e-5) * g,
        ),
    ][seed % 4]()
    knobs = pick(rng, [{}, {"tile_m": 3, "vectors": 4, "parallel": True}, {"vectorize": False}])
    target = pick(rng, TARGETS)
    mod = scheduled(te.create_prim_func([data, gain, out]), "reduction", target, **knobs)
    check(mod, [x, g], wanted, target=target, tolerance=2e-4)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("kind", ["max", "avg"])
def test_pooling(layout, kind):
    data = te.placeholder((2, 19, 13, 21))
    out = topi.nn.pool2d(data, (3, 3), (2, 2), (1, 1), (1, 1, 1, 1), kind, True, layout, False)
    check_against_unscheduled([data, out], "reduction")


@pytest.mark.parametrize(("layout", "shape"), [("NCHW", (1, 512, 7, 7)), ("NHWC", (1, 7, 7, 512))])
def test_global_pool(layout, shape):
    data = te.placeholder(shape)
    func = te.create_prim_func([data, topi.nn.global_pool(data, "avg", layout)])
    (x,) = random_inputs(func, 1)
    wanted = x.mean((layout.index("H"), layout.index("W")), keepdims=True)
    check(scheduled(func, "reduction"), [x], wanted)


def test_sum_over_a_middle_axis():
    data = te.placeholder((256, 256, 256))
    (x,) = random_inputs(func := te.create_prim_func([data, topi.sum(data, 1)]), 1)
    check(scheduled(func, "reduction"), [x], x.sum(1, dtype="float64"))


@pytest.mark.parametrize("seed", seeds(28))
def test_random_elementwise(seed):
    rng = np.random.default_rng(seed)
    shape, dtype = random_shape(rng), pick(rng, ["float32", "float32", "float64", "int8"])
    other_shape = [pick(rng, [1, extent]) for extent in shape]
    a, b = te.placeholder(shape, dtype), te.placeholder(other_shape, dtype)
    x, y = random_array(rng, shape, dtype), random_array(rng, other_shape, dtype)
    order, axis = rng.permutation(len(shape)).tolist(), int(rng.integers(len(shape)))
    before = rng.integers(0, 3, len(shape)).tolist()
    out, wanted = [
        lambda: (a * b + a, x * y + x),
        lambda: (topi.transpose(a + b, order), (x + y).transpose(order)),
        lambda: (topi.nn.pad(a, before, before), np.pad(x, [(n, n) for n in before])),
        lambda: (topi.concatenate([a, a * b], axis), np.concatenate([x, x * y], axis)),
        lambda: (topi.reshape(a - b, shape[::-1]), (x - y).reshape(shape[::-1])),
        lambda: (topi.flip(a, axis) + b, np.flip(x, axis) + y),
        lambda: (topi.where(topi.greater(a, b), a, b), np.maximum(x, y)),
    ][seed % 7]()
    knobs = pick(rng, [{}, {"parallel": True}, {"parallel": True, "vectors": 4}, {"unroll": False}])
    target = pick(rng, TARGETS)
    mod = scheduled(te.create_prim_func([a, b, out]), "elementwise", target, **knobs)
    check(mod, [x, y], wanted, target=target)


@pytest.mark.parametrize("axis", [0, 1])
def test_gather(axis):
    table, rows = te.placeholder((50, 37)), te.placeholder((3, 21), "int64")
    func = te.create_prim_func([table, rows, topi.take(table, rows, axis, mode="clip")])
    x, at = random_inputs(func, 1)[0], np.random.default_rng(0).integers(0, 37, (3, 21))
    check(scheduled(func, "elementwise"), [x, at], np.take(x, at, axis))


def test_symbolic_lengths():
    n, m = tvm.tirx.Var("n", "int64"), tvm.tirx.Var("m", "int64")
    a = te.placeholder((n, m))
    line = te.placeholder((n,))
    cases = [
        (line, line + 1.0 + line + line, "elementwise", lambda x: x + 1 + x + x),
        (a, topi.transpose(a), "elementwise", lambda x: x.T),
        (a, topi.nn.softmax(a), "reduction", lambda x: scipy.special.softmax(x, -1)),
        (a, topi.max(a, 1), "reduction", lambda x: x.max(1)),
        (a, topi.sum(a, 0), "reduction", lambda x: x.sum(0)),
    ]
    rng = np.random.default_rng(0)
    for data, out, family, reference in cases:
        kernel = tvm.compile(scheduled(te.create_prim_func([data, out]), family), HOST)["main"]
        for shape in [(1, 1), (1, 70), (70, 1), (16, 64), (131, 19)]:
            x = random_array(rng, shape[: len(data.shape)])
            wanted = reference(x)
            assert_close(run(kernel, [x], [(wanted.shape, "float32")])[0], wanted)
