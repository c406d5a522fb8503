import numpy as np
import pytest
import tvm
from support import assert_close, random_array, relax_model, run_model
from tvm import relax

import schedlib
from schedlib.api import planned

op, RNG = relax.op, np.random.default_rng(0)


def conv(x, ins, outs, window):
    weights = relax.const(random_array(RNG, (outs, ins, window, window)) / np.float32(ins))
    return op.nn.relu(op.nn.conv2d(x, weights, padding=window // 2))


def calls_in_place(built):
    return sum("call " in line and "_in_place" in line for line in built.as_text().splitlines())


@pytest.mark.parametrize(("width", "in_place"), [(32, 3), (20, 0)])
def test_convolutions_write_their_parts_in_place(width, in_place):
    def fire(x):
        skip = relax.BlockBuilder.current().emit(conv(x, 3, 16, 1))
        parts = [conv(skip, 16, width, 1), skip, conv(skip, 16, 48, 3)]
        return conv(op.concat(parts, 1), width + 64, 5, 1)

    x = random_array(RNG, (2, 3, 13, 11))
    mod = relax_model(fire, x)
    built = schedlib.compile(mod)
    assert calls_in_place(built) == in_place
    assert_close(run_model(built, x), run_model(tvm.compile(mod, "llvm"), x))


@pytest.mark.parametrize("axis", [0, 1])
def test_products_side_by_side_or_one_above_the_other(axis):
    x, a, b = (random_array(RNG, shape) for shape in [(7, 9), (9, 32), (9, 32)])
    mod = relax_model(lambda x: op.concat([op.matmul(x, relax.const(w)) for w in (a, b)], axis), x)
    built, final = planned(mod, None, builds=True).build()
    assert calls_in_place(built) == 2
    assert {row.schedule for row in schedlib.explain(final) if "_in_place" in row.function} == {
        "dense"
    }
    assert_close(run_model(built, x), np.concatenate([x @ a, x @ b], axis))
