"""Reading every second element as whole vectors and a shuffle, instead of lane by lane."""

from tvm import ir, tirx

from schedlib.analysis.affine import Affine
from schedlib.analysis.edits import constant_like, rewrite, sequence, substitute
from schedlib.analysis.ir import dtype_of, find, op_name, statements, static, variables
from schedlib.analysis.loops import registers, with_body

_STRIDES = (2, 3)


def shuffle_strided_loads(body: tirx.Stmt) -> tirx.Stmt:
    return rewrite(body, tirx.For, lambda f: _shuffled(f) if is_straight_vector(f) else f)


def is_straight_vector(loop: tirx.Stmt) -> bool:
    """A vectorized loop around stores alone, all of whose loads are unconditional."""
    return (
        isinstance(loop, tirx.For)
        and loop.kind == tirx.ForKind.VECTORIZED
        and (static(loop.extent) or 0) > 2
        and all(isinstance(stmt, tirx.BufferStore) for stmt in statements(loop.body))
        and all(op_name(call) != "if_then_else" for call in find(loop.body, ir.Call))
    )


def can_load_ahead(load: ir.TensorLoad, loop: tirx.For) -> bool:
    """Whether nothing that a loop stores or binds decides what a load in it gives."""
    changing = {store.buffer for store in find(loop, tirx.BufferStore)}
    return not variables(load) & (changing | {let.var for let in find(loop, tirx.Let)})


def _shuffled(loop: tirx.For) -> tirx.Stmt:
    lane, count = loop.loop_var, loop.extent.value
    ahead: list[tirx.Stmt] = []

    def stage(load: ir.TensorLoad) -> ir.Expr:
        *leading, last = load.indices or [constant_like(lane, 0)]
        stride = Affine.of(last).coefficient(lane)
        if stride not in _STRIDES or stride is None or lane in variables(leading):
            return load
        if not can_load_ahead(load, loop):
            return load
        start = substitute(last, {lane: constant_like(lane, 0)})
        # The last vector starts early, so that it ends on the last element that is wanted.
        firsts = [*range(0, (stride - 1) * count, count), (stride - 1) * (count - 1)]
        ramps = [tirx.Ramp(start + first, constant_like(start, 1), count) for first in firsts]
        places = [first + i for first in firsts for i in range(count)]
        vectors = [tirx.BufferLoad(load.source, [*leading, ramp]) for ramp in ramps]
        shuffle = tirx.Shuffle(vectors, [places.index(i * stride) for i in range(count)])
        picked = registers([count], dtype_of(load.source), "picked")
        ahead.append(tirx.AllocBuffer(picked))
        ahead.append(tirx.BufferStore(picked, shuffle, [tirx.Ramp(0, 1, count)]))
        return tirx.BufferLoad(picked, [lane])

    store = rewrite(loop.body, ir.TensorLoad, stage)
    return sequence([*ahead, with_body(loop, store)])
