"""A loop over a concatenation or a border: one vectorized loop for each part, or else masks."""

from collections.abc import Sequence

from tvm import ir, tirx

from schedlib.analysis.edits import constant_like, rewrite, sequence, substitute
from schedlib.analysis.ir import static
from schedlib.analysis.loops import new_loop, with_body
from schedlib.analysis.pieces import pieces_of
from schedlib.base import marks
from schedlib.finishing.steps.masks import masked, unless_uniform

_FEW = 8  # vectors in a row, whose masks become constants once it is unrolled


def vectorize_by_piece(body: tirx.Stmt, maskable: Sequence[str]) -> tirx.Stmt:
    def visit(loop: tirx.For) -> tirx.Stmt:
        if marks.PIECES not in loop.annotations:
            return loop
        plain = with_body(loop, loop.body, drop=marks.PIECES)  # LLVM may still vectorize it.
        return _cut(loop) or _under_masks(loop, maskable) or plain

    return rewrite(body, tirx.For, visit)


def _under_masks(loop: tirx.For, maskable: Sequence[str]) -> tirx.Stmt | None:
    """For borders that are narrow, or whose places are known only at run time."""
    var, lanes = loop.loop_var, int(loop.annotations[marks.PIECES])
    step, lane = (ir.Var(name, var.ty) for name in ("step", "lane"))
    whole, rest = loop.extent // lanes, loop.extent % lanes

    def vector(first: ir.Expr, width: int, room: ir.Expr | None = None) -> tirx.For:
        body = substitute(loop.body, {var: loop.min + first + lane})
        body = body if room is None else tirx.IfThenElse(lane < room, body, None)
        return new_loop(lane, width, tirx.ForKind.VECTORIZED, body)

    if not masked(vector(whole * lanes, lanes, rest), maskable):
        return None
    each, kind = vector(step * lanes, lanes), tirx.ForKind.UNROLLED
    if static(whole) not in range(_FEW + 1) or isinstance(loop.body, tirx.IfThenElse):
        each, kind = unless_uniform(each), tirx.ForKind.SERIAL
    nests = [tirx.For(step, constant_like(step, 0), whole, kind, each)]
    if static(rest) != 0:
        nests.append(vector(whole * lanes, lanes, tirx.min(rest, loop.extent)))
    return sequence(nests[static(whole) == 0 :])


def _cut(loop: tirx.For) -> tirx.Stmt | None:
    var, lanes, extent = loop.loop_var, int(loop.annotations[marks.PIECES]), static(loop.extent)
    is_plain = extent and static(loop.min) == 0 and isinstance(loop.body, tirx.BufferStore)
    pieces = pieces_of(loop.body, var, extent or 0) if is_plain else []
    if not pieces or any(piece.end - piece.start < lanes for piece in pieces):
        return None
    nests = []
    for piece in pieces:
        whole, rest = divmod(piece.end - piece.start, lanes)
        for first, steps, width in ((piece.start, whole, lanes), (piece.end - rest, 1, rest)):
            if width:
                step, lane = (ir.Var(name, var.ty) for name in ("step", "lane"))
                store = substitute(piece.node, {var: step * width + lane + first})
                vector = new_loop(lane, width, tirx.ForKind.VECTORIZED, store)
                nests.append(new_loop(step, steps, tirx.ForKind.SERIAL, vector))
    return sequence(nests)
