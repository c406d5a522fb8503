import itertools

import numpy as np
import pytest
import tvm
from support import (
    HOST,
    TARGETS,
    assert_close,
    check,
    check_against_unscheduled,
    long_after,
    pick,
    random_array,
    random_dense_knobs,
    random_inputs,
    run,
    scheduled,
    seeds,
)
from tvm import te, topi
from tvm.s_tir.meta_schedule.testing import te_workload

import schedlib


def convolve(x, w, stride, padding, dilation, groups):
    """Channels first, in float64: one matrix product for each place in the window."""
    rank = x.ndim - 2
    x = np.pad(np.float64(x), [(0, 0), (0, 0)] + [(padding, padding)] * rank)
    size = [(n - dilation * (k - 1) - 1) // stride + 1 for n, k in zip(x.shape[2:], w.shape[2:])]
    out = np.zeros((x.shape[0], groups, w.shape[0] // groups, *size))
    for tap in itertools.product(*map(range, w.shape[2:])):
        window = [slice(t * dilation, None, stride) for t in tap]
        part = x[(..., *window)][(..., *map(slice, size))].reshape(len(x), groups, -1, *size)
        taps = w[(..., *tap)].reshape(groups, -1, w.shape[1])
        out += np.einsum("ngc...,goc->ngo...", part, taps)
    return out.reshape(len(x), -1, *size)


@pytest.mark.parametrize("seed", long_after(15, seeds(30)))
def test_random_convolution(seed):
    rng = np.random.default_rng(seed)
    rank, last = pick(rng, [1, 2, 2, 2, 3]), rng.random() < 0.6
    groups, ins, outs = pick(
        rng,
        [
            (1, 3, 16),
            (1, 8, 35),
            (1, 17, 64),
            (1, 1, 6),
            (2, 4, 6),
            (3, 2, 17),
            (24, 1, 1),
            (5, 1, 2),
        ],
    )
    stride, padding, dilation = pick(rng, [1, 1, 2]), pick(rng, [0, 1, 2]), pick(rng, [1, 1, 2])
    window = [pick(rng, [1, 2, 3, 3]) for _ in range(rank)]
    image = [int(rng.integers(5, 20 if rank < 3 else 8)) for _ in range(rank)]
    x = random_array(rng, [pick(rng, [1, 2]), groups * ins, *image])
    w = random_array(rng, [groups * outs, ins, *window])
    wanted = convolve(x, w, stride, padding, dilation, groups)
    layouts = ["NC" + "DHW"[-rank:], "OI" + "DHW"[-rank:]]
    if last:
        x, wanted = np.moveaxis(x, 1, -1).copy(), np.moveaxis(wanted, 1, -1)
        w = w.transpose(*range(2, rank + 2), 1, 0).copy()
        layouts = ["N" + "DHW"[-rank:] + "C", "DHW"[-rank:] + "IO"]

    data, weights, residual = (te.placeholder(a.shape) for a in (x, w, wanted))
    out = topi.nn.conv(data, weights, stride, padding, dilation, groups, *layouts)
    r = random_array(rng, wanted.shape)
    if rng.random() < 0.6:
        out, wanted = topi.nn.relu(out + residual), np.maximum(wanted + r, 0)
    func, target = te.create_prim_func([data, weights, residual, out]), pick(rng, TARGETS)
    mod = schedlib.apply_schedule(func, "conv", target=target, **random_dense_knobs(rng))
    check(mod, [x, w, r], wanted, target=target)


@pytest.mark.parametrize("seed", seeds(10))
def test_windows_that_are_padded_in_place(seed):
    rng = np.random.default_rng(seed)
    size, stride, padding = pick(rng, [2, 3, 5]), pick(rng, [1, 2]), pick(rng, [1, 2])
    shape = [pick(rng, [1, 2]), *map(int, rng.integers(3, 16, 2)), pick(rng, [3, 16, 43])]
    x, w = random_array(rng, shape), random_array(rng, [size, size, shape[3], 1])
    wanted = convolve(
        x.transpose(0, 3, 1, 2), w.transpose(2, 3, 0, 1), stride, padding, 1, len(x.T)
    )
    if seed % 3 == 0:
        shape[2] = tvm.tirx.Var("width", "int32")
    data, weights = te.placeholder(shape), te.placeholder(w.shape)
    out = topi.nn.depthwise_conv2d_nhwc(data, weights, stride, padding, 1)
    target, knobs = pick(rng, TARGETS), random_dense_knobs(rng) | {"variant": "outer"}
    mod = scheduled(te.create_prim_func([data, weights, out]), "conv", target, **knobs)
    assert "PaddedInput" not in mod.script()
    check(mod, [x, w], wanted.transpose(0, 2, 3, 1), target=target)


@pytest.mark.parametrize(
    ("image", "kernel"), [((2, 1, 4, 20), (1, 1, 3, 1)), ((1, 1, 6, 8), (1, 1, 1, 3))]
)
def test_convolutions_with_unit_dimensions(image, kernel):
    data, weights = te.placeholder(image), te.placeholder(kernel)
    func = te.create_prim_func([data, weights, topi.nn.conv2d_nchw(data, weights, 1, 0, 1)])
    x, w = random_inputs(func, 2)
    check(scheduled(func, "conv"), [x, w], convolve(x, w, 1, 0, 1, 1))


def test_pointwise_convolution_is_a_dense():
    data, weights = te.placeholder((1, 9, 9, 24)), te.placeholder((1, 1, 24, 40))
    check_against_unscheduled([data, weights, topi.nn.conv2d_nhwc(data, weights, 1, 0, 1)], "dense")


@pytest.mark.parametrize("stride", [1, 2])
def test_transposed_convolution(stride):
    data, weights = te.placeholder((1, 6, 7, 9)), te.placeholder((6, 20, 3, 3))
    out = topi.nn.conv2d_transpose_nchw(data, weights, (stride, stride), 1, "float32", (0, 0))
    check_against_unscheduled([data, weights, out], "conv")


@pytest.mark.parametrize("symbolic", ["batch", "width"])
def test_symbolic_convolution(symbolic):
    n = tvm.tirx.Var("n", "int64")
    shape = (n, 6, 9, 5) if symbolic == "batch" else (1, 6, n, 5)
    data, weights = te.placeholder(shape), te.placeholder((3, 3, 5, 20))
    out = topi.nn.relu(topi.nn.conv(data, weights, 1, 1, 1, 1, "NHWC", "HWIO"))
    mod = scheduled(te.create_prim_func([data, weights, out]), "conv")
    kernel, rng = tvm.compile(mod, HOST)["main"], np.random.default_rng(0)
    for size in (1, 2, 19, 40):
        x = random_array(rng, [size if extent is n else extent for extent in shape])
        w = random_array(rng, (3, 3, 5, 20))
        wanted = convolve(x.transpose(0, 3, 1, 2), w.transpose(3, 2, 0, 1), 1, 1, 1, 1)
        wanted = np.maximum(wanted.transpose(0, 2, 3, 1), 0)
        assert_close(run(kernel, [x, w], [(wanted.shape, "float32")])[0], wanted)


# TVM's own workloads, at sizes whose unscheduled reference runs in a moment.
WORKLOADS = {
    "batch_matmul_nkkm": ("dense", (2, 33, 47, 29)),
    "conv1d_nlc": ("conv", (1, 37, 12, 20, 3, 2, 1)),
    "conv2d_nhwc": ("conv", (1, 21, 21, 3, 24, 7, 2, 3)),
    "conv3d_ndhwc": ("conv", (1, 5, 9, 9, 3, 16, 3, 2, 1)),
    "depthwise_conv2d_nhwc": ("conv", (1, 14, 14, 24, 3, 1, 1)),
    "conv2d_transpose_nhwc": ("conv", (1, 4, 4, 16, 12, 4, 2, 1)),
    "conv2d_capsule_nhwijc": ("conv", (1, 6, 6, 4, 8, 3, 2, 1)),
    "norm_bmn": ("reduction", (2, 33, 47)),
    "matmul_relu": ("dense", (33, 47, 29)),
    "conv2d_nchw_bias_bn_relu": ("conv", (1, 12, 12, 5, 20, 3, 3, 1, 1)),
    "max_pool2d_nchw": ("reduction", (1, 12, 12, 5, 1)),
    "softmax_mn": ("reduction", (13, 77)),
}


@pytest.mark.parametrize("name", WORKLOADS)
def test_tvm_workloads(name):
    family, sizes = WORKLOADS[name]
    check_against_unscheduled(list(getattr(te_workload, name)(*sizes)), family)
