"""The loops of a scan. Its steps keep their order, and everything else goes side by side.

    for tile of the independent axes, in parallel:
        state = what the first step needs           # in registers, or for a long strip, in L1
        for step:
            state = f(state, inputs[step, tile])
            outputs[step, tile] = g(state)          # its readers, so the history is never stored

Along an array's last axis, a vector's lanes are rows. Blocks of steps are then transposed in
registers on their way in and out. A running sum with too few rows for that is in `prefix.py`.
"""

from typing import Any

from tvm import ir, tirx

from schedlib.analysis.dependence import Free
from schedlib.analysis.edits import rewrite, sequence, stored, substitute
from schedlib.analysis.effects import has_costly_call
from schedlib.analysis.ir import (
    distinct,
    dtype_of,
    element_of,
    find,
    same,
    static,
    variables,
)
from schedlib.analysis.loops import with_body
from schedlib.analysis.nests import (
    Loops,
    Nest,
    accesses,
    changing,
    guessed_steps,
    inside,
    stores_in_loops,
    temporary,
    written,
)
from schedlib.analysis.polynomials import Polynomial, stride_of
from schedlib.analysis.stages import guess
from schedlib.kernels.scan.prefix import write_prefix_sum
from schedlib.kernels.scan.state import with_carries, with_readers_fused, with_windows
from schedlib.schedules.jamming import Jammer, Tile, can_access, is_stored_first

_BLOCK = 16  # steps that are transposed together: a cache line of each row
_SIDE = 8  # of a square that is transposed in registers
_FEWEST_ROWS = 4
_MOST_KEPT = 256  # vectors of an operand that no step changes


