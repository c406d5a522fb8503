"""Moving a register tile down by some rows, so that small tiles can make up any edge."""

from collections.abc import Collection
from typing import Any

from tvm import ir, tirx

from schedlib.analysis.edits import constant_like, rewrite, substitute
from schedlib.analysis.ir import ACCESSES, element_of, find, variables
from schedlib.analysis.loops import with_body


def has_independent_rows(tile: tirx.Stmt, rows: Collection[ir.Var]) -> bool:
    """Each step belongs to one row, and touches only that row's accumulators, or resets one.

    `rows` are the variables of its loops over them. A micro-kernel's rows may be interleaved.
    """
    if any(loop.annotations for loop in find(tile, tirx.For)) or find(tile, tirx.Bind):
        return False
    own = {alloc.buffer for alloc in find(tile, tirx.AllocBuffer)}
    places: dict[ir.Var, set[int | None]] = {}
    for store in find(tile, tirx.BufferStore):
        if store.buffer in own and not variables(store.value):
            continue
        if variables(store.indices).isdisjoint(rows):
            return False
        for access in map(element_of, find(store, ACCESSES)):
            if access.source in own:
                places.setdefault(access.source, set()).add(_place_of_row(access, rows))
    written = {store.buffer for store in find(tile, tirx.BufferStore)} - own
    is_read_back = any(load.source in written for load in find(tile, ir.TensorLoad))
    return not is_read_back and all(len(at) == 1 and None not in at for at in places.values())


def moved_down(tile: tirx.Stmt, rows: Collection[ir.Var], first: ir.Var) -> tirx.Stmt:
    """Its accumulators stay where they are, since only fixed indices keep them in registers."""
    own = {alloc.buffer for alloc in find(tile, tirx.AllocBuffer)}
    lower = {row: row + first.astype(row.ty.dtype) for row in rows}

    def back(access: Any) -> Any:
        if (element := element_of(access)).source not in own:
            return access
        indices = [substitute(i, {first: constant_like(first, 0)}) for i in element.indices]
        if isinstance(access, ir.TensorLoad):
            return tirx.BufferLoad(element.source, indices)
        return tirx.BufferStore(element.source, access.value, indices)

    def in_loop(loop: tirx.For) -> tirx.For:
        if loop.loop_var not in lower:
            return loop
        return with_body(loop, substitute(loop.body, {loop.loop_var: lower[loop.loop_var]}))

    return rewrite(rewrite(tile, tirx.For, in_loop), ACCESSES, back)


def _place_of_row(access: ir.TensorLoad, rows: Collection[ir.Var]) -> int | None:
    """The one index that is just a row."""
    using = [d for d, index in enumerate(access.indices) if not variables(index).isdisjoint(rows)]
    is_plain = len(using) == 1 and isinstance(access.indices[using[0]], ir.Var)
    return using[0] if is_plain else None
