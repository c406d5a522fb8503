"""A user's schedule that leans on the built-in rules."""

import numpy as np
import pytest
import tvm
from support import HOST, TARGETS, check, check_against, pick, random_inputs, seeds
from tvm import s_tir, te, tirx, topi
from tvm.script import tirx as T

import schedlib
from schedlib import SchedlibError, schedule_rest
from schedlib.analysis.ir import find


def layers():
    """Its stages are: a product, a bias, a second product, a residual, and a softmax."""
    x, w, bias = te.placeholder((37, 45)), te.placeholder((45, 45)), te.placeholder((45,))

    def product(a, b, name):
        k = te.reduce_axis((0, 45))
        return te.compute((37, 45), lambda i, j: te.sum(a[i, k] * b[k, j], k), name)

    first = product(x, w, "first")
    biased = te.compute(x.shape, lambda i, j: te.tanh(first[i, j] + bias[j]), "biased")
    second = product(biased, w, "second")
    summed = te.compute(x.shape, lambda i, j: (second[i, j] + first[i, j]) * 0.1, "summed")
    return te.create_prim_func([x, w, bias, topi.nn.softmax(summed)])


def own_steps(sch, name, way):
    loops = sch.get_loops(block := sch.get_sblock(name))
    if way == "reorder":
        sch.reorder(*reversed(loops))
    elif way == "split":
        sch.unroll(sch.split(loops[1], [None, 4])[1])
    elif len(loops) == 3:
        sch.parallel(loops[0])
        sch.decompose_reduction(block, loops[0 if way == "start apart" else 2])
    else:
        sch.vectorize(loops[1])


def nest_of(sch, name):
    return sch.get(sch.get_loops(name)[0])


def test_the_rules_take_the_other_stages_and_leave_yours():
    def mine(sch, knobs):
        own_steps(sch, "first", "reorder")
        before = nest_of(sch, "first")
        schedule_rest(sch, knobs)
        assert nest_of(sch, "first").script() == before.script()
        kinds = {loop.kind for loop in find(nest_of(sch, "second_update"), tirx.For)}
        assert tirx.ForKind.VECTORIZED in kinds

    mod = schedlib.apply_schedule(layers(), mine, tile_m=3)
    (row,) = schedlib.explain(mod)
    assert (row.schedule, row.knobs["tile_m"]) == ("mine", 3)
    check_against(mod, layers())


@pytest.mark.long
@pytest.mark.parametrize("seed", seeds(8))
def test_any_stages_may_be_yours(seed):
    rng = np.random.default_rng(seed)
    names = rng.choice(["first", "biased", "second", "summed"], rng.integers(1, 4), replace=False)
    ways = {str(name): pick(rng, ["reorder", "split", "start", "start apart"]) for name in names}

    def mine(sch, knobs):
        for name, way in ways.items():
            own_steps(sch, name, way)
        schedule_rest(sch, knobs)

    mod = schedlib.apply_schedule(layers(), mine, target=(target := pick(rng, TARGETS)))
    assert schedlib.explain(mod)[0].reason == ""
    check_against(mod, layers(), target)


@pytest.mark.long
def test_a_product_reads_in_place_what_tvm_cannot_pack():
    x, k, r = te.placeholder((40, 40)), te.reduce_axis((0, 40)), te.reduce_axis((0, 40))
    first = te.compute(x.shape, lambda i, j: te.sum(x[i, k] * x[k, j], k), "first")
    y = te.placeholder((40, 40))
    func = te.create_prim_func(
        [x, y, te.compute(x.shape, lambda i, j: te.sum(y[i, r] * first[r, j], r))]
    )

    def mine(sch, knobs):
        own_steps(sch, "first", "start")
        schedule_rest(sch, knobs)

    mod = schedlib.apply_schedule(func, mine, packed=True)
    assert schedlib.explain(mod)[0].reason == ""
    check_against(mod, func)


@pytest.mark.long
def test_a_stage_after_your_scan_is_scheduled():
    @T.prim_func(s_tir=True)
    def func(x: T.Buffer((9, 40)), y: T.Buffer((9, 40))):
        h = T.sblock_alloc_buffer((9, 40), "float32")
        for t, d in T.grid(9, 40):
            with T.sblock("h"):
                vt, vd = T.axis.scan(9, t), T.axis.spatial(40, d)
                h[vt, vd] = T.if_then_else(vt > 0, h[vt - 1, vd], T.float32(0)) + x[vt, vd]
        for t, d in T.grid(9, 40):
            with T.sblock("y"):
                vt, vd = T.axis.remap("SS", [t, d])
                y[vt, vd] = h[vt, vd] * T.float32(2)

    def mine(sch, knobs):
        sch.unroll(sch.get_loops("h")[0])
        schedule_rest(sch, knobs)

    mod = schedlib.apply_schedule(func, mine)
    assert tirx.ForKind.VECTORIZED in {loop.kind for loop in find(mod["func"], tirx.For)}
    (x,) = random_inputs(func, 1)
    check(mod, [x], 2 * x.cumsum(0), name="func")


@pytest.mark.long
def test_with_nothing_of_yours_it_is_the_default_and_names_do_not_clash():
    def mine(sch, knobs):
        knobs.choice("tile_m", [7])
        schedule_rest(sch, knobs)

    (default,), (own,) = (
        schedlib.explain(schedlib.apply_schedule(layers(), s)) for s in ("auto", schedule_rest)
    )
    assert own.knobs == default.knobs
    assert schedlib.explain(schedlib.apply_schedule(layers(), mine))[0].knobs == {"tile_m": 7}
    with pytest.raises(SchedlibError, match="takes the sch and knobs"):
        schedule_rest(s_tir.Schedule(layers()), HOST)


@pytest.mark.long
def test_on_a_gpu_each_other_stage_gets_threads():
    def mine(sch, knobs):
        i, j, _ = sch.get_loops("first")
        sch.bind(i, "blockIdx.x")
        sch.bind(j, "threadIdx.x")
        schedule_rest(sch, knobs)

    mod = schedlib.apply_schedule(layers(), mine, target="opencl")
    assert schedlib.explain(mod)[0].reason == ""
    assert (
        "__kernel"
        in tvm.compile(mod, schedlib.resolve_target("opencl")).mod.imports[0].inspect_source()
    )
