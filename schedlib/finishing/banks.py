"""Laying out shared tiles so that a column's elements fall in different banks.

Shared memory has 32 banks of four bytes, and a warp waits if two lanes want different words of
one. Rows of a multiple of 128 bytes all start in the same bank.
"""

import math
from typing import Any

from tvm import ir, sym, tirx

from schedlib.analysis.edits import Place, move_accesses, rewrite, sequence, substitute
from schedlib.analysis.ir import bytes_of, dtype_of, find, flat_offset, op_name
from schedlib.base import marks
from schedlib.target.gpu import COPY_BYTES, DYNAMIC_SHARED

_BANK_BYTES = 128
_SWIZZLE_ROWS = _BANK_BYTES // COPY_BYTES  # after which the pattern repeats
_ARENA_ALIGNMENT = _BANK_BYTES * _SWIZZLE_ROWS


def lay_out_tiles(body: tirx.Stmt) -> tirx.Stmt:
    """Assumes that every access to a marked tile is to one element, or to one aligned chunk."""
    places: dict[ir.Var, Place] = {}
    loops = find(body, tirx.For)
    vectors = (
        f for f in loops if f.kind == tirx.ForKind.VECTORIZED or marks.PATCH in f.annotations
    )
    first_lanes = {loop.loop_var: loop.min for loop in vectors}
    for loop in loops:
        if marks.SWIZZLE in loop.annotations:
            places[shared_tile(loop)] = _swizzled(shared_tile(loop), first_lanes)
        elif padding := int(loop.annotations.get(marks.PADDING, 0)):
            places[shared_tile(loop)] = _padded(shared_tile(loop), padding)

    def allocate(old: tirx.AllocBuffer) -> tirx.AllocBuffer:
        place = places.get(old.buffer)
        return tirx.AllocBuffer(place(*old.buffer.ty.shape)[0]) if place else old

    body = rewrite(move_accesses(body, places), tirx.AllocBuffer, allocate)
    return rewrite(body, ir.Call, _measured)


def place_in_arena(body: tirx.Stmt) -> tirx.Stmt:
    """A kernel's operand tiles follow each other, and its staged sums take their place at the end.

    TVM would share the memory too, but in ways that depend on the sizes, and may need more.
    """

    def place(kernel: tirx.AttrStmt) -> tirx.Stmt:
        allocated = (allocation.buffer for allocation in find(kernel, tirx.AllocBuffer))
        tiles = [buffer for buffer in allocated if buffer.scope() == DYNAMIC_SHARED]
        if not tiles or getattr(kernel.node, "thread_tag", "") != "blockIdx.x":
            return kernel
        staged = {shared_tile(f) for f in find(kernel, tirx.For) if marks.EXCHANGE in f.annotations}
        tiles.sort(key=lambda tile: (tile in staged, -tile.ty.data_alignment))
        starts, ends = {}, [0]
        for tile in tiles:
            starts[tile] = 0 if tile in staged else -(-ends[-1] // COPY_BYTES) * COPY_BYTES
            ends.append(
                starts[tile] + math.prod(map(int, tile.ty.shape)) * bytes_of(dtype_of(tile))
            )
        arena = tirx.decl_buffer(
            [max(ends)], "uint8", "arena", scope=DYNAMIC_SHARED, data_alignment=_ARENA_ALIGNMENT
        )
        views = {tile: _view(tile, start) for tile, start in starts.items()}

        def declare(allocation: tirx.AllocBuffer) -> tirx.Stmt:
            view = views.get(allocation.buffer)
            return allocation if view is None else tirx.DeclBuffer(view, data=arena.data)

        inside = substitute(rewrite(kernel.body, tirx.AllocBuffer, declare), views)
        # Unless it sees a byte loaded, TVM gives the arena its views' type and keeps its length.
        inside = sequence([tirx.AllocBuffer(arena), tirx.Evaluate(arena[0]), inside])
        return tirx.AttrStmt(kernel.node, kernel.attr_key, kernel.value, inside)

    return rewrite(body, tirx.AttrStmt, place)


def shared_tile(copy: tirx.Stmt) -> ir.Var:
    return next(v for v in find(copy, ir.Var) if tirx.is_buffer_var(v) and "shared" in v.scope())


def reshaped(buffer: ir.Var, shape: list[Any], alignment: int = 0) -> ir.Var:
    alignment = alignment or buffer.ty.data_alignment
    dtype, scope = dtype_of(buffer), buffer.scope()
    return tirx.decl_buffer(shape, dtype, buffer.name, scope=scope, data_alignment=alignment)


def _view(tile: ir.Var, start: int) -> ir.Var:
    dtype, offset = dtype_of(tile), start // bytes_of(dtype_of(tile))
    return tirx.decl_buffer(tile.ty.shape, dtype, tile.name, elem_offset=offset, scope=tile.scope())


def _measured(call: ir.Call) -> ir.Expr:
    if op_name(call) != "call_pure_extern" or call.args[0].value != marks.DISTANCE:
        return call
    start, end = (address.args[0] for address in call.args[1:])
    return ((flat_offset(end) - flat_offset(start)) * bytes_of(dtype_of(start))).astype("int32")


def _padded(tile: ir.Var, padding: int) -> Place:
    *_, rows, columns = map(int, tile.ty.shape)
    padded = reshaped(tile, [rows, columns + padding])
    return lambda *index: (padded, list(index[-2:]))


def _swizzled(tile: ir.Var, first_lanes: dict[ir.Var, ir.Expr]) -> Place:
    """Panels of up to 128 bytes a row, in which a chunk's number is XORed with its line's.

    That is also the layout which `wgmma` reads, if the tile starts where the pattern does.
    """
    (*_, rows, columns), size = map(int, tile.ty.shape), bytes_of(dtype_of(tile))
    width, chunk = math.gcd(columns, _BANK_BYTES // size), COPY_BYTES // size
    if width <= chunk:  # Rows of an odd number of chunks start in different banks as they are.
        return _padded(tile, 0)
    panels = reshaped(tile, [columns // width, rows, width], width * size * _SWIZZLE_ROWS)

    def place(*index: Any) -> tuple[ir.Var, list[Any]]:
        # A vector's lanes are added last, so that TVM still sees them as neighbours.
        row, column = index[-2], substitute(index[-1], first_lanes)
        lane = sym.Analyzer().simplify(index[-1] - column)
        line = row // (_BANK_BYTES // size // width) % (width // chunk)
        number = column % width // chunk
        number = tirx.bitwise_xor(number, line.astype(dtype_of(number)))
        return panels, [column // width, row, number * chunk + column % chunk + lane]

    return place
