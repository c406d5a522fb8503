"""Reading a small square by rows and transposing it with shuffles, instead of lane by lane."""

from tvm import ir, tirx

from schedlib.analysis.affine import Affine
from schedlib.analysis.edits import constant_like, rewrite, sequence, substitute
from schedlib.analysis.ir import dtype_of, statements, static, variables
from schedlib.analysis.loops import registers, with_body
from schedlib.finishing.steps.strides import can_load_ahead, is_straight_vector

_SIDES = (4, 8)


def transpose_in_registers(body: tirx.Stmt) -> tirx.Stmt:
    return rewrite(body, tirx.For, lambda loop: _transpose(loop) if _is_square(loop) else loop)


def _is_square(loop: tirx.For) -> bool:
    *allocations, vector = statements(loop.body)
    return (
        loop.kind == tirx.ForKind.UNROLLED
        and static(loop.extent) in _SIDES
        and is_straight_vector(vector)
        and vector.extent.value <= loop.extent.value
        and all(isinstance(stmt, tirx.AllocBuffer) for stmt in allocations)
    )


def _transpose(loop: tirx.For) -> tirx.Stmt:
    (*allocations, vector), side = statements(loop.body), loop.extent.value
    across, along = loop.loop_var, vector.loop_var
    ahead: list[tirx.Stmt] = []

    def stage(load: ir.TensorLoad) -> ir.Expr:
        *leading, last = load.indices or [constant_like(across, 0)]
        moves = Affine.of(last)
        if moves.coefficient(across) != 1 or across in variables(leading):
            return load
        if along not in variables(leading) or not can_load_ahead(load, loop):
            return load
        one = constant_like(last, 1)
        rows = []
        for lane in range(side):
            # A short square repeats its last row, whose lanes are then never used.
            at = constant_like(along, min(lane, vector.extent.value - 1))
            *row, start = substitute(load.indices, {along: at, across: constant_like(across, 0)})
            rows.append(tirx.BufferLoad(load.source, [*row, tirx.Ramp(start, one, side)]))
        square = registers([side, side], dtype_of(load.source), "square")
        ahead.append(tirx.AllocBuffer(square))
        for index, column in enumerate(_butterfly(rows, ahead)):
            ahead.append(tirx.BufferStore(square, column, [index, tirx.Ramp(0, 1, side)]))
        return tirx.BufferLoad(square, [across, along])

    store = rewrite(vector.body, ir.TensorLoad, stage)
    return sequence([*ahead, with_body(loop, sequence([*allocations, with_body(vector, store)]))])


def _butterfly(rows: list[ir.Expr], bindings: list[tirx.Stmt]) -> list[ir.Expr]:
    """Each round swaps one bit of the row number with the same bit of the lane number."""
    side = len(rows)
    for bit in (1 << shift for shift in reversed(range(side.bit_length() - 1))):
        named = [ir.Var("row", row.ty) for row in rows]
        bindings += map(tirx.Bind, named, rows)
        rows = [
            tirx.Shuffle(
                [named[row & ~bit], named[row | bit]],
                [(lane & ~bit | row & bit) + (side if lane & bit else 0) for lane in range(side)],
            )
            for row in range(side)
        ]
    return rows
