"""One block of shared memory for a CUDA kernel: its operand tiles, and later its staged sums.

TVM would share the memory too, but in ways that depend on the sizes, and may need more.
"""

import math

from tvm import ir, tirx

from schedlib.analysis.edits import rewrite, sequence, substitute
from schedlib.analysis.ir import bytes_of, ceil_div, dtype_of, find
from schedlib.base import marks
from schedlib.finishing.steps.gpu.banks import shared_tile
from schedlib.target.gpu import COPY_BYTES, DYNAMIC_SHARED

_ALIGNMENT = 1024  # `wgmma`'s swizzle follows absolute addresses, and repeats after so many bytes.


def place_in_arena(body: tirx.Stmt) -> tirx.Stmt:
    return rewrite(body, tirx.AttrStmt, _with_arena)


def _with_arena(kernel: tirx.AttrStmt) -> tirx.Stmt:
    allocated = (allocation.buffer for allocation in find(kernel, tirx.AllocBuffer))
    tiles = [buffer for buffer in allocated if buffer.scope() == DYNAMIC_SHARED]
    if not tiles or getattr(kernel.node, "thread_tag", "") != "blockIdx.x":
        return kernel
    staged = [shared_tile(f) for f in find(kernel, tirx.For) if marks.EXCHANGE in f.annotations]
    views, end = {tile: _view(tile, 0) for tile in staged}, 0
    # The widest swizzle first, so that each tile starts where its pattern does.
    for tile in sorted(tiles, key=lambda tile: -tile.ty.data_alignment):
        if tile not in views:
            views[tile], end = _view(tile, end), end + _bytes(tile)
    size = max([end, *map(_bytes, staged)])
    arena = tirx.decl_buffer(
        [size], "uint8", "arena", scope=DYNAMIC_SHARED, data_alignment=_ALIGNMENT
    )

    def declare(allocation: tirx.AllocBuffer) -> tirx.Stmt:
        view = views.get(allocation.buffer)
        return allocation if view is None else tirx.DeclBuffer(view, data=arena.data)

    inside = substitute(rewrite(kernel.body, tirx.AllocBuffer, declare), views)
    # Unless it sees a byte loaded, TVM gives the arena its views' type and keeps its length.
    inside = sequence([tirx.AllocBuffer(arena), tirx.Evaluate(arena[0]), inside])
    return tirx.AttrStmt(kernel.node, kernel.attr_key, kernel.value, inside)


def _bytes(tile: ir.Var) -> int:
    size = math.prod(map(int, tile.ty.shape)) * bytes_of(dtype_of(tile))
    return ceil_div(size, COPY_BYTES) * COPY_BYTES


def _view(tile: ir.Var, start: int) -> ir.Var:
    dtype, offset = dtype_of(tile), start // bytes_of(dtype_of(tile))
    return tirx.decl_buffer(tile.ty.shape, dtype, tile.name, elem_offset=offset, scope=tile.scope())
