"""Laying out shared tiles so that a column's elements fall in different banks.

Shared memory has 32 banks of four bytes, and a warp waits if two lanes want different words of
one. Rows of a multiple of 128 bytes all start in the same bank.
"""

import math
from typing import Any

from tvm import ir, sym, tirx

from schedlib.analysis.edits import Place, move_accesses, rewrite, substitute
from schedlib.analysis.ir import bytes_of, dtype_of, find, flat_offset, op_name
from schedlib.base import marks
from schedlib.target.gpu import COPY_BYTES

_BANK_BYTES = 128
_SWIZZLE_ROWS = _BANK_BYTES // COPY_BYTES  # after which the pattern repeats


def lay_out_tiles(body: tirx.Stmt) -> tirx.Stmt:
    """Assumes that every access to a marked tile is to one element, or to one aligned chunk."""
    places: dict[ir.Var, Place] = {}
    loops = find(body, tirx.For)
    first_lanes = {
        loop.loop_var: loop.min
        for loop in loops
        if loop.kind == tirx.ForKind.VECTORIZED or marks.PATCH in loop.annotations
    }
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


def shared_tile(copy: tirx.Stmt) -> ir.Var:
    return next(v for v in find(copy, ir.Var) if tirx.is_buffer_var(v) and "shared" in v.scope())


def reshaped(buffer: ir.Var, shape: list[Any], alignment: int = 0) -> ir.Var:
    alignment = alignment or buffer.ty.data_alignment
    dtype, scope = dtype_of(buffer), buffer.scope()
    return tirx.decl_buffer(shape, dtype, buffer.name, scope=scope, data_alignment=alignment)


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
