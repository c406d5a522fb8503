import numpy as np
import pytest
import tvm
from own_bag import bag, bag_inputs, bag_sums
from support import assert_close, matmul, random_array
from tvm import te, topi
from tvm.script import tirx as T

import schedlib
from schedlib import SchedlibError

pytestmark = pytest.mark.filterwarnings("ignore:Some functions will be slow")
rng = np.random.default_rng(0)


def loaded(func):
    return schedlib.load(schedlib.compile(func))


def test_it_takes_inputs_and_returns_outputs_and_is_still_a_kernel(tmp_path):
    executable = schedlib.compile(matmul(5, 7, 3).with_attr("global_symbol", "product"))
    executable.export_library(path := str(tmp_path / "product.so"))
    a, b = random_array(rng, (5, 3)), random_array(rng, (3, 7))
    for model in map(schedlib.load, (executable, path)):
        assert repr(model) == "Model(A: float32[5, 3], B: float32[3, 7]) -> C: float32[5, 7]"
        assert_close(model(a, b)[0], a @ b)
        assert_close(model.run({"B": b, "A": a})[0], a @ b)
    with pytest.raises(SchedlibError, match=r"Input 'B' must have the shape \[3, 7\]"):
        model(a, a)
    for kernel in (executable, executable["product"], tvm.runtime.load_module(path)):
        kernel(*map(tvm.runtime.tensor, (a, b)), c := tvm.runtime.empty((5, 7)))
        assert_close(c.numpy(), a @ b)


def test_a_function_that_is_already_scheduled():
    a, b = random_array(rng, (5, 30)), random_array(rng, (30, 7))
    func = matmul(5, 7, 30).without_attr("tirx.noalias")
    assert_close(loaded(schedlib.apply_schedule(func, block_k=8))(a, b)[0], a @ b)


def test_open_shapes_follow_from_arrays_and_numbers():
    n, count = te.var("n"), te.var("count")
    x, y = te.placeholder((n + 1,)), te.placeholder((n,))
    steps = te.compute((n, count), lambda i, j: (x[i + 1] - x[i]) * j)
    model = loaded(te.create_prim_func([x, steps, y, count, topi.concatenate([y, y])]))
    assert len({spec.name for spec in model.inputs}) == 3
    for length in (1, 6):
        values = random_array(rng, length + 1)
        first, second = model(values, values[1:], 3)
        assert_close(first, np.outer(np.diff(values), range(3)))
        assert_close(second, np.tile(values[1:], 2))
    with pytest.raises(SchedlibError, match="would have the length -2"):
        model(values, values[1:], -2)


def test_what_it_updates_is_an_input_too_and_what_it_skips_is_zero():
    @T.prim_func(s_tir=True)
    def scatter(at: T.Buffer((3,), "int32"), total: T.Buffer((4,)), seen: T.Buffer((4,))):
        for i in range(3):
            total[at[i]] = total[at[i]] + T.float32(1)
            seen[at[i]] = T.float32(1)

    start, model = np.full(4, 5, "float32"), loaded(scatter)
    for _ in range(2):
        total, seen = model([1, 1, 3], start)
        assert (total.tolist(), seen.tolist()) == ([5, 7, 5, 6], [0, 1, 0, 1])
    with pytest.raises(SchedlibError, match="index is out of range"):
        model([1, 1, 4], start)


def test_scans_and_sums_start_from_nothing():
    @T.prim_func(s_tir=True)
    def running(x: T.Buffer((6,)), y: T.Buffer((6,))):
        for i in range(6):
            y[i] = x[i] + T.if_then_else(i > 0, y[i - 1], T.float32(0))

    assert loaded(running)(np.ones(6, "float32"))[0].tolist() == [1, 2, 3, 4, 5, 6]
    assert_close(loaded(bag())(*bag_inputs())[0], bag_sums(*bag_inputs()))


def test_an_output_that_the_inputs_do_not_size_is_refused():
    x = te.placeholder((1,))
    with pytest.raises(SchedlibError, match="its inputs do not decide n"):
        loaded(te.create_prim_func([x, te.compute((te.var("n"),), lambda i: x[0])]))
