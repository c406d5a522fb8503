"""Between floats and int64, on a CPU whose vectors have no instruction for it."""

import numpy as np
import pytest
import tvm
from numpy.lib.stride_tricks import sliding_window_view
from support import IS_X86, assert_close, random_array, relax_model
from tvm import relax, te

import schedlib

pytestmark = pytest.mark.skipif(not IS_X86, reason="Only x86 lacks them.")
AVX2 = "llvm -mtriple=x86_64-linux-gnu -mcpu=haswell"


def assembly(func):
    mod = schedlib.apply_schedule(tvm.IRModule({"main": func}), target=AVX2)
    return tvm.compile(mod, schedlib.resolve_target(AVX2)).mod.inspect_source("asm")


def test_a_cast_that_wraps_at_32_bits_is_exact_and_in_vectors():
    random = np.random.default_rng(0)
    ends = [0.99, 1, 2**31 - 128, 2**31, 2**32 - 256, 2**32, 2**32 + 512, 2**62]
    sizes = np.float32([*ends, *2 ** random.uniform(-2, 62, 504)])
    given = np.concatenate([sizes, -sizes])
    x = te.placeholder(given.shape)
    y = te.compute(given.shape, lambda i: x[i].astype("int64") % te.const(2**32, "int64"))
    func = te.create_prim_func([x, y]).with_attr("tirx.noalias", True)
    (got,) = schedlib.load(schedlib.compile(func, AVX2))(given)
    assert np.array_equal(got, given.astype("int64") % 2**32)
    assert "cvttss2si" not in assembly(func)


def test_an_average_counts_its_window_at_any_open_width():
    def build(x):
        return relax.op.nn.avg_pool2d(x, 3, 1, 1, count_include_pad=False)

    mod = relax_model(build, np.zeros((1, 2, 7, 9), "float32"), open_axes={9: "width"})
    assert "float64" in schedlib.apply_schedule(mod, target=AVX2).script()
    model = schedlib.load(schedlib.compile(mod, AVX2))
    for width in (1, 2, 8, 9, 23):
        x = random_array(np.random.default_rng(width), (1, 2, 7, width))
        padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)], constant_values=np.nan)
        assert_close(model(x)[0], np.nanmean(sliding_window_view(padded, (3, 3), (2, 3)), (4, 5)))
