"""Cutting the copy of a tile into shared memory in two, so that other work can run in between."""

from dataclasses import dataclass
from functools import reduce

from tvm import ir, tirx

from schedlib.analysis.edits import constant_like, substitute
from schedlib.analysis.effects import guarded_load
from schedlib.analysis.ir import bytes_of, dtype_of, perfect_nest
from schedlib.analysis.loops import new_loop, registers
from schedlib.base import marks
from schedlib.intrinsics import ptx

_UNROLLED, _VECTORIZED = tirx.ForKind.UNROLLED, tirx.ForKind.VECTORIZED


@dataclass(frozen=True)
class SplitFetch:
    """Either `cp.async`, or else loads into the registers `held` and then stores from them."""

    asynchronous: list[tirx.Stmt]
    loads: list[tirx.Stmt]
    stores: list[tirx.Stmt]
    held: list[ir.Var]


def split_fetch(nest: tirx.For) -> SplitFetch:
    """`nest` is a thread's steps, a patch and a vector, around one store that may be guarded."""
    loops, store = perfect_nest(nest)
    guard = store.condition if isinstance(store, tirx.IfThenElse) else None
    store = store if guard is None else store.then_case
    vector = [loops.pop()] if loops[-1].kind == _VECTORIZED else []
    first = {loop.loop_var: constant_like(loop.loop_var, 0) for loop in vector}

    def repeated(outer: list[tirx.For], body: tirx.Stmt) -> tirx.Stmt:
        body = body if guard is None else tirx.IfThenElse(guard, body, None)
        return _nested(outer, _UNROLLED, body)

    method = str(nest.annotations[marks.FETCH])
    copy = None if method == "compute" else guarded_load(substitute(store.value, first))
    inside = reduce(tirx.And, copy[0]) if copy and copy[0] else None
    if copy and method == "async":
        size = bytes_of(dtype_of(store.buffer)) * (int(vector[0].extent) if vector else 1)
        to = tirx.BufferLoad(store.buffer, substitute(store.indices, first))
        addresses = map(tirx.address_of, (to, copy[1]))
        start = ptx.copy_async(size)(*addresses, 1 if inside is None else inside)
        return SplitFetch([repeated(loops, start)], [], [], [])

    held = registers([int(f.extent) for f in loops + vector], dtype_of(store.buffer), "fetched")
    slot = [loop.loop_var for loop in loops + vector]

    def hold(value: ir.Expr, kind: tirx.ForKind = _VECTORIZED) -> tirx.Stmt:
        return _nested(vector, kind, tirx.BufferStore(held, value, slot))

    load = hold(store.value)
    if copy:
        *outer, last = copy[1].indices
        last = last + vector[0].loop_var if vector else last
        load = hold(tirx.BufferLoad(copy[1].source, [*outer, last]))
        if inside is not None:
            load = tirx.IfThenElse(inside, load, hold(constant_like(held, 0), _UNROLLED))
    put = tirx.BufferStore(store.buffer, tirx.BufferLoad(held, slot), store.indices)
    if marks.PATCH in loops[-1].annotations:
        put = repeated([*loops[:-1], *vector], _nested(loops[-1:], _VECTORIZED, put))
    else:
        put = repeated(loops, _nested(vector, _VECTORIZED, put))
    return SplitFetch([], [repeated(loops, load)], [put], [held])


def _nested(loops: list[tirx.For], kind: tirx.ForKind, body: tirx.Stmt) -> tirx.Stmt:
    for loop in reversed(loops):
        if int(loop.extent) == 1:
            body = substitute(body, {loop.loop_var: constant_like(loop.loop_var, 0)})
        else:
            body = new_loop(loop.loop_var, int(loop.extent), kind, body)
    return body
