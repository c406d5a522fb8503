"""Running costly stages over a tile's short rows as if they were one long row.

A row of 5 values fills a third of a vector, and `erf` costs the same for a full one. So what a run
of stages reads is first gathered into flat arrays, once. The stages then go over those in whole
vectors, and their results are scattered at the end.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import groupby
from typing import Any

from tvm import ir, tirx
from tvm_ffi import StructuralKey

from schedlib.analysis.edits import constant_like, rewrite, sequence, stored, substitute
from schedlib.analysis.effects import has_costly_call, has_hidden_accesses, may_trap
from schedlib.analysis.ir import (
    ceil_div,
    dtype_of,
    element_of,
    find,
    op_name,
    perfect_nest,
    same,
    statements,
    static,
    variables,
)
from schedlib.analysis.loops import map_children, new_loop, registers, with_body
from schedlib.finishing.steps.masks import masked

_MOST_ELEMENTS = 512  # so that all the arrays stay in L1
_SERIAL, _VECTORIZED = tirx.ForKind.SERIAL, tirx.ForKind.VECTORIZED


@dataclass(frozen=True)
class _Stage:
    """Bindings and stores under static loops, of which the last is a vector."""

    loops: list[tirx.For]
    body: tirx.Stmt
    terms: list[ir.Var]  # registers in which each lane keeps a value of its own

    @classmethod
    def of(cls, stmt: tirx.Stmt) -> "_Stage":
        loops, body = perfect_nest(stmt)
        *ahead, last = statements(body)
        if not (ahead and all(isinstance(step, tirx.AllocBuffer) for step in ahead)):
            return cls(loops, body, [])
        inner, body = perfect_nest(last)
        return cls(loops + inner, body, [allocation.buffer for allocation in ahead])

    @property
    def shape(self) -> tuple[int, ...]:
        """Without the loops of one step. Empty if this is no such stage."""
        extents = [static(f.extent) or 0 for f in self.loops if f.kind != tirx.ForKind.PARALLEL]
        if not extents or len(extents) < len(self.loops) or self.loops[-1].kind != _VECTORIZED:
            return ()
        is_straight = all(
            isinstance(s, tirx.BufferStore | tirx.Bind) for s in statements(self.body)
        )
        fits = 0 < math.prod(extents) <= _MOST_ELEMENTS
        return tuple(extent for extent in extents if extent > 1) if is_straight and fits else ()

    def at(self, places: list[ir.Var]) -> tirx.Stmt:
        left = iter(places)
        values = {
            f.loop_var: f.min if static(f.extent) == 1 else f.min + next(left) for f in self.loops
        }
        return substitute(self.body, values)


def join_short_rows(body: tirx.Stmt, lanes: int, maskable: Sequence[str]) -> tirx.Stmt:
    if not has_costly_call(body):
        return body
    steps, result = statements(body), []
    allocations = [step for step in steps if isinstance(step, tirx.AllocBuffer)]
    for shape, group in groupby(steps, lambda step: _Stage.of(step).shape):
        run = list(group)
        if len(shape) > 1 and shape[-1] % lanes and has_costly_call(run):
            seen = variables([s for s in steps if not any(map(s.same_as, run + allocations))])
            private = {allocation.buffer for allocation in allocations} - seen
            result += _joined([*map(_Stage.of, run)], private, lanes, maskable) or run
        else:
            result += [
                map_children(step, lambda x: join_short_rows(x, lanes, maskable)) for step in run
            ]
    return sequence(result)


def _joined(
    group: list[_Stage], private: set[ir.Var], lanes: int, maskable: Sequence[str]
) -> list[tirx.Stmt]:
    shape = group[0].shape
    places = [ir.Var("place", group[0].loops[-1].loop_var.ty) for _ in shape]
    bodies = [stage.at(places) for stage in group]
    terms = {term for stage in group for term in stage.terms}
    steps, private = [step for body in bodies for step in statements(body)], private | terms
    if not _are_pointwise(steps, set(places), terms):
        return []
    vectors = ceil_div(math.prod(shape), lanes)
    flat = reduce(lambda total, i: total * shape[i] + places[i], range(1, len(shape)), places[0])
    arrays: dict[StructuralKey, ir.Var] = {}
    gathers: list[tirx.Stmt] = []
    scatters: list[tirx.Stmt] = []

    def over_the_tile(copy: tirx.Stmt) -> tirx.Stmt:
        names = [ir.Var("i", place.ty) for place in places]
        copy = substitute(copy, dict(zip(places, names, strict=True)))
        copy = _whole_vector(new_loop(names[-1], shape[-1], _VECTORIZED, copy), maskable)
        for name, extent in reversed([*zip(names, shape, strict=True)][:-1]):
            copy = new_loop(name, extent, _SERIAL, copy)
        return copy

    def array_of(access: Any) -> ir.Var:
        if (key := StructuralKey(element_of(access))) in arrays:
            return arrays[key]
        array = arrays[key] = registers([vectors * lanes], "float32", "joined")
        if isinstance(access, ir.TensorLoad):
            # The spare lanes are computed too, and a stray subnormal there would be slow.
            ones = tirx.Broadcast(constant_like(access, 1), lanes)
            gathers.append(stored(array[tirx.Ramp((vectors - 1) * lanes, 1, lanes)], ones))
            gathers.append(over_the_tile(tirx.BufferStore(array, access, [flat])))
        elif access.buffer not in private:
            scatters.append(over_the_tile(stored(element_of(access), array[flat])))
        return array

    def in_whole_vectors(body: tirx.Stmt) -> tirx.Stmt:
        step, lane = ir.Var("step", "int32"), ir.Var("lane", "int32")

        def move(access: Any) -> Any:
            if isinstance(access, tirx.BufferStore):
                return tirx.BufferStore(array_of(access), access.value, [step * lanes + lane])
            if not variables(access.indices) & set(places):
                return access
            return tirx.BufferLoad(array_of(access), [step * lanes + lane])

        body = rewrite(body, (ir.TensorLoad, tirx.BufferStore), move)
        return new_loop(step, vectors, _SERIAL, new_loop(lane, lanes, _VECTORIZED, body))

    stages = [*map(in_whole_vectors, bodies)]
    return [*map(tirx.AllocBuffer, arrays.values()), *gathers, *stages, *scatters]


def _whole_vector(row: tirx.For, maskable: Sequence[str]) -> tirx.For:
    """Under a mask, a row of 14 is one load, where LLVM would make three and join them."""
    length = row.extent.value
    lanes = 1 << (length - 1).bit_length()
    whole = with_body(row, tirx.IfThenElse(row.loop_var < length, row.body, None), lanes)
    return whole if lanes > length and masked(whole, maskable) else row


def _are_pointwise(steps: list[tirx.Stmt], places: set[ir.Var], terms: set[ir.Var]) -> bool:
    """Whether they are float32 arithmetic, which reads its own results only at its own place."""
    stores = [step for step in steps if isinstance(step, tirx.BufferStore)]
    accesses = [*stores, *find(steps, ir.TensorLoad)]
    made = {store.buffer for store in stores} | {x.var for x in find(steps, (tirx.Bind, tirx.Let))}
    indices, values = [access.indices for access in accesses], [step.value for step in steps]
    arithmetic = rewrite(values, ir.TensorLoad, lambda load: constant_like(load, 1))
    if variables(arithmetic) & places or may_trap(arithmetic) or has_hidden_accesses(arithmetic):
        return False
    if any(op_name(call) == "if_then_else" for call in find(values, ir.Call)):
        return False
    if find(indices, ir.TensorLoad) or variables(indices) & made:
        return False
    if any(dtype_of(element_of(access)) != "float32" for access in accesses):
        return False
    done: dict[ir.Var, ir.TensorLoad] = {}
    for step in steps:
        results = [load for load in find(step.value, ir.TensorLoad) if load.source in made]
        if not all(load.source in done and same(load, done[load.source]) for load in results):
            return False
        if isinstance(step, tirx.BufferStore):
            is_own = step.buffer in terms or places <= variables(step.indices)
            if step.buffer in done or not is_own:
                return False
            done[step.buffer] = element_of(step)
    return True
