"""Relax's own operators on infinities, NaN and 16-bit floats, beside NumPy."""

import numpy as np
import pytest
import tvm
from tvm import relax
from tvm.relax import op

import schedlib
from schedlib import graph
from schedlib.graph.rewriter import arrays_of

pytestmark = pytest.mark.filterwarnings("ignore:Some functions will be slow")


def module_of(body, *arrays):
    builder = relax.BlockBuilder()
    params = [
        relax.Var(f"x{i}", relax.TensorType(x.shape, str(x.dtype))) for i, x in enumerate(arrays)
    ]
    with builder.function("main", params):
        builder.emit_func_output(relax.Tuple([builder.emit(y) for y in body(*params)]))
    return builder.get()


def model_of(body, *arrays):
    return schedlib.load(schedlib.compile(module_of(body, *arrays)))


def check(body, wanted, *arrays):
    for position, pair in enumerate(zip(model_of(body, *arrays)(*arrays), wanted, strict=True)):
        np.testing.assert_allclose(*pair, rtol=1e-3, err_msg=f"output {position}")


def test_rows_of_the_worst_value():
    x = np.float32([[-np.inf] * 37, [np.inf] * 37, range(37)])
    padded = np.pad(x, ((0, 0), (1, 0)), constant_values=-np.inf)

    def body(x):
        pool = op.nn.max_pool1d(op.expand_dims(x, 0), 2, 2, (1, 0))
        return op.max(x, 1), op.min(x, 1), op.argmax(x, 1), op.argmin(x, 1), pool

    pooled = padded.reshape(1, 3, 19, 2).max(-1)
    check(body, [x.max(1), x.min(1), x.argmax(1), x.argmin(1), pooled], x)


def test_nan_in_comparisons_and_sorts():
    x = np.float32([3, np.nan, 1, -np.inf, 5, 0])

    def body(x):
        unequal = op.not_equal(x, x), op.logical_not(op.less(x, relax.const(2.0)))
        return *unequal, op.astype(x, "bool"), op.sort(x), op.topk(x, 2, ret_type="indices")

    check(body, [x != x, ~(x < 2), x.astype(bool), np.sort(x), [1, 4]], x)


def test_the_number_zero_as_a_factor_and_a_divisor():
    x, zero = np.float32([3, np.nan, -np.inf, 0]), relax.const(0.0)
    wanted = [[0, np.nan, np.nan, 0], [np.inf, np.nan, -np.inf, np.nan]]
    check(lambda x: (zero * x, x / zero), wanted, x)


def test_sums_of_16_bit_floats():
    x = np.ones(4096, "float16")
    wanted = [4096, 1, np.arange(1, 4097), np.full(4096, 1 / 4096)]
    check(lambda x: (op.sum(x), op.mean(x), op.cumsum(x), op.nn.softmax(x)), wanted, x)


def test_a_scatter_with_narrower_indices_checks_each():
    arrays = np.zeros((2, 3), "float32"), np.int64([[1, 0], [-1, 1]]), np.ones((2, 2), "float32")
    model = model_of(lambda *x: [op.scatter_elements(*x, 1, "add")], *arrays)
    assert model(*arrays)[0].tolist() == [[1, 1, 0], [0, 1, 1]]
    with pytest.raises(schedlib.SchedlibError, match="out of range"):
        model(arrays[0], np.int64([[3, 0], [0, 1]]), arrays[2])


@pytest.mark.long
def test_what_a_gpu_wraps_around_topis_kernels():
    """It is run here around their twins for CPUs, which have the same faults."""
    x, ones = np.float32([3, np.nan, 1, -np.inf, 5, 0]), np.ones(4096, "float16")
    arrays = x, ones, np.int64([[1, 0], [1, 1]]), np.ones((2, 2), "float32")

    def body(x, ones, indices, updates):
        top = op.topk(op.astype(x, "bfloat16"), 2)
        scattered = op.scatter_elements(op.zeros((2, 3), "float32"), indices, updates, 0, "add")
        return op.sort(x), op.astype(top[0], "float32"), top[1], op.cumsum(ones, 0), scattered

    mod, cuda = module_of(body, *arrays), schedlib.resolve_target("cuda -arch=sm_80")
    wrapped = graph._rewritten(graph.in_dataflow(mod), *graph._mends(mod, cuda))
    library = tvm.compile(graph.legalize(wrapped, cpu := tvm.target.Target("llvm")), cpu)
    got = relax.VirtualMachine(library, tvm.cpu())["main"](*map(tvm.runtime.tensor, arrays))
    wanted = np.sort(x), [np.nan, 5], [1, 4], np.arange(1, 4097), [[0, 1, 0], [2, 1, 0]]
    for pair in zip(arrays_of(got), wanted, strict=True):
        np.testing.assert_allclose(*pair, rtol=1e-3)
    assert "argsort" in schedlib.compile(mod, cuda).mod.imports[0].imports[0].inspect_source()
