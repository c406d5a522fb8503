"""Functions that look like the usual ones, and break what a schedule or a finishing step assumes."""

from itertools import product

import numpy as np
import pytest
import tvm
from support import (
    HOST,
    TARGETS,
    assert_close,
    check,
    check_against_unscheduled,
    matmul,
    poison,
    random_array,
    random_inputs,
    run,
    scheduled,
)
from tvm import te, tirx, topi
from tvm.script import tirx as T

import schedlib

RNG = np.random.default_rng(0)


def after_calling(mod, *arrays, target=HOST):
    tensors = [tvm.runtime.tensor(array) for array in arrays]
    tvm.compile(mod, target)[mod.get_global_vars()[0].name_hint](*tensors)
    return [tensor.numpy() for tensor in tensors]


@T.prim_func(s_tir=True)
def init_reads_output(
    a: T.Buffer((31, 48), "float32"),
    b: T.Buffer((48, 70), "float32"),
    c: T.Buffer((31, 70), "float32"),
):
    for i, j, k in T.grid(31, 70, 48):
        with T.sblock("c"):
            vi, vj, vk = T.axis.remap("SSR", [i, j, k])
            with T.init():
                c[vi, vj] = c[vi, vj] * T.float32(0.5)
            c[vi, vj] = c[vi, vj] + a[vi, vk] * b[vk, vj]


@T.prim_func(s_tir=True)
def scaled_then_added(
    a: T.Buffer((31, 48), "float32"),
    b: T.Buffer((48, 70), "float32"),
    c: T.Buffer((31, 70), "float32"),
):
    for i, j in T.grid(31, 70):
        with T.sblock("scale"):
            vi, vj = T.axis.remap("SS", [i, j])
            c[vi, vj] = c[vi, vj] * T.float32(0.5)
    for k, i, j in T.grid(48, 31, 70):
        with T.sblock("add"):
            vk, vi, vj = T.axis.remap("RSS", [k, i, j])
            c[vi, vj] = c[vi, vj] + a[vi, vk] * b[vk, vj]


@pytest.mark.parametrize("func", [init_reads_output, scaled_then_added], ids=["init", "two nests"])
@pytest.mark.parametrize(
    "knobs", [{}, {"block_k": 20, "tile_n": 20, "parallel": True}, {"variant": "dot"}]
)
def test_a_product_that_is_added_to_its_output(func, knobs):
    a, b, c = random_inputs(func, 3)
    assert_close(
        after_calling(scheduled(func, "dense", **knobs), a, b, c)[2], np.float64(a) @ b + c / 2
    )


@T.prim_func(s_tir=True)
def transposed_in_place(a: T.Buffer((20, 20), "float32")):
    b = T.sblock_alloc_buffer((20, 20), "float32")
    for i, j in T.grid(20, 20):
        with T.sblock("read"):
            vi, vj = T.axis.remap("SS", [i, j])
            b[vi, vj] = a[vj, vi]
    for i, j in T.grid(20, 20):
        with T.sblock("write"):
            vi, vj = T.axis.remap("SS", [i, j])
            a[vi, vj] = b[vi, vj]


def test_an_update_from_other_elements_is_refused():
    with pytest.warns(schedlib.SchedlibWarning, match="in place"):
        mod = schedlib.apply_schedule(transposed_in_place)
    (x,) = random_inputs(transposed_in_place, 1)
    np.testing.assert_array_equal(after_calling(mod, x)[0], x.T)


@T.prim_func(s_tir=True)
def running_sum(a: T.Buffer((64,), "float32"), b: T.Buffer((65,), "float32")):
    for i in range(64):
        with T.sblock("scan"):
            v = T.axis.reduce(64, i)
            total: T.let[T.float32] = b[v] + a[v]
            b[v + 1] = total


def test_a_loop_that_carries_a_value_under_an_empty_schedule():
    (a,) = random_inputs(running_sum, 1)
    mod = schedlib.apply_schedule(running_sum, lambda sch: None)
    assert_close(after_calling(mod, a, np.zeros(65, "float32"))[1][1:], a.cumsum())


