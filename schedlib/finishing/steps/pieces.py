"""A loop over a concatenation as one vectorized loop for each part."""

from tvm import ir, tirx

from schedlib.analysis.edits import rewrite, sequence, substitute
from schedlib.analysis.ir import static
from schedlib.analysis.loops import new_loop, with_body
from schedlib.analysis.pieces import pieces_of
from schedlib.base import marks


def vectorize_by_piece(body: tirx.Stmt) -> tirx.Stmt:
    return rewrite(body, tirx.For, lambda f: _cut(f) if marks.PIECES in f.annotations else f)


def _cut(loop: tirx.For) -> tirx.Stmt:
    var, lanes, extent = loop.loop_var, int(loop.annotations[marks.PIECES]), static(loop.extent)
    is_plain = extent and static(loop.min) == 0 and isinstance(loop.body, tirx.BufferStore)
    pieces = pieces_of(loop.body, var, extent or 0) if is_plain else []
    if not pieces or any(piece.end - piece.start < lanes for piece in pieces):
        return with_body(loop, loop.body, drop=marks.PIECES)  # LLVM masks a narrow border well.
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
