"""Scans, ragged sums, scatters and routed products. `irregular_programs.py` has more spellings."""

import math

import numpy as np
import pytest
import tvm
from irregular_cases import RNG, embedding_bag, experts, index_add, selective_scan
from support import (
    HOST,
    IS_X86,
    TARGETS,
    assert_close,
    check,
    long_after,
    random_array,
    relax_model,
    run,
    run_model,
    scheduled,
)
from tvm import ir, relax, te, tirx, topi
from tvm.script import tirx as T

import schedlib
from schedlib.analysis.ir import find, op_name

CASES = {
    embedding_bag: "reduction",
    index_add: "reduction",
    selective_scan: "reduction",
    experts: "dense",
}
KNOBS = [
    {"parallel": True, "prefetch": True},
    {"parallel": True, "vectors": 3, "block_n": 20, "block_k": 9, "tile_m": 3, "split": "columns"},
    {"vectorize": False, "blocking": True, "split": "rows", "parallel": True},
    {"unroll": False, "tile_n": 20, "distance": 200, "prefetch": True},
]


def loops_of(mod, kind):
    return [loop for loop in find(mod["main"], tirx.For) if loop.kind == kind]


@pytest.mark.parametrize(("knobs", "case"), long_after(4, [(k, c) for k in KNOBS for c in CASES]))
def test_each_kind_with_any_knobs(knobs, case):
    func, inputs, wanted = case()
    target = TARGETS[KNOBS.index(knobs) % len(TARGETS)]
    mod = scheduled(func, CASES[case], target, **knobs)
    check(mod, inputs, wanted, target=target)
    assert bool(loops_of(mod, tirx.ForKind.PARALLEL)) >= knobs.get("parallel", False)
    assert bool(loops_of(mod, tirx.ForKind.VECTORIZED)) == knobs.get("vectorize", True)


def test_a_selective_scan_stores_no_history_and_calls_no_exp():
    mod = scheduled(selective_scan(length=500)[0], "reduction")
    buffers = [stmt.buffer for stmt in find(mod["main"], (tirx.AllocBuffer, tirx.DeclBuffer))]
    assert 0 < max(math.prod(map(int, buffer.ty.shape)) for buffer in buffers) < 500
    assert "exp" not in map(op_name, find(mod["main"], ir.Call))


@pytest.mark.parametrize("split", ["rows", "columns"])
def test_a_scatter_adds_in_the_order_that_was_written(split):
    func, inputs, wanted = index_add()
    kernel = tvm.compile(scheduled(func, "reduction", parallel=True, split=split), HOST)["main"]
    np.testing.assert_array_equal(run(kernel, inputs, [(wanted.shape, "float32")])[0], wanted)


@pytest.mark.parametrize(
    ("shape", "axis"),
    long_after(2, [((19, 45), 1), ((2, 100), 1), ((19, 300), 0), ((3, 9, 20), 1), ((3, 9, 20), 2)]),
)
def test_a_models_running_sum_is_in_vectors(shape, axis):
    x = random_array(RNG, shape)
    mod = schedlib.apply_schedule(relax_model(lambda x: relax.op.cumsum(x, axis), x))
    assert "T.vectorized" in mod["cumsum"].script()
    assert_close(run_model(mod, x), np.float64(x).cumsum(axis), 2e-7)


@pytest.mark.long
@pytest.mark.parametrize("axis", [0, 1])
def test_a_running_sum_of_open_sizes_down_to_zero(axis):
    x = np.ones((2, 3), "float32")
    model = relax_model(lambda x: relax.op.cumsum(x, axis), x, open_axes={2: "m", 3: "n"})
    built = tvm.compile(schedlib.apply_schedule(model, parallel=True), HOST)
    for shape in [(1, 1), (0, 4), (4, 0), (1, 70), (9, 33), (20, 300)]:
        x = random_array(RNG, shape)
        assert_close(run_model(built, x), np.float64(x).cumsum(axis))


