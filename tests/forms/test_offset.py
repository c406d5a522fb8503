import numpy as np
import pytest
from support import IS_X86, check, conv_3x3, int8_matmul, long_after, random_inputs

import schedlib
from schedlib.base.options import Options
from schedlib.pipeline import Pipeline
from schedlib.pipeline.modules import as_module

VNNI = schedlib.resolve_target("llvm -mtriple=x86_64-linux-gnu -mcpu=icelake-server -num-cores 2")


@pytest.mark.skipif(not IS_X86, reason="the schedule is for x86")
@pytest.mark.parametrize(
    "make",
    long_after(
        2,
        [
            lambda: int8_matmul(37, 50, 71),
            lambda: int8_matmul(48, 33, 64, transposed=True),
            lambda: conv_3x3(18, 38),
        ],
    ),
)
def test_signed_inputs_reach_vpdpbusd_and_stay_exact(make):
    func, reference = make()
    mod = Pipeline(as_module(func), Options(VNNI, portable=True)).decide().result()
    (row,) = schedlib.explain(mod)
    assert (row.knobs["instruction"], row.reason) == ("vpdpbusd", "in the offset form")
    x, w = random_inputs(func, 2)
    check(mod, [x, w], reference(x, w))
    x, w = np.full_like(x, 127), np.full_like(w, -128)
    check(mod, [x, w], reference(x, w))


def test_one_row_does_not_repay_the_sums_of_the_columns():
    (row,) = schedlib.explain(schedlib.apply_schedule(int8_matmul(1, 64, 64)[0], target=VNNI))
    assert row.reason == ""
