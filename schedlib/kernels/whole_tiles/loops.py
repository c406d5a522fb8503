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
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from tvm import ir, tirx

from schedlib.analysis.dataflow import Member
from schedlib.analysis.edits import prefetch, rewrite, substitute
from schedlib.analysis.ir import ceil_div
from schedlib.analysis.packed_words import NibbleProduct
from schedlib.intrinsics.micro_kernels import parts
from schedlib.kernels.whole_tiles.match import Product, without_units
from schedlib.kernels.whole_tiles.packing import (
    Packer,
    Panel,
    Place,
    at_place,
    locate,
    tile_widths,
    volume,
)
from schedlib.schedules.writing import Writer, wide
from schedlib.schedules.written import Tiling
from schedlib.target.cpu import FLOAT_BYTES
from schedlib.target.microarchitectures import LINE_BYTES

_MOST_PREFETCHES = 16  # in a step, for each part. More would fill the queue that loads need.


class WholeTiling(Tiling, frozen=True):
    strips: int  # in a task
    panels: int
    block_depth: int  # steps of the first summed axis
    prefetch: bool


@dataclass(frozen=True)
class Epilogue:
    members: Sequence[Member]
    private: set[ir.Var]  # what only they read, and so is never stored


def packer_for(w: Writer, view: Product, tiling: WholeTiling) -> Packer:
    return Packer(w, view, tiling.tile_m, tiling.tile_vectors * tiling.lanes, tiling.block_depth)


def pack_weights(w: Writer, view: Product, tiling: WholeTiling) -> Any:
    """All the panels at once. It returns the buffer that they fill."""
    packer, depth = packer_for(w, view, tiling), view.depth[0].size
    panels = volume(view.panel_batch), ceil_div(volume(view.columns), packer.tile_n)
    shape = [*map(wide, (*panels, *packer.panel_shape(depth)))]
    packed = tirx.decl_buffer(shape, "uint32", "weights")
    with w.loop(panels[0]) as batch, w.loop(panels[1]) as panel:
        at = locate(w, view.panel_batch, batch)
        packer.pack_panel((packed, [batch, panel], 0), at, panel * packer.tile_n, 0, depth)
    return packed


def write_product(
    w: Writer, view: Product, tiling: WholeTiling, epilogue: Epilogue, packed: Any = None
) -> None:
    packer = packer_for(w, view, tiling)
    across = ceil_div(volume(view.columns), packer.tile_n * tiling.panels)
    down = ceil_div(volume(view.rows), tiling.tile_m * tiling.strips)
    grid = [*(axis.extent for axis in view.batch), across, down]
    with w.tasks(grid, tiling.parallel) as (*batch, jc, ic):
        task = _Task(packer, tiling, epilogue, packed, dict(zip(view.batch, batch, strict=True)))
        task.run(ic * tiling.strips * tiling.tile_m, jc * tiling.panels)


