"""What would make a right model slow: subnormal weights, too few threads, and copied inputs."""

import numpy as np
import pytest
from support import relax_model, run_model
from tvm import relax

import schedlib
from schedlib.runtime import tensors

TINY, HUGE = np.float32(1e-40), np.float32(1e30)


def half_dead(*shape):
    """Every other filter is subnormal."""
    weights = np.ones(shape, "float32")
    weights[1::2] = TINY
    return relax.const(weights)


def scaled_by_a_norm(x):
    """Its weights are normal until the norm is folded into them."""
    y = relax.op.nn.conv2d(x, relax.const(np.full((16, 16, 1, 1), 1e-20, "float32")))
    gamma, zeros, ones = (np.resize(np.float32(x), 16) for x in ([1e20, 1e-20], 0, 1))
    norm = map(relax.const, (gamma, zeros, zeros, ones))
    return relax.op.nn.batch_norm(y, *norm, axis=1, training=False)[0]


PRODUCTS = {
    "dense": (lambda x: relax.op.linear(x, half_dead(16, 8)), (3, 8)),
    "winograd": (lambda x: relax.op.nn.conv2d(x, half_dead(64, 64, 3, 3)), (1, 64, 16, 16)),
    "depthwise": (
        lambda x: relax.op.nn.conv2d(x, half_dead(16, 1, 3, 3), groups=16),
        (1, 16, 5, 5),
    ),
    "folded": (scaled_by_a_norm, (1, 16, 2, 2)),
}


@pytest.mark.parametrize("kind", PRODUCTS)
def test_subnormal_weights_count_as_zero(kind):
    build, shape = PRODUCTS[kind]
    x = np.full(shape, HUGE)
    y = run_model(schedlib.compile(relax_model(build, x)), x)
    assert (y[:, ::2] > HUGE).all() and not y[:, 1::2].any()


def test_other_subnormals_stay():
    x, ones = np.full((3, 8), TINY), relax.const(np.ones((8, 2), "float32"))
    mod = relax_model(lambda x: relax.op.matmul(x, ones) + relax.const(np.full(2, TINY)), x)
    assert (run_model(schedlib.compile(mod), x) == 9 * TINY).all()
    build, shape = PRODUCTS["dense"]
    exact = schedlib.compile(relax_model(build, x), vector_math=False)
    assert np.allclose(run_model(exact, np.full(shape, HUGE))[:, 1::2], 8 * HUGE * TINY, atol=0)


def test_load_warns_of_many_more_threads_than_it_was_built_for():
    built = schedlib.compile(relax_model(relax.op.abs, np.ones(3, "float32")), "llvm -num-cores=2")
    schedlib.load(built, threads=7)
    with pytest.warns(schedlib.SchedlibWarning, match="for 2 threads, so many of these 16"):
        schedlib.load(built, threads=16)


def shifted(array, offset):
    """A copy that starts so many bytes after a cache line does."""
    memory = np.zeros(array.nbytes + 128, np.uint8)
    start = -memory.ctypes.data % 64 + offset
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


ONES = relax.const(np.ones((64, 64), "float32"))


@pytest.mark.parametrize(
    ("build", "wanted", "is_copied"),
    [
        (lambda x: relax.op.matmul(ONES, x), lambda x: np.ones((64, 1)) * x.sum(0), False),
        (lambda x: relax.op.exp(relax.op.reshape(x, [-1])), lambda x: np.exp(x.ravel()), False),
        (lambda x: relax.op.reshape(x, [-1]), np.ravel, True),
    ],
)
def test_kernels_read_an_input_where_it_lies(build, wanted, is_copied, monkeypatch):
    x = np.random.default_rng(0).random((64, 64), "float32")
    model, copies = schedlib.load(schedlib.compile(relax_model(build, x))), []
    copy = tensors._copy
    monkeypatch.setattr(tensors, "_copy", lambda *both: copies.append(copy(*both)))
    for offset, count in ((0, 0), (4, is_copied), (1, 1)):
        copies.clear()
        (got,) = model(given := shifted(x, offset))
        np.testing.assert_allclose(got, wanted(x), rtol=1e-5)
        assert len(copies) == count and not np.shares_memory(got, given)