class ScanWriter(Jammer):
    @classmethod
    def can_stage(cls, element: ir.TensorLoad, axis: Free, loops: Loops, core: Nest) -> bool:
        if not loops or guess(axis.extent) < _FEWEST_ROWS:
            return False
        if _is_steady(element, loops, core):
            return True
        moving = [loop for loop in loops if loop.loop_var in variables(element.indices)]
        if len(moving) != 1 or find(element.indices, ir.TensorLoad):
            return False
        return (
            stride_of(element, moving[0].loop_var) in (1, -1) and guess(moving[0].extent) >= _SIDE
        )

    def prepared(self, nest: Nest, tile: Tile | None) -> Nest:
        nest = with_windows(with_readers_fused(nest))
        if tile is None or tile.in_registers:
            nest = with_carries(nest)
        if tile and tile.in_registers and not self.depth:
            nest = _with_steady_operands_kept(nest, tile)
        return super().prepared(nest, tile)

    def loop(self, nest: Nest, tile: Tile | None) -> None:
        loop = nest.body
        is_lone = tile is None and self.layout.lanes > 1 and not nest.scratch
        if is_lone and write_prefix_sum(self.w, loop, nest.ranges):
            return None
        rows = _rows(nest, tile) if tile and tile.in_registers and tile.count > 1 else []
        if tile is None or not rows:
            return super().loop(nest, tile)
        size = _BLOCK if guess(loop.extent) >= _BLOCK else _SIDE
        extent = tirx.max(loop.extent, 0)
        with self.w.loop(extent // size) as block:
            self._transposed(nest, tile, rows, block * size, size)
        for _ in self.w.only_if(static(extent % size) != 0):
            with self.w.loop(extent % size) as rest:
                self.step(nest, extent // size * size + rest, tile)
        return None

    def _transposed(self, nest: Nest, tile: Tile, rows: list[Any], first: Any, size: int) -> None:
        """`size` steps, on copies of `rows` in which the tile's points are neighbours."""
        w, loop, within = self.w, nest.body, ir.Var("within", "int64")
        nest.ranges.extents[within] = tirx.const(size, "int64")
        copies = [
            w.scratch("turned", size, tile.width, dtype=dtype_of(x), scope="local") for x in rows
        ]

        def is_forward(row: ir.TensorLoad) -> bool:
            return stride_of(row, loop.loop_var) == 1

        def in_memory(row: ir.TensorLoad, column: Any, slot: Any) -> ir.TensorLoad:
            step = first + (column if is_forward(row) else size - 1 - column)
            element = tile.at(substitute(row, {loop.loop_var: step}), slot)
            return element.source[tuple(Polynomial.of(i).expression() for i in element.indices)]

        def turned(access: Any) -> Any:
            for row, copy in zip(rows, copies, strict=True):
                if same(element_of(access), row):
                    element = copy[within if is_forward(row) else size - 1 - within, tile.slot]
                    return (
                        element
                        if isinstance(access, ir.TensorLoad)
                        else stored(element, access.value)
                    )
            return access

        for row, copy in zip(rows, copies, strict=True):
            if not is_stored_first(row.source, loop.body):
                for column, slot in self._squares(size, tile.count):
                    w.store(copy[column, slot], in_memory(row, column, slot))
        steps = with_body(loop, rewrite(loop.body, (ir.TensorLoad, tirx.BufferStore), turned))
        is_short = not (find(loop.body, tirx.For) or has_costly_call(loop.body))
        with w.loop(size, tirx.ForKind.UNROLLED if is_short else tirx.ForKind.SERIAL) as step:
            self.step(nest.with_body(steps), first + step, tile)
            w.statements = [*substitute(w.statements, {within: step})]
        for row, copy in zip(rows, copies, strict=True):
            if row.source in written(loop):
                for slot, column in self._squares(tile.count, size):
                    w.store(in_memory(row, column, slot), copy[column, slot])

    def _squares(self, rows: int, columns: int) -> Any:
        """(row, column) of a copy that transposes, in the loops that finishing gives shuffles."""
        w, side = (
            self.w,
            _SIDE if min(rows, columns) >= _SIDE and self.w.lanes >= _SIDE else _SIDE // 2,
        )
        for top in range(0, rows, side):
            for left in range(0, columns, side):
                with (
                    w.loop(min(rows - top, side), tirx.ForKind.UNROLLED) as row,
                    Tile.vector(w, min(columns - left, side)) as lane,
                ):
                    yield row + top, lane + left


def _rows(nest: Nest, tile: Tile) -> list[ir.TensorLoad]:
    """The elements of a loop that are neighbours from step to step, and not from lane to lane."""
    loop, found = nest.body, []
    for element in distinct(accesses(loop.body)) if guess(loop.extent) >= _SIDE else ():
        is_row = stride_of(element, loop.loop_var) in (1, -1)
        is_strided = stride_of(element, tile.axis) not in (0, 1)
        is_known = not variables(element.indices) & changing(loop.body)
        # A copy of what is stored must be the only way to it.
        is_only = len(distinct(accesses(loop, element.source))) == 1
        is_safe = can_access(element, loop.body, nest.ranges) and (
            is_only or element.source not in written(loop)
        )
        if (
            is_row
            and is_strided
            and is_known
            and is_safe
            and not find(element.indices, ir.TensorLoad)
        ):
            found.append(element)
    return found


def _is_steady(element: ir.TensorLoad, loops: Loops, nest: Nest) -> bool:
    """Whether every step of the outermost loop loads the same few elements."""
    own = [loop for loop in loops if loop.loop_var in variables(element.indices)]
    is_few = all(static(f.extent) for f in own) and guessed_steps(own) <= _MOST_KEPT
    is_fixed = element.source not in written(nest.body) and nest.ranges.is_in_bounds(element)
    return is_few and is_fixed and bool(loops) and loops[0] not in own


def _with_steady_operands_kept(nest: Nest, tile: Tile) -> Nest:
    """They are gathered once, and then lie together, where rows far apart would share a set."""
    copies, kept, buffers = [], [], []
    for store, loops in stores_in_loops(nest.body):
        for load in distinct(find(store, ir.TensorLoad)):
            if stride_of(load, tile.axis) != 0 and _is_steady(load, loops, nest):
                own = [loop for loop in loops if loop.loop_var in variables(load.indices)]
                buffers.append(copy := temporary(load.source, [loop.extent for loop in own]))
                kept.append((load, element := tirx.BufferLoad(copy, [f.loop_var for f in own])))
                copies.append(inside(own, stored(element, load)))
    body = rewrite(nest.body, ir.TensorLoad, lambda x: next((b for a, b in kept if same(a, x)), x))
    return nest.with_body(sequence([*copies, body]), *buffers)