class _Task:
    def __init__(
        self, packer: Packer, tiling: WholeTiling, epilogue: Epilogue, packed: Any, batch: Place
    ):
        self.w, self.view, self.packer, self.tiling = packer.w, packer.view, packer, tiling
        self.epilogue, self.packed, self.batch = epilogue, packed, batch
        w, tile, self.depth = self.w, (tiling.tile_m, packer.tile_n), volume(self.view.depth[:1])
        self.is_blocked = not isinstance(self.depth, int) or self.depth > tiling.block_depth
        self.strips = packer.new_strips(tiling.strips)
        if packed is None:
            shape = packer.panel_shape(tiling.block_depth)
            self.panel = w.scratch("panel", *shape, dtype="uint32")
        waiting = (tiling.panels, tiling.strips) if self.is_blocked else (1, 1)
        self.sums = w.scratch("sums", *waiting, *tile, dtype=self.view.stage.writes[0].dtype)
        self.partial = w.scratch("partial", *tile, dtype=self.view.types[2])

    def run(self, top: Any, first_panel: Any) -> None:
        w, view, tiling, tile_n = self.w, self.view, self.tiling, self.packer.tile_n
        rows = self._share(volume(view.rows), top, tiling.strips * tiling.tile_m)
        panels = self._share(ceil_div(volume(view.columns), tile_n), first_panel, tiling.panels)
        blocks = ceil_div(self.depth, tiling.block_depth)
        # A depth of nothing still has an epilogue.
        blocks = blocks if isinstance(blocks, int) else w.name(tirx.max(blocks, 1))
        with w.loop(blocks) if self.is_blocked else nullcontext(0) as block:
            start = block * tiling.block_depth
            count = self._share(self.depth, start, tiling.block_depth)
            for strip, corner, height in self._strips(top, rows):
                with w.when(wide(count) > 0), w.loop(height) as r:
                    at = self.batch | locate(w, view.rows, corner + r)
                    self.packer.pack_row(self.strips, strip, r, at, start, count)
            with w.loop(panels) as p:
                left = (first_panel + p) * tile_n
                panel = self._panel(first_panel + p, start, count)
                for strip, corner, height in self._strips(top, rows):
                    slot = (p, strip) if self.is_blocked else (0, 0)
                    tile = _Tile(self.sums, slot, strip, panel, corner, left, height)
                    self._multiply(tile, block, start, self.packer.steps(count))
                    for _ in w.only_if(block == blocks - 1):
                        self._write_back(tile)

    def _strips(self, top: Any, rows: Any) -> Iterator[tuple[Any, Any, Any]]:
        """(strip, its first row, its height)"""
        w, tile_m = self.w, self.tiling.tile_m
        with w.loop(ceil_div(rows, tile_m)) as strip:
            corner = top + strip * tile_m
            yield strip, corner, self._share(volume(self.view.rows), corner, tile_m)

    def _share(self, total: Any, start: Any, size: int) -> Any:
        """The length of a block from `start`, which is a number wherever it can be."""
        if isinstance(total, int) and (total <= size or total % size == 0):
            return min(total, size)
        return self.w.name(tirx.min(wide(total) - start, size))

    def _panel(self, panel: Any, start: Any, count: Any) -> Panel:
        if self.packed is None:
            for _ in self.w.only_if(wide(count) > 0):
                left = panel * self.packer.tile_n
                self.packer.pack_panel((self.panel, [], 0), self.batch, left, start, count)
            return self.panel, [], 0
        batch = 0
        for axis in self.view.panel_batch:
            batch = batch * axis.size + self.batch[axis]
        return self.packed, [batch, panel], self.packer.steps(start)

    def _multiply(self, tile: "_Tile", block: Any, start: Any, steps: Any) -> None:
        w = self.w
        if not self.view.nibbles and w.kernel.parts < parts.EXACT_PARTS:
            for _ in w.only_if(block == 0):
                self._add_steps(tile, tile.sum, 0, steps)
            for _ in w.only_if(block != 0):
                self._add_steps(tile, tile.sum, 0, steps, resumes=True)
            return
        for _ in w.only_if(block == 0):
            w.clear(self.tiling.tile_m, self.tiling.tile_vectors, tile.sum)
        if self.view.nibbles:
            self._add_scaled_blocks(tile, self.view.nibbles, start, steps)
        else:
            self._add_exactly(tile, steps)

    def _add_scaled_blocks(
        self, tile: "_Tile", nibbles: NibbleProduct, start: Any, steps: Any
    ) -> None:
        """Each step's integers have a zero point and scales of their own."""
        w, whole = self.w, ir.Var("whole", "int32")
        with w.loop(steps) as step:
            self._add_steps(tile, lambda r, n: self.partial[r, n], step, 1)
            for r, n, place in self._outputs(tile):
                place |= dict.fromkeys(self.view.depth[:-1], start + step)
                term = at_place(nibbles.scaled(whole - nibbles.excess), place)
                w.store(
                    tile.sum(r, n), tile.sum(r, n) + substitute(term, {whole: self.partial[r, n]})
                )

    def _add_exactly(self, tile: "_Tile", steps: Any) -> None:
        """A number that parts cannot stand for leaves a NaN, and then FMAs do the tile again."""
        w, partial, kernel, vectors = self.w, self.partial, self.w.kernel, self.tiling.tile_vectors
        self._add_steps(tile, lambda r, n: partial[r, n], 0, steps)
        marks = w.partials("marks", 0)
        with w.nest([tile.height, vectors]) as (r, half), w.vector(w.lanes) as lane:
            w.store(marks[lane], marks[lane] + partial[r, half * w.lanes + lane])
        with w.when(tirx.isnan(w.fold(marks, tirx.Add))):
            w.clear(self.tiling.tile_m, vectors, lambda r, n: partial[r, n])
            with (
                w.nest([steps, kernel.groups, kernel.group, vectors, tile.height]) as indices,
                w.vector(w.lanes) as lane,
            ):
                step, group, member, half, r = indices
                bits = self._bits(tile, r, step, group, member, half, lane)
                left, right = map(parts.joined, bits)
                total = partial[r, half * w.lanes + lane]
                w.store(total, total + left * right)
        with w.loop(tile.height) as r, w.vector(self.packer.tile_n) as n:
            w.store(tile.sum(r, n), tile.sum(r, n) + partial[r, n])

    def _add_steps(
        self, tile: "_Tile", sums: Callable[..., Any], first: Any, steps: Any, resumes: bool = False
    ) -> None:
        w, packer, (left, right, _) = self.w, self.packer, self.w.kernel.types[0]

        def term(r: Any, step: Any, group: Any, member: Any, half: Any, lane: Any) -> ir.Expr:
            strip, panel = self._bits(tile, r, first + step, group, member, half, lane)
            return packer.decoded(strip, left) * packer.decoded(panel, right)

        def fetch(step: Any) -> None:
            self._prefetch(tile, first + step)

        for height in w.tile_heights(tile.height, self.tiling.tile_m, volume(self.view.rows)):
            shape = height, self.tiling.tile_vectors, steps
            w.multiply_in_memory(shape, term, sums, resumes, fetch)

    def _bits(
        self, tile: "_Tile", r: Any, step: Any, group: Any, member: Any, half: Any, lane: Any
    ) -> tuple[list[ir.Expr], list[ir.Expr]]:
        """The parts of one term's factors."""
        packer, k = self.packer, group * self.w.kernel.group + member
        words = packer.in_panel(tile.panel, step, group, half, lane)
        strip = [x.astype("uint32") for x in packer.in_strip(self.strips, tile.strip, r, step, k)]
        return strip, packer.members(words, member)

    def _prefetch(self, tile: "_Tile", step: Any) -> None:
        """Each strip asks for its share of the same step of the next panel."""
        if self.packed is None or not self.tiling.prefetch:
            return
        steps, *shape = map(int, list(self.packed.ty.shape)[2:])
        lines = math.prod(shape) * FLOAT_BYTES // LINE_BYTES
        share = min(ceil_div(lines, self.tiling.strips), _MOST_PREFETCHES * self.w.kernel.parts)
        here = tirx.address_of(self.packer.in_panel(tile.panel, step, 0, 0, 0)[0])
        for line in range(share):
            ahead = steps * lines + tile.strip * share + line
            self.w.add(prefetch(here, ahead * LINE_BYTES))

    def _outputs(self, tile: "_Tile") -> Iterator[tuple[Any, Any, Place]]:
        """(row, column, place) of those in a tile that exist, in vectors."""
        w, view = self.w, self.view
        corner, column = locate(w, view.columns, tile.left), view.columns[-1]
        for width, _ in tile_widths(w, column, corner[column], self.packer.tile_n):
            with w.loop(tile.height) as r:
                at = self.batch | corner | locate(w, view.rows, tile.top + r)
                for half, lane in w.runs(width, self.packer.tile_n):
                    n = half * self.packer.tile_n + lane
                    yield r, n, at | {column: corner[column] + n}

    def _write_back(self, tile: "_Tile") -> None:
        w, stage = self.w, self.view.stage
        for r, n, place in self._outputs(tile):
            values: dict[ir.Var, ir.Expr] = {}

            def finish(store: tirx.BufferStore, value: ir.Expr, values: Any = values) -> None:
                values[store.buffer] = w.bind(value)
                if store.buffer not in self.epilogue.private:
                    w.add(tirx.BufferStore(store.buffer, values[store.buffer], store.indices))

            start = at_place(without_units(stage, stage.block.init), place)
            is_zero = getattr(start.value, "value", None) == 0
            finish(start, tile.sum(r, n) if is_zero else start.value + tile.sum(r, n))
            for member in self.epilogue.members:
                own = {member.axes[axis]: index for axis, index in place.items()}
                store = at_place(without_units(member.stage, member.stage.block.body), own)
                known = lambda x, values=values: values.get(x.source, x)  # noqa: E731
                finish(store, rewrite(store.value, ir.TensorLoad, known))


@dataclass(frozen=True)
class _Tile:
    sums: Any
    slot: tuple[Any, Any]
    strip: Any
    panel: Panel
    top: Any
    left: Any
    height: Any

    def sum(self, row: Any, column: Any) -> ir.TensorLoad:
        return self.sums[(*self.slot, row, column)]
