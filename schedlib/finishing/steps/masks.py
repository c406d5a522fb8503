"""Keeping a vector whole where only some of its lanes may touch memory, as at a border.

TVM makes such a loop scalar. Here each load happens ahead of the loop, under a mask of the lanes
that would have reached it, and each guarded store after it.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any

from tvm import ir, tirx

from schedlib.analysis.affine import Affine
from schedlib.analysis.edits import constant_like, rewrite, sequence, stored, substitute
from schedlib.analysis.effects import COMPARISONS, has_hidden_accesses, may_trap
from schedlib.analysis.ir import (
    conjuncts,
    distinct,
    dtype_of,
    element_of,
    find,
    op_name,
    same,
    statements,
    static,
    variables,
)
from schedlib.analysis.loops import registers, with_body
from schedlib.base.errors import DoesNotFit

_STRIDES = (-1, 1, 2, 3)


def mask_borders(body: tirx.Stmt, types: Sequence[str]) -> tirx.Stmt:
    return rewrite(body, tirx.For, lambda loop: masked(loop, types) or loop) if types else body


def masked(loop: tirx.For, types: Sequence[str]) -> tirx.Stmt | None:
    """None unless it is a vector with conditions on its lanes, and masks can stand for those."""
    if loop.kind != tirx.ForKind.VECTORIZED or static(loop.min) != 0 or not static(loop.extent):
        return None
    conditions = [call.args[0] for call in find(loop, ir.Call) if op_name(call) == "if_then_else"]
    conditions += [branch.condition for branch in find(loop, tirx.IfThenElse)]
    if loop.loop_var not in variables(conditions):
        return None
    try:
        return _Masks(loop, types).whole()
    except DoesNotFit:
        return None


def unless_uniform(loop: tirx.For) -> tirx.Stmt:
    """Of a vector that can be `masked`. Away from the borders, its lanes agree and need no mask."""
    lane = loop.loop_var
    conditions = [call.args[0] for call in find(loop, ir.Call) if op_name(call) == "if_then_else"]
    tests = distinct(test for test in find(conditions, COMPARISONS) if lane in variables(test))
    if not tests or any(isinstance(test, tirx.EQ | tirx.NE) for test in tests):
        return loop

    def at(place: int, test: Any) -> Any:
        return substitute(test, {lane: constant_like(lane, place)})

    def for_all(call: ir.Call) -> ir.Expr:
        is_choice = op_name(call) == "if_then_else"
        return tirx.if_then_else(at(0, call.args[0]), *list(call.args)[1:]) if is_choice else call

    ends = [(at(0, test), at(loop.extent.value - 1, test)) for test in tests]
    agree = [tirx.Or(tirx.And(*both), tirx.Not(tirx.Or(*both))) for both in ends]
    body = rewrite(rewrite(loop.body, ir.TensorLoad, _chosen_outside), ir.Call, for_all)
    return tirx.IfThenElse(reduce(tirx.And, agree), with_body(loop, body), loop)


class _Masks:
    def __init__(self, loop: tirx.For, types: Sequence[str]):
        self._loop, self._types = loop, types
        self._lane, self._count = loop.loop_var, loop.extent.value
        self._registers: list[ir.Var] = []
        self._before: list[tirx.Stmt] = []
        self._after: list[tirx.Stmt] = []

    def whole(self) -> tirx.Stmt:
        body = self._loop.body
        guards: list[ir.Expr] = []
        while isinstance(body, tirx.IfThenElse) and body.else_case is None:
            body, guards = body.then_case, guards + conjuncts(body.condition)
        self._check(steps := statements(body), guards)
        edges = [guard for guard in guards if self._lane in variables(guard)]
        vector = with_body(self._loop, sequence([self._step(step, edges) for step in steps]))
        whole = sequence(
            [*map(tirx.AllocBuffer, self._registers), *self._before, vector, *self._after]
        )
        # Past this test some lane is live, so what all of them load may be loaded as it is.
        firsts = substitute(guards, {self._lane: constant_like(self._lane, 0)})
        return tirx.IfThenElse(reduce(tirx.And, firsts), whole, None) if guards else whole

    def _check(self, steps: list[Any], guards: list[ir.Expr]) -> None:
        if not all(isinstance(step, tirx.BufferStore) for step in steps):
            raise DoesNotFit("it is more than a list of stores")
        if may_trap([step.value for step in steps]) or has_hidden_accesses(steps):
            raise DoesNotFit("a dead lane could fault")
        if find(guards, ir.TensorLoad) or find(steps, tirx.Let):
            raise DoesNotFit("its masks would depend on its own steps")
        for guard in guards:
            is_edge = isinstance(guard, tirx.LT | tirx.LE) and self._slope(guard.a - guard.b) > 0
            if self._lane in variables(guard) and not is_edge:
                raise DoesNotFit("its first lane may be dead while others live")
        for store in steps:
            readers = [(s, x) for s in steps for x in find(s, ir.TensorLoad)]
            for step, load in (pair for pair in readers if pair[1].source.same_as(store.buffer)):
                if not (step.same_as(store) and same(load, element_of(store))):
                    raise DoesNotFit("it reads what it has stored")

    def _step(self, store: tirx.BufferStore, edges: list[ir.Expr]) -> tirx.Stmt:
        value = self._value(store.value, edges, is_sure=True)
        if not edges:
            return tirx.BufferStore(store.buffer, value, store.indices)
        if self._is_one_register(element := element_of(store)):
            is_live = self._holds(reduce(tirx.And, edges), self._lane.astype("int32"))
            return stored(element, tirx.Select(is_live, value, element))
        if self._stride(element) != 1:
            raise DoesNotFit("it scatters")
        result, (run, mask) = self._register(element), self._run(element, edges)
        whole = result[tirx.Ramp(0, 1, self._count)]
        self._after.append(tirx.Evaluate(tirx.op.masked_store(store.buffer, whole, *run, mask)))
        return stored(result[self._lane], value)

    def _value(self, value: ir.Expr, tests: list[ir.Expr], is_sure: bool) -> ir.Expr:
        """It is evaluated in the lanes where `tests` hold. `is_sure` that some lane does."""

        places: dict[ir.Var, ir.Expr] = {}  # An error cannot pass through TVM's own walk.

        def set_aside(node: Any) -> ir.Expr:
            if isinstance(node, ir.Call) and op_name(node) != "if_then_else":
                return node
            places[name := ir.Var("x", node.ty)] = node
            return name

        def settled(node: Any) -> ir.Expr:
            if isinstance(node, ir.TensorLoad):
                return self._load(node, tests, is_sure)
            test, yes, no = node.args
            return tirx.Select(
                self._holds(test, self._lane.astype("int32")),
                self._value(yes, [*tests, test], False),
                self._value(no, [*tests, tirx.Not(test)], False),
            )

        rest = rewrite(value, (ir.TensorLoad, ir.Call), set_aside, outermost_first=True)
        return substitute(rest, {name: settled(node) for name, node in places.items()})

    def _load(self, load: ir.TensorLoad, tests: list[ir.Expr], is_sure: bool) -> ir.Expr:
        if not load.same_as(choice := _chosen_outside(load)):
            return self._value(choice, tests, is_sure)
        if self._is_one_register(load) or not tests or not load.indices:
            return load
        if is_sure and self._lane not in variables(load.indices):
            return load
        stride, (run, mask), picked = (
            self._stride(load),
            self._run(load, tests),
            self._register(load),
        )
        length = abs(stride) * self._count
        vector = tirx.op.masked_load(f"{dtype_of(load)}x{length}", load.source, *run, mask)
        if stride != 1:
            vector = tirx.Shuffle([vector], list(range(length))[::stride])
        self._before.append(tirx.BufferStore(picked, vector, [tirx.Ramp(0, 1, self._count)]))
        return picked[self._lane]

    def _is_one_register(self, element: ir.TensorLoad) -> bool:
        """All of its lanes exist, and under a mask it would have to be in memory."""
        buffer, (*leading, last) = element.source, element.indices or [None]
        is_whole = self._lane.same_as(last) and static(buffer.ty.shape[-1]) == self._count
        return is_whole and buffer.scope() == "local" and self._lane not in variables(leading)

    def _register(self, element: ir.TensorLoad) -> Any:
        self._registers.append(registers([self._count], dtype_of(element), "live"))
        return self._registers[-1]

    def _stride(self, element: ir.TensorLoad) -> int:
        *leading, last = element.indices or [constant_like(self._lane, 0)]
        stride, is_known = self._slope(last), not find(last, ir.TensorLoad)
        if stride not in _STRIDES or self._lane in variables(leading) or not is_known:
            raise DoesNotFit("its lanes are not neighbours")
        if dtype_of(element) not in self._types or find(leading, ir.TensorLoad):
            raise DoesNotFit("this CPU has no mask for it")
        if element.source.ty.strides:
            raise DoesNotFit("its buffer is not compact")
        return stride

    def _run(self, element: ir.TensorLoad, tests: list[ir.Expr]) -> tuple[list[ir.Expr], ir.Expr]:
        """The indices of all the memory that its lanes span, and which of that to touch."""
        (*leading, last), stride = element.indices, self._stride(element)
        lowest = constant_like(self._lane, 0 if stride > 0 else self._count - 1)
        start, length = substitute(last, {self._lane: lowest}), abs(stride) * self._count
        places = tirx.Ramp(0, 1, length) if stride > 0 else tirx.Ramp(length - 1, -1, length)
        lanes = places // stride if stride > 1 else places
        masks = [self._holds(test, lanes) for test in tests]
        masks += [tirx.EQ(places % stride, tirx.Broadcast(0, length))] if stride > 1 else []
        return [*leading, tirx.Ramp(start, constant_like(start, 1), length)], reduce(
            tirx.And, masks
        )

    def _holds(self, test: Any, lanes: ir.Expr) -> ir.Expr:
        """For one lane or a vector of them. In int32 it takes one comparison for all."""
        width = lanes.ty.dtype.lanes

        def spread(scalar: ir.Expr) -> ir.Expr:
            return tirx.Broadcast(scalar, width) if width > 1 else scalar

        if find(test, ir.TensorLoad):
            raise DoesNotFit("its condition depends on data")
        if self._lane not in variables(test):
            return spread(test)
        if isinstance(test, tirx.Not):
            return tirx.Not(self._holds(test.a, lanes))
        if isinstance(test, tirx.And | tirx.Or):
            return type(test)(self._holds(test.a, lanes), self._holds(test.b, lanes))
        is_of_integers = isinstance(test, COMPARISONS) and dtype_of(test.a).startswith("int")
        if not (slope := is_of_integers and self._slope(test.a - test.b)):
            raise DoesNotFit("its condition is no bound on the lane")
        room = substitute(test.b - test.a, {self._lane: constant_like(self._lane, 0)})
        reach = abs(slope) * self._count
        near = tirx.max(tirx.min(room, reach), -reach).astype("int32")
        return type(test)(lanes * slope, spread(near))

    def _slope(self, index: ir.Expr) -> int:
        return Affine.of(index).coefficient(self._lane) or 0


def _chosen_outside(load: ir.TensorLoad) -> ir.Expr:
    """A choice of indices, as in a reflection, as a choice of loads."""
    choices = [call for call in find(load.indices, ir.Call) if op_name(call) == "if_then_else"]
    if not choices:
        return load

    def taking(side: ir.Expr) -> ir.Expr:
        return _chosen_outside(
            rewrite(load, ir.Call, lambda c: side if same(c, choices[-1]) else c)
        )

    test, *sides = choices[-1].args
    return tirx.if_then_else(test, *map(taking, sides))
