"""Borders under masks: right in every lane, and never touching what lies outside."""

import ctypes
import mmap

import numpy as np
import pytest
import tvm
from numpy.lib.stride_tricks import sliding_window_view
from support import TARGETS, assert_close, random_array, relax_model
from tvm import relax, te

import schedlib

nn, RNG = relax.op.nn, np.random.default_rng(0)
WIDTHS = (3, 5, 16, 17, 31, 47, 130, 161)


def fenced(array, at_end):
    """A copy beside a page that faults."""
    pages = -(-array.nbytes // mmap.PAGESIZE)
    memory = np.frombuffer(mmap.mmap(-1, (pages + 2) * mmap.PAGESIZE), np.uint8)
    for page in (0, pages + 1):
        address = ctypes.c_void_p(memory.ctypes.data + page * mmap.PAGESIZE)
        assert ctypes.CDLL(None).mprotect(address, mmap.PAGESIZE, 0) == 0
    start = (pages + 1) * mmap.PAGESIZE - array.nbytes if at_end else mmap.PAGESIZE
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def pooled(combine, outside, size, stride, pad):
    def wanted(x):
        padded = np.pad(x, [(0, 0), (0, 0), (pad, pad), (pad, pad)], constant_values=outside)
        windows = sliding_window_view(padded, (size, size), (2, 3))
        return combine(windows[:, :, ::stride, ::stride], axis=(4, 5))

    return wanted


SIDES = [(0, 0)] * 3 + [(2, 1)]
CASES = {
    "max pool": (lambda x: nn.max_pool2d(x, 3, 2, 1), pooled(np.max, -np.inf, 3, 2, 1)),
    "stride 3": (lambda x: nn.max_pool2d(x, 3, 3), pooled(np.max, -np.inf, 3, 3, 0)),
    "mean pool": (
        lambda x: nn.avg_pool2d(x, 5, 1, 2, count_include_pad=True),
        pooled(np.mean, 0, 5, 1, 2),
    ),
    "pad": (lambda x: nn.pad(x, np.ravel(SIDES).tolist()), lambda x: np.pad(x, SIDES)),
    "concat": (lambda x: relax.op.concat([x, -x, x], 3), lambda x: np.concatenate([x, -x, x], 3)),
    "sum": (lambda x: relax.op.sum(x, [2, 3]), lambda x: x.sum((2, 3))),
    "max": (lambda x: relax.op.max(x, 3), lambda x: x.max(3)),
    "columns": (lambda x: relax.op.min(x, 2), lambda x: x.min(2)),
    "cube": (lambda x: x * x * x, lambda x: x * x * x),
}


@pytest.mark.parametrize("target", TARGETS[:2], ids=lambda target: target.attrs["mcpu"])
@pytest.mark.parametrize("case", CASES)
def test_an_open_width_is_right_and_stays_inside_its_input(case, target):
    build, wanted = CASES[case]
    mod = relax_model(build, np.zeros((1, 2, 11, 9), "float32"), open_axes={9: "width"})
    model = schedlib.load(schedlib.compile(mod, target))
    for width in WIDTHS:
        x = random_array(RNG, (1, 2, 11, width))
        x[0, 1, 4, -1] = np.nan
        for at_end in (False, True):
            assert_close(model(fenced(x, at_end))[0], wanted(x))


@pytest.mark.parametrize("width", [7, 37])
@pytest.mark.parametrize("case", ["max pool", "stride 3", "mean pool", "pad"])
def test_so_does_a_fixed_one(case, width):
    (build, wanted), x = CASES[case], random_array(RNG, (1, 2, 23, width))
    model = schedlib.load(schedlib.compile(relax_model(build, x)))
    for at_end in (False, True):
        assert_close(model(fenced(x, at_end))[0], wanted(x))


@pytest.mark.parametrize("dtype", ["float32", "float64", "uint8"])
def test_a_reflection_of_open_length(dtype):
    x = te.placeholder((3, length := te.var("length", "int64")), dtype)
    func = te.create_prim_func([x, tvm.topi.nn.mirror_pad(x, (0, 20), (0, 2), "REFLECT")])
    model = schedlib.load(schedlib.compile(func))
    for length in (21, 32, 45, 200):
        given = random_array(RNG, (3, length), dtype)
        assert_close(model(given)[0], np.pad(given, [(0, 0), (20, 2)], "reflect"))


@pytest.mark.parametrize(("cpu", "has_masks"), [("haswell", True), ("nehalem", False)])
def test_only_a_cpu_with_masks_gets_them(cpu, has_masks):
    mod = relax_model(CASES["pad"][0], np.zeros((1, 2, 11, 9), "float32"), open_axes={9: "width"})
    target = f"llvm -mtriple=x86_64-linux-gnu -mcpu={cpu}"
    assert ("masked_load" in schedlib.apply_schedule(mod, target=target).script()) == has_masks


@pytest.mark.parametrize("stride", [1, 2])
def test_only_tiles_inside_an_open_image_skip_the_tests_for_its_border(stride):
    weights = random_array(RNG, (3, 3, 1, 16))

    def build(x):
        layouts = {"data_layout": "NHWC", "kernel_layout": "HWIO"}
        return nn.conv2d(x, relax.const(weights), stride, 1, groups=16, **layouts)

    mod = relax_model(build, np.zeros((1, 7, 9, 16), "float32"), open_axes={7: "h", 9: "w"})
    updates = [x for x in schedlib.apply_schedule(mod).script().splitlines() if "_local[" in x]
    assert {"if_then_else" in x for x in updates if x.count("_local[") == 2} == {True, False}
    model = schedlib.load(schedlib.compile(mod))
    for height, width in ((1, 1), (2, 30), (5, 9), (4, 17), (3, 34), (6, 53)):
        x = random_array(RNG, (1, height, width, 16))
        windows = sliding_window_view(np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)]), (3, 3), (1, 2))
        wanted = np.einsum("nhwcrs,rsc->nhwc", windows[:, ::stride, ::stride], weights[:, :, 0])
        for at_end in (False, True):
            assert_close(model(fenced(x, at_end))[0], wanted)
