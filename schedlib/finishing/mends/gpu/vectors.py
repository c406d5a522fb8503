"""On a GPU, vectors are for moving data. Arithmetic on them is done lane by lane.

TVM makes a whole statement scalar, loads and store too, for one operation that it cannot vectorize.
"""

from tvm import ir, sym, tirx

from schedlib.analysis.affine import Affine
from schedlib.analysis.edits import rewrite, sequence, stored
from schedlib.analysis.effects import unconditional_loads
from schedlib.analysis.ir import dtype_of, element_of, flat_offset, static, variables
from schedlib.analysis.loops import new_loop, registers
from schedlib.base import marks


def restore_wide_vectors(body: tirx.Stmt) -> tirx.Stmt:
    def restore(loop: tirx.For) -> tirx.For:
        if marks.WIDE_VECTOR not in loop.annotations:
            return loop
        return new_loop(loop.loop_var, int(loop.extent), tirx.ForKind.VECTORIZED, loop.body)

    return rewrite(body, tirx.For, restore)


def compute_between_vectors(body: tirx.Stmt) -> tirx.Stmt:
    """Vector loads into registers, scalar arithmetic, and a vector store."""
    return rewrite(body, tirx.For, lambda f: _apart(f) if f.kind == tirx.ForKind.VECTORIZED else f)


def _apart(loop: tirx.For) -> tirx.Stmt:
    lane, lanes, store = loop.loop_var, static(loop.extent) or 0, loop.body

    def each_lane(step: tirx.Stmt, kind: tirx.ForKind = tirx.ForKind.UNROLLED) -> tirx.Stmt:
        return new_loop(lane, lanes, kind, step)

    def moves_as_one(access: ir.TensorLoad) -> bool:
        dtype = dtype_of(access)
        if access.source.ty.strides or dtype == "bool" or "float8" in dtype or not access.indices:
            return False
        analyzer = sym.Analyzer()
        analyzer.bind(lane, ir.Range(loop.extent))
        return Affine.of(analyzer.simplify(flat_offset(access))).coefficient(lane) == 1

    if isinstance(store, tirx.IfThenElse) and store.else_case is None and lanes:
        if lane in variables(store.condition):
            return each_lane(store)
        return tirx.IfThenElse(store.condition, _apart(each_lane(store.then_case, loop.kind)), None)
    if not isinstance(store, tirx.BufferStore) or not lanes:
        return loop
    target, held = element_of(store), {}
    if isinstance(store.value, ir.TensorLoad) and all(map(moves_as_one, (target, store.value))):
        return loop
    steps: list[tirx.Stmt] = []

    def hold(value: ir.Expr, kind: tirx.ForKind) -> ir.TensorLoad:
        own = registers([lanes], dtype_of(value), "lanes")[lane]
        steps.extend([tirx.AllocBuffer(own.source), each_lane(stored(own, value), kind)])
        return own

    for load in unconditional_loads([store.value]):
        if load.source.scope() != "local" and moves_as_one(load) and load not in held:
            held[load] = hold(load, loop.kind)
    value = rewrite(store.value, ir.TensorLoad, lambda x: held.get(x, x), outermost_first=True)
    if store.buffer.scope() == "local" or not moves_as_one(target):
        return sequence([*steps, each_lane(stored(target, value))])
    result = hold(value, tirx.ForKind.UNROLLED)
    return sequence([*steps, each_lane(stored(target, result), loop.kind)])