@pytest.mark.parametrize("is_padded", [False, True])
def test_a_mask_becomes_bounds_unless_rows_are_only_padded(is_padded):
    x, w = te.placeholder((6, 50) if is_padded else (50,)), te.placeholder((50, 20))
    ends, k = te.placeholder((6,), "int32"), te.reduce_axis((0, 50))

    def element(i, j):
        term = (x[i, k] if is_padded else x[k]) * w[k, j]
        return te.sum(tirx.if_then_else(k < ends[i], term, 0.0), k)

    mod = scheduled(te.create_prim_func([x, w, ends, te.compute((6, 20), element)]), "dense")
    assert ("variant" in schedlib.explain(mod)[0].knobs) == is_padded
    a, b = random_array(RNG, (6, 50) if is_padded else 50), random_array(RNG, (50, 20))
    lengths = np.int32([0, 50, 99, -3, 7, 1])
    check(mod, [a, b, lengths], np.float64(a * (np.arange(50) < lengths[:, None])) @ b)


@pytest.mark.long
@pytest.mark.parametrize("rows", [9, 10])
@pytest.mark.parametrize("compare", [np.less, np.less_equal, np.greater, np.greater_equal])
def test_a_sum_on_either_side_of_its_own_place(compare, rows):
    x, k = te.placeholder((9, 20)), te.reduce_axis((0, 9))
    node = {np.less: tirx.LT, np.less_equal: tirx.LE, np.greater: tirx.GT}.get(compare, tirx.GE)
    y = te.compute((rows, 20), lambda i, j: te.sum(tirx.Select(node(k.var, i), x[k, j], 0.0), k))
    mod, data = scheduled(te.create_prim_func([x, y]), "reduction"), random_array(RNG, (9, 20))
    assert ("variant" not in schedlib.explain(mod)[0].knobs) == (rows == 9 or compare is np.less)
    check(mod, [data], compare(np.arange(9), np.arange(rows)[:, None]) @ np.float64(data))


def test_the_stages_around_a_scan_are_scheduled():
    x, w = te.placeholder((30, 20)), te.placeholder((20, 20))
    func = te.create_prim_func([x, w, topi.matmul(topi.cumsum(topi.matmul(x, w), 0), w)])
    mod = scheduled(func, "dense")
    assert "tile_m" in schedlib.explain(mod)[0].knobs
    a, b = random_array(RNG, (30, 20)), random_array(RNG, (20, 20))
    check(mod, [a, b], (np.float64(a) @ b).cumsum(0) @ b)


@T.prim_func(s_tir=True)
def overlapping_rows(x: T.Buffer((300,)), out: T.Buffer((300,))):
    """Each row of 20 starts 10 after the last, so rows are not independent."""
    for i in range(300):
        out[i] = x[i]
    for i, j in T.grid(28, 20):
        out[i * 10 + j] = out[i * 10 + j] * T.float32(0.5) + x[j]


@T.prim_func(s_tir=True)
def reads_ahead(x: T.Buffer((30, 10)), out: T.Buffer((30, 10))):
    """Its reader needs a later step of the history, so the two cannot run together."""
    h = T.alloc_buffer((30, 10))
    for t, d in T.grid(30, 10):
        h[t, d] = x[t, d] + T.if_then_else(t > 0, h[t - 1, d], T.float32(0))
    for t, d in T.grid(30, 10):
        out[t, d] = h[T.min(t + 1, 29), d] - h[t, 9 - d]


@T.prim_func(s_tir=True)
def steered_by_itself(x: T.Buffer((30, 10)), out: T.Buffer((30, 10))):
    """A place in one column comes from what was stored in another."""
    for t, d in T.grid(30, 10):
        out[t, d] = T.float32(0)
    for t, d in T.grid(30, 10):
        out[T.Cast("int32", out[t, 0] > T.float32(0)) * 29, d] += x[t, d]


