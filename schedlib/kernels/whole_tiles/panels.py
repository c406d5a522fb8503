"""A product's columns, packed so that each tile register loads one kilobyte in a row."""

import math
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from schedlib.analysis.packed_words import fields_in_a_word
from schedlib.kernels.whole_tiles.bits import encoded, width_of
from schedlib.kernels.whole_tiles.match import Product
from schedlib.kernels.whole_tiles.places import (
    Place,
    at_place,
    extents_of,
    locate,
    tile_widths,
    unflattened,
)
from schedlib.kernels.whole_tiles.tiling import WholeTiling
from schedlib.schedules.writing import Writer, wide


def panel_shape(w: Writer, view: Product, tiling: WholeTiling, count: int) -> list[int]:
    """For so many of the first summed axis."""
    steps, kernel = view.steps(count, w.kernel.step_depth), w.kernel
    return [steps, kernel.parts, tiling.tile_vectors, kernel.groups, w.lanes]


@dataclass(frozen=True)
class Panel:
    """[step, part, half, group, column]: a word for each group, and zeros past the edges."""

    w: Writer
    view: Product
    tiling: WholeTiling
    buffer: Any
    leading: tuple[Any, ...] = ()  # its indices among the panels that were packed ahead of time
    first_step: Any = 0

    def words(self, step: Any, group: Any, half: Any, lane: Any) -> list[Any]:
        """One for each part."""
        return [
            self.buffer[(*self.leading, self.first_step + step, part, half, group, lane)]
            for part in range(self.w.kernel.parts)
        ]

    def pack(self, batch: Place, left: Any, start: Any, count: Any) -> None:
        """The columns from `left`. `start` and `count` are of the first summed axis."""
        w, view, group = self.w, self.view, self.w.kernel.group
        depth, steps = w.name(wide(count * view.inner)), view.steps(count, w.kernel.step_depth)
        at, column = batch | locate(w, extents_of(view.columns), left), view.columns[-1]

        def copy(g: Any, half: Any, lane: Any, is_whole: bool = True) -> None:
            words = [tirx.const(0, "uint32")] * w.kernel.parts
            for member in range(group if is_whole else group - 1):
                k = g * group + member
                place = unflattened(
                    extents_of(view.depth), k if is_whole else tirx.min(k, depth - 1)
                )
                place[view.depth[0]] += start
                place[column] = at[column] + half * w.lanes + lane
                for part, bits in enumerate(encoded(w, at_place(view.right, at | place))):
                    bits = bits if is_whole else tirx.Select(k < depth, bits, bits * 0)
                    words[part] |= bits << tirx.const(member * width_of(w.kernel), "uint32")
            elements = self.words(g // w.kernel.groups, g % w.kernel.groups, half, lane)
            for element, word in zip(elements, words, strict=True):
                w.store(element, word)

        for width, is_edge in tile_widths(w, column, at[column], self.tiling.tile_n):
            if is_edge or not view.is_whole_steps(w.kernel.step_depth):
                self._clear(0 if is_edge else steps - 1, steps)
            if view.has_columns_side_by_side:
                with w.nest([depth // group // self._run, self._run], unroll_last=True) as (g, i):
                    for half, lane in w.runs(width, w.lanes):
                        copy(g * self._run + i, half, lane)
            else:
                with w.nest([width, depth // group]) as (n, g):
                    copy(g, n // w.lanes, n % w.lanes)
            if not view.is_whole_steps(group):
                with w.when(depth % group > 0), w.loop(width) as n:
                    copy(depth // group, n // w.lanes, n % w.lanes, is_whole=False)

    @property
    def _run(self) -> int:
        """Groups from one word are unpacked together, so that each shift is a constant."""
        group, fields = self.w.kernel.group, fields_in_a_word(self.view.stage)
        return max(math.gcd(self.view.inner, fields) // group, 1)

    def _clear(self, start: Any, end: Any) -> None:
        w = self.w
        sizes = end - start, self.tiling.tile_vectors, w.kernel.groups
        with w.nest(sizes) as (step, half, group), w.vector(w.lanes) as lane:
            for word in self.words(start + step, group, half, lane):
                w.store(word, 0)
