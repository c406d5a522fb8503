"""Fetching the next task's packed weights while this task computes.

A model's weights come from main memory, and a task's first strip would wait for all of them.
So each step of the inner loop asks for an equal share of the block that follows.
"""

import math

from tvm import ir, tirx

from schedlib.analysis.edits import constant_like, prefetch, sequence, substitute
from schedlib.analysis.ir import bytes_of, ceil_div, conjuncts, dtype_of, find, static, variables
from schedlib.analysis.loops import map_children, with_body
from schedlib.base import marks
from schedlib.target.microarchitectures import LINE_BYTES

_STREAM_AHEAD_BYTES = 8192  # A quarter of this was slower than not asking at all, on Zen 4.


def prefetch_panels(body: tirx.Stmt, packed: set[ir.Var]) -> tirx.Stmt:
    def visit(stmt: tirx.Stmt, in_task: list[tirx.For] | None) -> tirx.Stmt:
        if not isinstance(stmt, tirx.For):
            return map_children(stmt, lambda child: visit(child, in_task))
        if marks.TASK in stmt.annotations:
            return with_body(stmt, visit(stmt.body, []), drop=marks.TASK)
        if in_task is None:
            return with_body(stmt, visit(stmt.body, None))
        if marks.PREFETCH not in stmt.annotations:
            return with_body(stmt, visit(stmt.body, [*in_task, stmt]))
        loads = {x.source: x for x in find(stmt.body, ir.TensorLoad) if x.source in packed}
        hints = [hint for load in loads.values() for hint in _hints(load, [*in_task, stmt])]
        return with_body(stmt, sequence([*hints, stmt.body]), drop=marks.PREFETCH)

    return visit(body, None) if packed else body


def _hints(load: ir.TensorLoad, loops: list[tirx.For]) -> list[tirx.Stmt]:
    extents = [static(loop.extent) or 0 for loop in loops]
    if not all(extents):
        return []
    inner = {x.loop_var: static(x.extent) or 1 for x in loops + find(loops[-1].body, tirx.For)}
    block_bytes = _bytes_spanned(load, inner)
    share = ceil_div(block_bytes, math.prod(extents))
    step = constant_like(load.indices[0], 0)
    for loop, extent in zip(loops, extents, strict=True):
        step = step * extent + loop.loop_var
    start = tirx.address_of(substitute(load, {var: constant_like(var, 0) for var in inner}))

    def fetch(offset: ir.Expr, ahead: int = block_bytes) -> tirx.Stmt:
        return prefetch(start, offset + ahead)

    if share > LINE_BYTES:  # Memory sets the pace, so the weights are streamed.
        lines = range(0, share, LINE_BYTES)
        return [fetch(step * share + line, _STREAM_AHEAD_BYTES) for line in lines]
    if (exists := _strip_exists(loops)) is None:
        return [fetch(step * share)]
    # A short input has fewer strips, so each of its steps asks for more. A lone one asks nothing.
    strips = tirx.max(tirx.min(exists.b, extents[0]), 1)
    pace = tirx.min((share * extents[0] + strips - 1) // strips, LINE_BYTES)
    return [tirx.IfThenElse(exists, tirx.IfThenElse(strips > 1, fetch(step * pace), None), None)]


def _bytes_spanned(load: ir.TensorLoad, extents: dict[ir.Var, int]) -> int:
    """By a task's loops, from the first dimension that they move along."""
    shape = [*map(int, load.source.ty.shape)]
    steps = [math.prod(extents.get(var, 1) for var in variables(i)) for i in load.indices]
    first = next((d for d, count in enumerate(steps) if count > 1), len(shape) - 1)
    elements = min(steps[first], shape[first]) * math.prod(shape[first + 1 :])
    return elements * bytes_of(dtype_of(load))


def _strip_exists(loops: list[tirx.For]) -> tirx.LT | None:
    """The guard on a task's outermost loop, if its bound is known only at run time."""
    inner = {loop.loop_var for loop in loops[1:] + find(loops[-1], tirx.For)}
    for branch in find(loops[-1], tirx.IfThenElse):
        for guard in conjuncts(branch.condition):
            is_open = isinstance(guard, tirx.LT) and static(guard.b) is None
            if is_open and loops[0].loop_var in variables(guard.a) and not inner & variables(guard):
                return guard
    return None
