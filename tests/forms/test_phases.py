import itertools

import numpy as np
import pytest
from support import assert_close, random_array, relax_model, run_model, seeds
from tvm import relax

import schedlib

OPERATORS = {1: relax.op.nn.conv1d_transpose, 2: relax.op.nn.conv2d_transpose}


def reference(x, w, strides, padding, extra, groups):
    """Each input adds its window to the output."""
    rank, outs, ins = len(strides), w.shape[1], w.shape[0] // groups
    sizes = [(n - 1) * s + k + e for n, s, k, e in zip(x.shape[2:], strides, w.shape[2:], extra)]
    y = np.zeros((len(x), outs * groups, *sizes))
    for g, *tap in itertools.product(range(groups), *map(range, w.shape[2:])):
        places = [slice(t, t + (n - 1) * s + 1, s) for t, n, s in zip(tap, x.shape[2:], strides)]
        own = slice(g * ins, (g + 1) * ins)
        term = np.einsum("nc...,co->no...", np.float64(x[:, own]), w[(own, slice(None), *tap)])
        y[(slice(None), slice(g * outs, (g + 1) * outs), *places)] += term
    return y[(..., *(slice(a, n - b) for a, b, n in zip(padding, padding[rank:], sizes)))]


def check(shape, window, strides, padding, extra, groups=1, outs=5, is_open=False):
    rng = np.random.default_rng(0)
    x, w = random_array(rng, shape), random_array(rng, (shape[1], outs, *window))
    bias = random_array(rng, (outs * groups, *[1] * len(window)))

    def layer(x):
        y = OPERATORS[len(window)](x, relax.const(w), strides, padding, extra, groups=groups)
        return relax.op.nn.relu(y + relax.const(bias))

    mod = relax_model(layer, x, open_axes={shape[-1]: "width"} if is_open else None)
    mod = schedlib.apply_schedule(mod)
    assert sum("by_phases" in row.function for row in schedlib.explain(mod)) == 1
    wanted = np.maximum(reference(x, w, strides, padding, extra, groups) + bias, 0)
    assert_close(run_model(mod, x), wanted)


@pytest.mark.parametrize(
    "case",
    [
        ((1, 6, 5, 7), (2, 2), (2, 2), (0, 0, 0, 0), (0, 0)),
        ((2, 6, 5, 7), (3, 4), (2, 3), (1, 2, 0, 1), (1, 2), 2),
        ((1, 4, 5, 9), (4, 4), (2, 2), (1, 1, 1, 1), (0, 0), 4, 1),
        ((1, 3, 4, 7), (1, 3), (3, 1), (0, 1, 0, 1), (2, 0), 1, 17, True),
        ((2, 5, 11), (16,), (8,), (4, 4), (0,), 1, 20, True),
    ],
)
def test_each_kind(case):
    check(*case)


@pytest.mark.long
@pytest.mark.parametrize("seed", seeds(12))
def test_random_windows(seed):
    rng = np.random.default_rng(seed)
    rank, groups = int(rng.integers(1, 3)), int(rng.integers(1, 3))
    window, strides = (rng.integers(1, most, rank).tolist() for most in (6, 5))
    padding = [int(rng.integers(k)) for k in window * 2]
    extra = [int(rng.integers(s)) for s in strides]
    shape = (1 + seed % 2, groups * int(rng.integers(2, 9)), *rng.integers(9, 14, rank).tolist())
    check(shape, window, strides, padding, extra, groups, int(rng.integers(1, 20)))