@pytest.mark.parametrize("func", [overlapping_rows, reads_ahead, steered_by_itself])
def test_loops_that_only_look_independent(func):
    func = func.with_attr("global_symbol", "main")
    x = random_array(RNG, [int(n) for n in func.params[0].ty.shape])
    (wanted,) = run(tvm.compile(func, "llvm")["main"], [x], [(x.shape, "float32")])
    check(scheduled(func, "reduction", parallel=True), [x], wanted)


@pytest.mark.parametrize(
    ("case", "position"),
    long_after(1, [(embedding_bag, 1), (embedding_bag, 2), (index_add, 1), (experts, 2)]),
)
def test_a_compiled_library_checks_its_indices(case, position):
    func, inputs, wanted = case()
    kernel = schedlib.compile(func)["main"]
    assert_close(run(kernel, inputs, [(wanted.shape, "float32")])[0], wanted)
    for bad in (10**6, -(10**6), 2**31 - 1, -(2**31)):
        inputs[position][7] = bad
        with pytest.raises(IndexError, match="out of range"):
            run(kernel, inputs, [(wanted.shape, "float32")])


def test_an_index_that_wraps_into_range_is_refused():
    @T.prim_func(s_tir=True)
    def main(index: T.Buffer((3,), "int32"), out: T.Buffer((256,))):
        for e, d in T.grid(3, 64):
            out[index[e] * 64 + d] = T.float32(1)

    with pytest.raises(IndexError, match="out of range"):
        run(schedlib.compile(main)["main"], [np.int32([0, 2**26, 1])], [((256,), "float32")])


def test_an_index_that_no_row_uses_may_be_anything():
    func, (table, index, offsets), wanted = embedding_bag()
    offsets[-1], index[-1] = len(index) - 1, -1
    wanted[-1] = table[index[offsets[-2] : -1]].sum(0)
    (got,) = run(
        schedlib.compile(func)["main"], [table, index, offsets], [(wanted.shape, "float32")]
    )
    assert_close(got, wanted)


@pytest.mark.long
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "int8"])
def test_a_bag_of_narrow_numbers(dtype):
    func, inputs, wanted = embedding_bag(dtype=dtype)
    check(scheduled(func, "reduction", prefetch=True), inputs, wanted)


@pytest.mark.long
@pytest.mark.parametrize("case", CASES)
def test_each_kind_is_verified_tuned_and_loaded(case, tmp_path):
    func, inputs, wanted = case()
    assert "verified" in schedlib.verify(func, inputs=inputs)[0].reason
    schedlib.tune(func, work_dir=tmp_path, inputs=inputs, max_trials=2, progress=False)
    loaded = schedlib.load_tuning(case()[0], tmp_path, strict=True)
    assert (schedlib.explain(loaded)[0].origin, schedlib.explain(loaded)[0].schedule) == (
        "tuned",
        CASES[case],
    )
    check(loaded, inputs, wanted)


@pytest.mark.long
def test_a_buffer_that_many_open_tiles_read_has_a_short_extent():
    x = te.placeholder((16, tirx.Var("n", "int64"), 8), "int32")

    def so_far(b, i, c):
        return te.sum(x[b, k := te.reduce_axis((0, i + 1)), c], k)

    func = te.create_prim_func([x, topi.sum(te.compute(x.shape, so_far), axis=2)])
    target = schedlib.resolve_target("llvm -mcpu=x86-64") if IS_X86 else HOST
    mod = schedlib.apply_schedule(func, target=target, vectorize=True, parallel=True)
    extents = [a.buffer.ty.shape for a in find(mod["main"].body, tirx.AllocBuffer)]
    assert max(len(find(shape, tirx.Max)) for shape in extents) < 8
    data = RNG.integers(-9, 9, (16, 70, 8), "int32")
    check(mod, [data], data.cumsum(1).sum(2), target=target)
