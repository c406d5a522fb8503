"""Holding a tile of waiting sums in registers while one block of the depth is added to it.

LLVM cannot tell that the rows of such a tile are distinct, so it would store them in every step.
"""

from functools import reduce

from tvm import tirx

from schedlib.analysis.edits import move_accesses, rewrite, sequence, stored
from schedlib.analysis.ir import (
    conjuncts,
    dtype_of,
    element_of,
    find,
    perfect_nest,
    static,
    variables,
)
from schedlib.analysis.loops import registers, with_body
from schedlib.base import marks


def hold_in_registers(body: tirx.Stmt) -> tirx.Stmt:
    return rewrite(body, tirx.For, lambda f: _held(f) if marks.RESUMES in f.annotations else f)


def _held(depth: tirx.For) -> tirx.Stmt:
    depth = with_body(depth, depth.body, drop=marks.RESUMES)
    loops, update = perfect_nest(depth)
    stores = find(update, tirx.BufferStore)
    places = variables([store.indices for store in stores])
    tile = [loop for loop in loops if loop.loop_var in places]
    summed = {loop.loop_var for loop in loops} - places
    shape = [static(loop.extent) or 0 for loop in tile] or [1]
    guarded = isinstance(update, tirx.IfThenElse)
    if not all(shape) or find(update, tirx.For) or len(find(update, tirx.IfThenElse)) > guarded:
        return depth
    conditions = conjuncts(update.condition) if guarded else []
    guards = [condition for condition in conditions if not variables(condition) & summed]
    place = [loop.loop_var for loop in tile] or [0]
    held = {store.buffer: registers(shape, dtype_of(store.buffer), "sums") for store in stores}

    def over_the_tile(copies: list[tirx.Stmt]) -> tirx.Stmt:
        nest = sequence(copies)
        nest = tirx.IfThenElse(reduce(tirx.And, guards), nest, None) if guards else nest
        return reduce(lambda body, loop: with_body(loop, body), reversed(tile), nest)

    waiting = [element_of(store) for store in stores]
    sums = [tirx.BufferLoad(held[store.buffer], place) for store in stores]
    fetch, put_back = [*map(stored, sums, waiting)], [*map(stored, waiting, sums)]
    adding = move_accesses(depth, {b: lambda *_, b=b: (held[b], place) for b in held})
    allocations = map(tirx.AllocBuffer, held.values())
    return sequence([*allocations, over_the_tile(fetch), adding, over_the_tile(put_back)])
