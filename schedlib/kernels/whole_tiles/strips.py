"""A task's rows, packed so that each tile register loads one kilobyte in a row."""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from tvm import tirx

from schedlib.analysis.ir import ceil_div, static
from schedlib.kernels.whole_tiles.bits import encoded, width_of
from schedlib.kernels.whole_tiles.match import Product
from schedlib.kernels.whole_tiles.places import (
    Place,
    at_place,
    extents_of,
    flattened,
    locate,
    share,
    unflattened,
    volume,
)
from schedlib.kernels.whole_tiles.tiling import WholeTiling
from schedlib.schedules.writing import Writer, wide


class Strips:
    """[strip, step, part, row, k in the step], with zeros past the depth."""

    def __init__(self, w: Writer, view: Product, tiling: WholeTiling):
        self.w, self.view, self.tiling, self.step = w, view, tiling, w.kernel.step_depth
        self.extents = extents_of(view.rows)
        self.rows = volume(view.rows)

    def allocate(self) -> None:
        self.buffer = self.w.scratch("strips", *self._shape, dtype=f"uint{width_of(self.w.kernel)}")

    def each(self, top: Any, rows: Any) -> Iterator[tuple[Any, Any, Any]]:
        """(strip, its first row, its height)"""
        with self.w.loop(ceil_div(rows, self.tiling.tile_m)) as strip:
            corner = top + strip * self.tiling.tile_m
            yield strip, corner, share(self.w, self.rows, corner, self.tiling.tile_m)

    def output_at(self, row: Any) -> Iterator[Place]:
        yield locate(self.w, self.extents, row)

    def elements(self, strip: Any, row: Any, step: Any, k: Any) -> list[Any]:
        """Each part of the one that is `k` past the start of a step."""
        piece, k = (step, k) if self._piece == self.step else (0, step * self.step + k)
        return [self.buffer[strip, piece, part, row, k] for part in range(self.w.kernel.parts)]

    def pack(self, batch: Place, top: Any, rows: Any, start: Any, count: Any) -> None:
        """`start` and `count` are of the first summed axis."""
        w, view = self.w, self.view
        for strip, corner, height in self.each(top, rows):
            with w.loop(height) as r:
                at = batch | locate(w, self.extents, corner + r)
                if not view.is_whole_steps(self.step):
                    with w.vector(self.step) as k:
                        for element in self.elements(strip, r, view.steps(count, self.step) - 1, k):
                            w.store(element, 0)
                for step, k, place in self._runs(count):
                    place[view.depth[0]] += start
                    self._store(self.elements(strip, r, step, k), at | place)

    def _runs(self, count: Any) -> Iterator[tuple[Any, Any, Place]]:
        """(step, k, place) for a row's depth, in vectors along its last axis."""
        w, (*outer, last) = self.w, self.view.depth
        if not outer:
            for step, k in w.runs(count, self.step):
                yield step, k, {last: step * self.step + k}
            return
        taps, is_short = {**extents_of(outer), outer[0]: count}, self.view.has_short_runs
        is_unrolled = is_short and static(wide(taps[outer[-1]])) is not None
        with w.nest([*taps.values()], unroll_last=is_unrolled) as indices:
            place = dict(zip(outer, indices, strict=True))
            run = flattened(taps, place)
            if is_short:
                with w.loop(last.size, tirx.ForKind.UNROLLED) as k:
                    yield 0, run * last.size + k, place | {last: k}
                return
            steps, rest = divmod(last.size, self.step)
            for step, k in w.runs(last.size, self.step):
                packed = (step, run * last.size + k) if rest else (run * steps + step, k)
                yield *packed, place | {last: step * self.step + k}

    def _store(self, elements: list[Any], place: Place) -> None:
        bits = encoded(self.w, at_place(self.view.left, place))
        for element, part in zip(elements, bits, strict=True):
            self.w.store(element, part)

    @cached_property
    def _piece(self) -> int:
        """Runs that would straddle two steps go in whole rows, an odd number of lines apart."""
        *outer, last = self.view.depth
        steps = self.view.steps(self.tiling.block_depth, self.step)
        return (steps | 1) * self.step if outer and last.size % self.step else self.step

    @property
    def _shape(self) -> list[int]:
        tiling, piece = self.tiling, self._piece
        pieces = self.view.steps(tiling.block_depth, piece)
        return [tiling.strips, pieces, self.w.kernel.parts, tiling.tile_m, piece]


class SlidingStrips(Strips):
    """[step of the channels, part, pixel, channel], for a convolution with no stride.

    Each pixel is packed once, and a tap's strip just starts further on. For that, rows are counted
    through the padded image. Those that fall on its border are computed, and dropped.
    """

    def __init__(self, w: Writer, view: Product, tiling: WholeTiling):
        super().__init__(w, view, tiling)
        assert view.window is not None
        self.window, self.channel = view.window, view.depth[-1]
        self.extents = self.window.padded
        self.rows = math.prod(self.extents.values()) - self.window.halo

    def output_at(self, row: Any) -> Iterator[Place]:
        place = locate(self.w, self.extents, row)
        bordered = [axis for axis in self.view.rows[1:] if axis in self.window.reaches]
        tests = [place[axis] < axis.size for axis in bordered]
        for _ in self.w.only_if(tirx.all(*tests) if tests else True):
            yield place

    def elements(self, strip: Any, row: Any, step: Any, k: Any) -> list[Any]:
        tap, piece = step // self._pieces, step % self._pieces
        further = self.window.offset(unflattened(extents_of(self.view.depth[:-1]), tap))
        return self._at(piece, strip * self.tiling.tile_m + row + further, k)

    def pack(self, batch: Place, top: Any, rows: Any, start: Any, count: Any) -> None:
        w, first_tap = self.w, dict.fromkeys(self.view.depth[:-1], 0)
        with w.loop(rows + self.window.halo) as pixel:
            at = batch | first_tap | locate(w, self.extents, top + pixel)
            for piece, k in w.runs(self.channel.size, self.step):
                self._store(self._at(piece, pixel, k), at | {self.channel: piece * self.step + k})

    def _at(self, piece: Any, pixel: Any, k: Any) -> list[Any]:
        return [self.buffer[piece, part, pixel, k] for part in range(self.w.kernel.parts)]

    @property
    def _pieces(self) -> int:
        return self.channel.size // self.step

    @property
    def _shape(self) -> list[int]:
        pixels = self.tiling.strips * self.tiling.tile_m + self.window.halo
        # An odd count keeps one pixel's lines out of one set of the cache.
        return [self._pieces, self.w.kernel.parts, pixels | 1, self.step]
