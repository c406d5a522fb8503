"""These checks are in the library, so they hold on TVM's runtime alone."""

import numpy as np
import pytest
import tvm
from tvm import te, tirx, topi

import schedlib

pytestmark = pytest.mark.filterwarnings("ignore:Some functions will be slow")
TABLE = np.float32(np.arange(40)).reshape(10, 4)


def caller(compute, shape=(3,)):
    table, indices = te.placeholder(TABLE.shape), te.placeholder(shape, "int64")
    result = compute(table, indices)
    built = schedlib.compile(te.create_prim_func([table, indices, result]))

    def call(values, out_shape=None):
        output = np.zeros(out_shape or [int(n) for n in result.shape], "f")
        tensors = [tvm.runtime.tensor(x) for x in (TABLE, np.array(values), output)]
        built["main"](*tensors)
        return tensors[-1].numpy()

    return call


def rows(table, indices):
    return te.compute((indices.shape[0], 4), lambda i, j: table[indices[i], j])


def summed(table, indices):
    k = te.reduce_axis((0, 3))
    return te.compute((4,), lambda j: te.sum(table[indices[k], j], k))


def scattered(table, indices):
    return topi.scatter_elements(table, indices, topi.full((1, 4), "float32", -1.0), 0)


@pytest.mark.parametrize(
    ("compute", "good", "wanted", "bad"),
    [
        (lambda t, i: rows(t, i * 2 + 1), [0, 4, 2], TABLE[[1, 9, 5]], [0, 5, 2]),
        (
            lambda t, i: te.compute((3,), lambda k: t[i[i[k]], 0]),
            [2, 0, 1],
            [4, 8, 0],
            [2**40, 0, 1],
        ),
        (summed, [0, 9, 9], TABLE[[0, 9, 9]].sum(0), [0, 9, -(10**9)]),
        (
            lambda t, i: te.compute((3,), lambda k: tirx.if_then_else(i[k] < 0, -1.0, t[i[k], 1])),
            [-(10**9), 0, 9],
            [-1, 1, 37],
            [-1, 0, 10],
        ),
        (scattered, [[0, 0, 0, 0]], [[-1] * 4, *TABLE[1:]], [[0, 0, 0, 10**9]]),
    ],
    ids=["computed", "chained", "reduced", "guarded", "scattered"],
)
def test_an_index_out_of_range_is_an_error(compute, good, wanted, bad):
    call = caller(compute, np.shape(good))
    with pytest.raises(IndexError, match="index is out of range"):
        call(bad)
    np.testing.assert_array_equal(call(good), wanted)


def test_a_length_past_a_table_is_an_error():
    def positions(table, ids):
        return te.compute((ids.shape[0], 4), lambda i, j: table[i, j] + ids[i].astype("float32"))

    call = caller(positions, (tirx.Var("n", "int64"),))
    np.testing.assert_array_equal(call([0] * 10, (10, 4)), TABLE)
    with pytest.raises(IndexError, match="length is out of range for an axis of size 10"):
        call([0] * 11, (11, 4))
