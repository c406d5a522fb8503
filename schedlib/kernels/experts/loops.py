"""A product whose weights are chosen for each row, as a plain product for each expert.

    sort the rows by expert, by counting                # unless offsets group them already
    copy the left operand's rows into that order
    for block of columns, share of the rows in parallel:
        for expert, block of the depth:
            pack its weights in panels              # which stay in L2
            for panel, strip of its rows:
                products += strip ⊗ panel           # in register tiles
    the original loops, with each row's products in place of its sum

An expert with a row or two reads its weights where they lie.
"""

import math
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

from tvm import ir, tirx

from schedlib.analysis.edits import rewrite, stored, substitute
from schedlib.analysis.ir import ceil_div, element_of, find, variables
from schedlib.analysis.nests import Nest, inside
from schedlib.analysis.polynomials import stride_of
from schedlib.kernels.experts.match import Routed
from schedlib.schedules.jamming import Jammer, Layout
from schedlib.schedules.writing import real, wide

_FEW_ROWS = 2  # They do not repay packing.
_SQUARE = 8


class ExpertsLayout(Layout, frozen=True):
    tile_m: int
    block_n: int  # whole tiles
    block_k: int
    shares: int  # of the rows


class ExpertsWriter(Jammer):
    def run(self, nest: Nest) -> None:
        self.view = view = Routed.of(nest)
        self.columns, self.steps = int(view.column.extent), int(view.depth.extent)
        self.tile_n = self.layout.vectors * self.w.lanes
        self.starts = self.buffer("starts", [view.experts + 1], "int64")
        if not view.is_grouped:
            self._run(nest, self._sort(), _product(loop.extent for loop in view.rows))
            return
        place, room = self._count(), _product(view.store.buffer.ty.shape) // self.columns
        rows = self.w.name(self.starts[view.experts])
        with self.w.when(rows <= room):
            self._run(nest, place, room)
        with self.w.when(rows > room):  # Some groups overlap.
            self.write(nest)

    def _run(self, nest: Nest, place: ir.Expr, room: ir.Expr) -> None:
        view, lanes = self.view, self.w.lanes
        self.rows = self.w.name(self.starts[view.experts])
        # The spare vector keeps the rows of a tile out of one set of the cache.
        self.strips = self.buffer("strips", [room, self.steps + lanes], "float32")
        width = ceil_div(self.columns, self.tile_n) * self.tile_n + lanes
        self.products = self.buffer("products", [room, width], "float32")
        self._gather(place)
        self._multiply()

        total = element_of(view.store)
        done = stored(total, total + self.products[place, view.column.loop_var])

        def without_depth(loop: tirx.For) -> tirx.Stmt:
            if not loop.loop_var.same_as(view.depth.loop_var):
                return loop
            return rewrite(loop.body, tirx.BufferStore, lambda _: done)

        self.write(nest.with_body(rewrite(nest.body, tirx.For, without_depth)))

    def _count(self) -> ir.Expr:
        """Like `_sort`, for rows that come in groups."""
        (group, row), starts = self.view.rows, self.starts
        self.w.store(starts[0], 0)
        end = starts[group.loop_var] + tirx.max(row.extent, 0)
        self.w.add(inside([group], stored(starts[group.loop_var + 1], end)))
        return starts[group.loop_var] + row.loop_var

    def _sort(self) -> ir.Expr:
        """A row's new place. Each expert's rows begin at `starts`, and keep their order."""
        w, view, starts = self.w, self.view, self.starts
        places = self.buffer("places", [loop.extent for loop in view.rows], "int64")
        place = places[tuple(loop.loop_var for loop in view.rows)]
        free = self.buffer("free", [view.experts], "int64")
        # An index out of range has no right result, but must not spoil memory.
        slot = free[tirx.max(tirx.min(view.choice, view.experts - 1), 0)]
        with w.loop(view.experts) as expert:
            w.store(free[expert], 0)
        w.add(inside(view.rows, stored(slot, slot + 1)))
        w.store(starts[0], 0)
        with w.loop(view.experts) as expert:
            w.store(starts[expert + 1], starts[expert] + free[expert])
            w.store(free[expert], starts[expert])
        w.add(inside(view.rows, tirx.SeqStmt([stored(place, slot), stored(slot, slot + 1)])))
        return place

    def _gather(self, place: ir.Expr) -> None:
        w, view = self.w, self.view
        left = substitute(view.left, {view.expert: view.choice})
        shared = view.rows[:1] if view.is_grouped else view.rows
        extents = [tirx.max(loop.extent, 0) for loop in shared]
        with w.tasks(extents, self.has_threads) as at, ExitStack() as inner:
            row = {loop.loop_var: index for loop, index in zip(shared, at, strict=True)}
            for loop in view.rows[len(shared) :]:
                row[loop.loop_var] = inner.enter_context(w.loop(substitute(loop.extent, row)))
            position = w.name(substitute(place, row))
            for k in w.vectors(self.steps):
                w.store(self.strips[position, k], substitute(left, row | {view.depth.loop_var: k}))

    def _multiply(self) -> None:
        w, layout = self.w, self.layout
        whole, rest = divmod(self.columns, layout.block_n)
        with w.tasks([whole + bool(rest), layout.shares], self.has_threads) as (block, share):
            shape = [layout.block_n // self.tile_n, layout.block_k, self.tile_n]
            self.panels = w.scratch("panels", *shape)
            first, last = (w.name(self.rows * n // layout.shares) for n in (share, share + 1))
            left = w.name(block * layout.block_n)
            for _ in w.only_if(whole > 0 and block < whole):
                self._block(left, layout.block_n, first, last)
            for _ in w.only_if(rest > 0 and block >= whole):
                self._block(left, rest, first, last)

    def _block(self, left: Any, width: int, first: Any, last: Any) -> None:
        """`width` columns from `left`, of the rows from `first` to `last`."""
        w, padded = self.w, ceil_div(width, self.tile_n) * self.tile_n
        if padded > width:
            with w.loop(self.layout.block_k) as k:
                for column in w.vectors(self.tile_n):
                    w.store(self.panels[width // self.tile_n, k, column], 0)
        with w.loop(self.view.experts) as expert:
            top = w.name(tirx.max(self.starts[expert], first))
            count = w.name(tirx.min(self.starts[expert + 1], last) - top)

            def weight(k: Any, column: Any) -> ir.Expr:
                view = self.view
                at = {view.depth.loop_var: wide(k), view.column.loop_var: left + column}
                return substitute(view.right, at | {view.expert: expert})

            with w.loop(count) as row:
                for column in w.vectors(padded):
                    w.store(self.products[top + row, left + column], 0)
            with w.when(count <= _FEW_ROWS), w.loop(count) as row:
                self._in_place(top + row, left, width, weight)
            with w.when(count > _FEW_ROWS):
                for start, steps in w.panels(self.steps, self.layout.block_k):
                    self._pack(start, steps, width, weight)
                    with w.loop(padded // self.tile_n) as panel:
                        self._strips(top, count, start, steps, left, panel)

    def _in_place(self, row: Any, left: Any, width: int, weight: Any) -> None:
        w = self.w
        if self._runs_along_depth():
            with w.loop(width) as column:
                sums = w.partials("sums", 0)
                for k, lane in w.vectors_and_lanes(self.steps):
                    w.store(sums[lane], sums[lane] + self.strips[row, k] * weight(k, column))
                w.store(self.products[row, left + column], w.fold(sums, tirx.Add))
            return
        for start, steps in w.panels(self.steps, 4):
            for column in w.vectors(width):
                total = self.products[row, left + column]
                terms = (
                    self.strips[row, start + k] * weight(start + k, column) for k in range(steps)
                )
                w.store(total, sum(terms, total))

    def _pack(self, start: Any, steps: int, width: int, weight: Any) -> None:
        w, tile_n = self.w, self.tile_n

        def copy(k: Any, first: Any, column: Any) -> None:
            w.store(self.panels[first // tile_n, k, column], weight(start + k, first + column))

        if not self._runs_along_depth():
            with w.loop(steps) as k:
                for first, count in w.panels(width, tile_n):
                    for column in w.vectors(count):
                        copy(k, first, column)
            return
        side = min(_SQUARE, w.lanes)
        for first, count in w.panels(width, tile_n):
            for offset, few in w.panels(count, side):
                if few == side:
                    for k, column in w.squares(steps, side):
                        copy(k, first, offset + column)
                else:
                    with w.loop(few) as column, w.loop(steps) as k:
                        copy(k, first, offset + column)

    def _strips(self, top: Any, count: Any, start: Any, steps: int, left: Any, panel: Any) -> None:
        """Whole tiles, and then one of half the height or less for each bit of what is left."""
        w, tile_m = self.w, self.layout.tile_m

        def tile(first: Any, height: int) -> None:
            w.multiply(
                (height, self.layout.vectors, steps),
                lambda r, k: self.strips[first + r, start + k],
                lambda k, v, lane: self.panels[panel, k, v * w.lanes + lane],
                lambda r, c: self.products[first + r, left + panel * self.tile_n + c],
                lambda _: real(1),
            )

        with w.loop(count // tile_m) as strip:
            tile(top + strip * tile_m, tile_m)
        rest = w.name(count % tile_m)
        for height in (1 << bit for bit in range((tile_m - 1).bit_length())):
            with w.when(rest // height % 2 == 1):
                tile(w.name(top + count - rest + rest % height), height)

    def _runs_along_depth(self) -> bool:
        view = self.view
        both = {view.depth.loop_var, view.column.loop_var}
        weights = [x for x in find(view.right, ir.TensorLoad) if both <= variables(x)]
        return any(stride_of(x, view.depth.loop_var) == 1 for x in weights)


def _product(extents: Iterable[ir.Expr]) -> ir.Expr:
    return math.prod(tirx.max(wide(extent), 0) for extent in extents)