@pytest.mark.parametrize(
    "tie",
    [lambda old, new: old >= 0, lambda old, new: old % 2 < new % 2, lambda old, new: old + 9 > new],
)
def test_a_reducer_that_only_looks_like_argmax(tie):
    def combine(old, new):
        keep = tirx.Or(old[1] > new[1], tirx.And(old[1].equal(new[1]), tie(old[0], new[0])))
        return tirx.Select(keep, old[0], new[0]), tirx.Select(keep, old[1], new[1])

    reducer = te.comm_reducer(combine, lambda i, v: (tirx.const(-1, i), te.min_value(v)))
    x, k = te.placeholder((6, 200)), te.reduce_axis((0, 200))
    func = te.create_prim_func([x, *te.compute((6,), lambda i: reducer((k.var, x[i, k]), axis=k))])
    data = np.float32(RNG.integers(0, 3, (6, 200)))
    wanted = run(tvm.compile(func, "llvm")["main"], [data], [((6,), "int32"), ((6,), "float32")])
    check(scheduled(func, "reduction", variant="dot"), [data], *wanted)


@pytest.mark.parametrize("offset", [0, 16, 400, 40 * 40])
def test_arguments_that_overlap_give_what_the_original_gives(offset):
    a, b = te.placeholder((40, 40)), te.placeholder((40, 40))
    func = te.create_prim_func([a, b, topi.matmul(a, b) + 1.0]).without_attr("tirx.noalias")
    memory, w = random_array(RNG, 3200), random_array(RNG, (40, 40))
    mod = scheduled(func, "dense")
    assert "tirx.noalias" not in mod["main"].attrs
    results = []
    for version in (func, mod):
        whole = tvm.runtime.tensor(memory)
        x, y = (whole._create_view((40, 40), "float32", 4 * at) for at in (0, offset))
        x, y = (tvm.runtime.from_dlpack(np.from_dlpack(view)) for view in (x, y))
        tvm.compile(version, HOST)["main"](x, tvm.runtime.tensor(w), y)
        results.append(whole.numpy())
    assert_close(*results)


def test_a_function_that_promises_no_overlap_is_not_guarded():
    assert "tvm_struct_get" not in scheduled(matmul(9, 9, 9), "dense").script()


@pytest.mark.parametrize(
    "dtypes",
    [
        ("int32", "int64", "int32"),
        *(pytest.param((t,) * 3, marks=pytest.mark.long) for t in ("int32", "int64")),
    ],
)
def test_three_symbolic_extents_down_to_zero(dtypes):
    func = matmul(*map(tirx.Var, "mnk", dtypes))
    kernel = tvm.compile(scheduled(func, "dense"), HOST)["main"]
    for m, n, k in [(1, 1, 1), (7, 130, 5), (140, 5, 33), (0, 5, 3), (5, 0, 3), (5, 70, 0)]:
        a, b = random_array(RNG, (m, k)), random_array(RNG, (k, n))
        assert_close(run(kernel, [a, b], [((m, n), "float32")])[0], a.astype("float64") @ b)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_one_symbolic_extent_beside_int32_constants(dtype):
    x, w = te.placeholder((tirx.Var("m", dtype), 784)), te.placeholder((100, 784))
    mod = scheduled(te.create_prim_func([x, w, topi.nn.dense(x, w)]), "dense")
    a, b = random_array(RNG, (13, 784)), random_array(RNG, (100, 784))
    check(mod, [a, b], np.float64(a) @ b.T)


