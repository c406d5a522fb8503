"""The loop nest of a product on a matrix unit.

    for batch, block of columns, block of rows in parallel:
        for block of the depth:
            pack the rows into strips           # which stay in L2
            for panel:                          # packed here, unless that was done ahead of time
                for strip:
                    sums = strip ⊗ panel        # in tile registers, while the next panel is fetched
                    output = epilogue(sums)     # in vectors

With more than one block of the depth, all of a task's sums wait in L2 between them.

All the axes of the rows count as one, so a convolution on a 7×7 image still fills its tiles.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

from tvm import ir, tirx

from schedlib.analysis.dataflow import Member
from schedlib.analysis.edits import prefetch, rewrite, substitute
from schedlib.analysis.ir import ceil_div
from schedlib.analysis.packed_words import NibbleProduct
from schedlib.analysis.reductions import sums_from_zero
from schedlib.intrinsics.micro_kernels import parts
from schedlib.kernels.whole_tiles.bits import decoded, member_of
from schedlib.kernels.whole_tiles.match import Product, without_units
from schedlib.kernels.whole_tiles.panels import Panel, panel_shape
from schedlib.kernels.whole_tiles.places import (
    Place,
    at_place,
    extents_of,
    flattened,
    locate,
    share,
    tile_widths,
    volume,
)
from schedlib.kernels.whole_tiles.strips import SlidingStrips, Strips
from schedlib.kernels.whole_tiles.tiling import WholeTiling
from schedlib.schedules.writing import Element, Writer, wide
from schedlib.target.cpu import FLOAT_BYTES
from schedlib.target.microarchitectures import LINE_BYTES

_MOST_PREFETCHES = 16  # in a step, for each part. More would fill the queue that loads need.


@dataclass(frozen=True)
class Epilogue:
    members: Sequence[Member]
    private: set[ir.Var]  # what only they read, and so is never stored


@dataclass(frozen=True)
class _Tile:
    sums: Element  # from a row and a column
    strip: Any
    panel: Panel
    top: Any
    left: Any
    height: Any


def pack_weights(w: Writer, view: Product, tiling: WholeTiling) -> Any:
    """All the panels at once. It returns the buffer that they fill."""
    depth = view.depth[0].size
    panels = volume(view.panel_batch), ceil_div(volume(view.columns), tiling.tile_n)
    shape = [*map(wide, (*panels, *panel_shape(w, view, tiling, depth)))]
    packed = tirx.decl_buffer(shape, "uint32", "weights")
    with w.nest(panels) as (batch, panel):
        at = locate(w, extents_of(view.panel_batch), batch)
        Panel(w, view, tiling, packed, (batch, panel)).pack(at, panel * tiling.tile_n, 0, depth)
    return packed


def write_product(
    w: Writer, view: Product, tiling: WholeTiling, epilogue: Epilogue, packed: Any = None
) -> None:
    strips = (SlidingStrips if tiling.slides else Strips)(w, view, tiling)
    across = ceil_div(volume(view.columns), tiling.tile_n * tiling.panels)
    down = ceil_div(strips.rows, tiling.tile_m * tiling.strips)
    grid = [*(axis.extent for axis in view.batch), across, down]
    with w.tasks(grid, tiling.parallel) as (*batch, jc, ic):
        task = _Task(strips, epilogue, packed, dict(zip(view.batch, batch, strict=True)))
        task.run(ic * tiling.strips * tiling.tile_m, jc * tiling.panels)


class _Task:
    def __init__(self, strips: Strips, epilogue: Epilogue, packed: Any, batch: Place):
        self.w, self.view, self.tiling = w, view, tiling = strips.w, strips.view, strips.tiling
        self.strips, self.epilogue, self.packed, self.batch = strips, epilogue, packed, batch
        self.depth, tile = volume(view.depth[:1]), (tiling.tile_m, tiling.tile_n)
        self.is_blocked = not isinstance(self.depth, int) or self.depth > tiling.block_depth
        strips.allocate()
        if packed is None:
            shape = panel_shape(w, view, tiling, tiling.block_depth)
            self.own_panel = Panel(w, view, tiling, w.scratch("panel", *shape, dtype="uint32"))
        waiting = (tiling.panels, tiling.strips) if self.is_blocked else (1, 1)
        self.sums = w.scratch("sums", *waiting, *tile, dtype=view.stage.writes[0].dtype)
        # These cannot leave their sums in the unit from one step, or one block, to the next.
        self.is_added_in_vectors = bool(view.nibbles) or w.kernel.parts == parts.EXACT_PARTS
        if self.is_added_in_vectors:
            self.partial = _elements(w.scratch("partial", *tile, dtype=view.types[2]))

    def run(self, top: Any, first_panel: Any) -> None:
        w, view, tiling = self.w, self.view, self.tiling
        rows = share(w, self.strips.rows, top, tiling.strips * tiling.tile_m)
        panels = share(w, ceil_div(volume(view.columns), tiling.tile_n), first_panel, tiling.panels)
        blocks = ceil_div(self.depth, tiling.block_depth)
        # A depth of nothing still has an epilogue.
        blocks = blocks if isinstance(blocks, int) else w.name(tirx.max(blocks, 1))
        with w.loop(blocks) if self.is_blocked else nullcontext(0) as block:
            start = block * tiling.block_depth
            count = share(w, self.depth, start, tiling.block_depth)
            for _ in w.only_if(count > 0):
                self.strips.pack(self.batch, top, rows, start, count)
            with w.loop(panels) as p:
                panel, left = (
                    self._panel(first_panel + p, start, count),
                    (first_panel + p) * tiling.tile_n,
                )
                for strip, corner, height in self.strips.each(top, rows):
                    sums = _elements(self.sums, *((p, strip) if self.is_blocked else (0, 0)))
                    tile = _Tile(sums, strip, panel, corner, left, height)
                    self._multiply(tile, block, view.steps(count, w.kernel.step_depth))
                    for _ in w.only_if(block == blocks - 1):
                        self._write_back(tile)

    def _panel(self, panel: Any, start: Any, count: Any) -> Panel:
        w, view = self.w, self.view
        if self.packed is None:
            for _ in w.only_if(count > 0):
                self.own_panel.pack(self.batch, panel * self.tiling.tile_n, start, count)
            return self.own_panel
        leading = flattened(extents_of(view.panel_batch), self.batch), panel
        first_step = view.steps(start, w.kernel.step_depth)
        return Panel(w, view, self.tiling, self.packed, leading, first_step)

    def _multiply(self, tile: _Tile, block: Any, steps: Any) -> None:
        w = self.w
        if not self.is_added_in_vectors:
            for _ in w.only_if(block == 0):
                self._add_steps(tile, tile.sums, 0, steps)
            for _ in w.only_if(block != 0):
                self._add_steps(tile, tile.sums, 0, steps, resumes=True)
            return
        for _ in w.only_if(block == 0):
            w.clear(self.tiling.tile_m, self.tiling.tile_vectors, tile.sums)
        if self.view.nibbles:
            self._add_scaled(tile, self.view.nibbles, block * self.tiling.block_depth, steps)
        else:
            self._add_exactly(tile, steps)

    def _add_steps(
        self, tile: _Tile, sums: Element, first: Any, steps: Any, resumes: bool = False
    ) -> None:
        w, (left, right, _) = self.w, self.w.kernel.types[0]

        def term(r: Any, step: Any, group: Any, member: Any, half: Any, lane: Any) -> ir.Expr:
            strip, panel = self._factors(tile, r, first + step, group, member, half, lane)
            return decoded(strip, left) * decoded(panel, right)

        for height in w.tile_heights(tile.height, self.tiling.tile_m, self.strips.rows):
            shape = height, self.tiling.tile_vectors, steps
            w.multiply_in_memory(shape, term, sums, resumes, partial(self._prefetch, tile))

    def _factors(
        self, tile: _Tile, r: Any, step: Any, group: Any, member: Any, half: Any, lane: Any
    ) -> tuple[list[ir.Expr], list[ir.Expr]]:
        """The bits of each part."""
        kernel = self.w.kernel
        strip = self.strips.elements(tile.strip, r, step, group * kernel.group + member)
        words = tile.panel.words(step, group, half, lane)
        return [x.astype("uint32") for x in strip], [member_of(x, member, kernel) for x in words]

    def _prefetch(self, tile: _Tile, step: Any) -> None:
        """Each strip asks for its share of the same step of the next panel."""
        if self.packed is None or not self.tiling.prefetch:
            return
        steps, *shape = map(int, list(self.packed.ty.shape)[2:])
        lines = math.prod(shape) * FLOAT_BYTES // LINE_BYTES
        own = min(ceil_div(lines, self.tiling.strips), _MOST_PREFETCHES * self.w.kernel.parts)
        here = tirx.address_of(tile.panel.words(step, 0, 0, 0)[0])
        for line in range(own):
            self.w.add(prefetch(here, (steps * lines + tile.strip * own + line) * LINE_BYTES))

    def _add_scaled(self, tile: _Tile, nibbles: NibbleProduct, start: Any, steps: Any) -> None:
        """Each step's integers have a zero point and scales of their own."""
        w, whole = self.w, ir.Var("whole", "int32")
        with w.loop(steps) as step:
            self._add_steps(tile, self.partial, step, 1)
            for r, n, place in self._outputs(tile):
                place |= dict.fromkeys(self.view.depth[:-1], start + step)
                term = at_place(nibbles.scaled(whole - nibbles.excess), place)
                term = substitute(term, {whole: self.partial(r, n)})
                w.store(tile.sums(r, n), tile.sums(r, n) + term)

    def _add_exactly(self, tile: _Tile, steps: Any) -> None:
        """A number that parts cannot stand for leaves a NaN, and then FMAs do the tile again."""
        w, kernel, vectors = self.w, self.w.kernel, self.tiling.tile_vectors
        self._add_steps(tile, self.partial, 0, steps)
        marks = w.partials("marks", 0)
        with w.nest([tile.height, vectors]) as (r, half), w.vector(w.lanes) as lane:
            w.store(marks[lane], marks[lane] + self.partial(r, half * w.lanes + lane))
        with w.when(tirx.isnan(w.fold(marks, tirx.Add))):
            w.clear(self.tiling.tile_m, vectors, self.partial)
            sizes = steps, kernel.groups, kernel.group, vectors, tile.height
            with w.nest(sizes) as (step, group, member, half, r), w.vector(w.lanes) as lane:
                left, right = self._factors(tile, r, step, group, member, half, lane)
                total = self.partial(r, half * w.lanes + lane)
                w.store(total, total + parts.joined(left) * parts.joined(right))
        with w.loop(tile.height) as r, w.vector(self.tiling.tile_n) as n:
            w.store(tile.sums(r, n), tile.sums(r, n) + self.partial(r, n))

    def _outputs(self, tile: _Tile) -> Iterator[tuple[Any, Any, Place]]:
        """(row, column, place) of those in a tile that exist, in vectors."""
        w, columns, tile_n = self.w, self.view.columns, self.tiling.tile_n
        corner = locate(w, extents_of(columns), tile.left)
        for width, _ in tile_widths(w, columns[-1], corner[columns[-1]], tile_n):
            with w.loop(tile.height) as r:
                for row in self.strips.output_at(tile.top + r):
                    with (w.vector if isinstance(width, int) else w.loop)(width) as n:
                        column = {columns[-1]: corner[columns[-1]] + n}
                        yield r, n, self.batch | row | corner | column

    def _write_back(self, tile: _Tile) -> None:
        for r, n, place in self._outputs(tile):
            self._run_epilogue(tile.sums(r, n), place)

    def _run_epilogue(self, total: ir.Expr, place: Place) -> None:
        w, stage, values = self.w, self.view.stage, dict[ir.Var, ir.Expr]()

        def finish(store: tirx.BufferStore, value: ir.Expr) -> None:
            values[store.buffer] = w.bind(value)
            if store.buffer not in self.epilogue.private:
                w.add(tirx.BufferStore(store.buffer, values[store.buffer], store.indices))

        start = at_place(without_units(stage, stage.block.init), place)
        finish(start, total if sums_from_zero(stage) else start.value + total)
        for member in self.epilogue.members:
            own = {member.axes[axis]: place[axis] for axis in stage.spatial}
            store = at_place(without_units(member.stage, member.stage.block.body), own)
            finish(store, rewrite(store.value, ir.TensorLoad, lambda x: values.get(x.source, x)))


def _elements(buffer: Any, *leading: Any) -> Element:
    return lambda row, column: buffer[(*leading, row, column)]