def test_a_strided_slice_of_a_symbolic_result():
    x = te.placeholder((n := tirx.Var("n", "int32"), 5))
    sums = topi.sum(x, 1)
    mod = scheduled(
        te.create_prim_func([x, te.compute((n // 3,), lambda i: sums[3 * i] * 2)]), "reduction"
    )
    data = random_array(RNG, (20, 5))
    check(mod, [data], 2 * data.sum(1)[:18:3])


@pytest.mark.parametrize("schedule", ["auto", lambda sch: None], ids=["auto", "own"])
@pytest.mark.parametrize("length", [0, tirx.Var("n", "int64")], ids=["static", "symbolic"])
def test_a_sum_of_nothing_is_zero(length, schedule):
    x = te.placeholder((3, length))
    mod = schedlib.apply_schedule(te.create_prim_func([x, topi.sum(x, 1)]), schedule)
    got = after_calling(mod, np.zeros((3, 0), "float32"), poison((3,), "float32"))[1]
    np.testing.assert_array_equal(got, 0)


@pytest.mark.long
def test_reductions_that_are_shifted_or_ragged():
    x, k = te.placeholder((9, 40)), te.reduce_axis((3, 37))
    check_against_unscheduled([x, te.compute((9,), lambda i: te.sum(x[i, k], k))], "reduction")
    image = te.placeholder((1, 3, 11, 17))
    for kind, size in product(("avg", "max"), [(3, 5), (11, 5), (1, 5), (3, 17)]):
        check_against_unscheduled([image, topi.nn.adaptive_pool(image, size, kind)], "reduction")


def test_narrow_indices_into_a_concatenation_of_wide_ones():
    a, b, at = (te.placeholder((tirx.IntImm("int64", n),), "int32") for n in (17, 33, 4))
    both = topi.concatenate([a, b])
    func = te.create_prim_func([a, b, at, te.compute(at.shape, lambda i: both[at[i]])])
    x, y, rows = np.int32(range(17)), np.int32(range(17, 50)), np.int32([3, 49, 17, 16])
    check(scheduled(func, "elementwise"), [x, y, rows], rows)


def test_a_gather_from_a_softmax():
    x, at = te.placeholder((3, 64)), te.placeholder((17,), "int32")
    chances = topi.nn.softmax(x)
    func = te.create_prim_func([x, at, te.compute((3, 17), lambda i, j: chances[i, at[j]])])
    values, columns = random_array(RNG, (3, 64)), np.int32(RNG.integers(0, 64, 17))
    wanted = np.exp(values) / np.exp(values).sum(1, keepdims=True)
    check(scheduled(func, "reduction"), [values, columns], wanted[:, columns])
    scheduled(func, "reduction", schedlib.resolve_target("cuda -arch=sm_80"))


def test_a_comparison_that_several_sums_count():
    x, d, k = te.placeholder((80,)), te.placeholder((80,), "int32"), te.reduce_axis((0, 80))
    sums = te.comm_reducer(lambda p, q: (p[0] + q[0], p[1] + q[1]), lambda *_: (te.const(0),) * 2)
    count = (x[k] > 0).astype("int32")
    func = te.create_prim_func([x, d, *te.compute((), lambda: sums((count, count // d[k]), k))])
    values, divisors = random_array(RNG, (80,)), np.int32(RNG.integers(1, 3, 80))
    wanted = (values > 0).sum(), ((values > 0) // divisors).sum()
    check(scheduled(func, "reduction"), [values, divisors], *wanted)


def test_a_spilling_tile_of_an_emulated_type_is_not_unrolled():
    mod = scheduled(matmul(40, 40, 40, "float8_e5m2"), "dense", tile_m=40)
    assert "unroll" not in schedlib.explain(mod)[0].knobs and "T.unroll" not in mod.script()


def test_a_select_that_guards_a_load():
    table, at = te.placeholder((5,)), te.placeholder((40,), "int32")
    out = te.compute((40,), lambda i: tirx.Select(at[i] < 5, table[at[i]], 0.0))
    x, rows = np.float32(np.arange(5)), np.int32([0, 3, 2**30, 4] * 10)
    check(
        scheduled(te.create_prim_func([table, at, out]), "elementwise"),
        [x, rows],
        np.where(rows < 5, rows, 0),
    )


@pytest.mark.parametrize("tile_n", [5, 20])
def test_a_tile_that_ends_in_part_of_a_vector_writes_only_itself(tile_n):
    """Its accumulators are as wide as what it writes back."""
    mod = scheduled(matmul(30, 130, 30), "dense", TARGETS[-1], tile_n=tile_n + 1, variant="outer")
    tiles = [d.buffer for d in schedlib.analysis.ir.find(mod["main"].body, tirx.DeclBuffer)]
    assert {int(tile.ty.shape[-1]) for tile in tiles} == {tile_n + 1}
