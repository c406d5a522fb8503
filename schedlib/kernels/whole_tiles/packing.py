"""How a matrix unit's operands lie in memory. Each tile register loads one kilobyte in a row.

    strips[strip, step, part, row, k in the step]       bytes, or bfloat16 as its bits
    panels[panel, step, part, half, group, column]      words, each one group of the depth

Whatever lies past the depth is zero on both sides.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any

from tvm import ir, tirx

from schedlib.analysis.edits import substitute
from schedlib.analysis.ir import ceil_div, dtype_of, op_name, static
from schedlib.analysis.packed_words import fields_in_a_word
from schedlib.analysis.stages import Axis
from schedlib.intrinsics.micro_kernels import parts
from schedlib.intrinsics.micro_kernels.kernel import MicroKernel
from schedlib.kernels.whole_tiles.match import SHORT_RUN, Product
from schedlib.schedules.writing import Writer, wide

Place = dict[Axis, Any]
Panel = tuple[Any, list[Any], Any]  # (buffer, its leading indices, the first step)


@dataclass(frozen=True)
class Packer:
    w: Writer
    view: Product
    tile_m: int
    tile_n: int
    block: int  # steps of the first summed axis that are packed at a time

    @property
    def kernel(self) -> MicroKernel:
        return self.w.kernel

    @cached_property
    def inner(self) -> int:
        """The depth of one step of the first summed axis."""
        return math.prod(axis.size for axis in self.view.depth[1:])

    def steps(self, count: Any) -> Any:
        """Of the micro-kernel, for so many of the first summed axis."""
        return ceil_div(count * self.inner, self.kernel.step_depth)

    # Strips.

    @cached_property
    def _piece(self) -> int:
        """Runs that would straddle two steps go in whole rows, an odd number of lines apart."""
        step, depth = self.kernel.step_depth, self.view.depth
        is_aligned = len(depth) == 1 or depth[-1].size % step == 0
        return step if is_aligned else (self.steps(self.block) | 1) * step

    def new_strips(self, count: int) -> Any:
        pieces = ceil_div(self.block * self.inner, self._piece)
        shape = count, pieces, self.kernel.parts, self.tile_m, self._piece
        return self.w.scratch("strips", *shape, dtype=f"uint{self._bits}")

    def in_strip(self, strips: Any, strip: Any, row: Any, step: Any, k: Any) -> list[Any]:
        """Each part of an element, `k` past the start of a step."""
        is_tiled = self._piece == self.kernel.step_depth
        piece, k = (step, k) if is_tiled else (0, step * self.kernel.step_depth + k)
        return [strips[strip, piece, part, row, k] for part in range(self.kernel.parts)]

    def pack_row(
        self, strips: Any, strip: Any, row: Any, at: Place, start: Any, count: Any
    ) -> None:
        w, (first, *rest), size = self.w, self.view.depth, self.kernel.step_depth

        def copy(step: Any, k: Any, indices: Sequence[Any]) -> None:
            place = at | dict(zip(self.view.depth, [start + indices[0], *indices[1:]], strict=True))
            elements = self.in_strip(strips, strip, row, step, k)
            for element, bits in zip(elements, self._encoded(self.view.left, place), strict=True):
                w.store(element, bits)

        if not first.is_static or first.size * self.inner % size:
            last = self.steps(count) - 1
            with w.vector(size) as k:
                for element in self.in_strip(strips, strip, row, last, k):
                    w.store(element, 0)
        if not rest:
            for step, k in w.runs(count, size):
                copy(step, k, [step * size + k])
            return
        *taps, run = [count, *(axis.size for axis in rest)]
        is_short = run < SHORT_RUN
        with w.nest(taps, unroll_last=is_short and static(wide(taps[-1])) is not None) as tap:
            runs = reduce(
                lambda flat, pair: flat * pair[0] + pair[1], zip(taps, tap, strict=True), 0
            )
            if is_short:
                with w.loop(run, tirx.ForKind.UNROLLED) as k:
                    copy(0, runs * run + k, [*tap, k])
                return
            for step, k in w.runs(run, size):
                place = (step, runs * run + k) if run % size else (runs * (run // size) + step, k)
                copy(*place, [*tap, step * size + k])

    # Panels.

    def panel_shape(self, count: int) -> list[int]:
        halves = self.tile_n // self.w.lanes
        return [self.steps(count), self.kernel.parts, halves, self.kernel.groups, self.w.lanes]

    def in_panel(self, panel: Panel, step: Any, group: Any, half: Any, lane: Any) -> list[Any]:
        """Each part's word."""
        buffer, leading, first = panel
        return [
            buffer[(*leading, first + step, part, half, group, lane)]
            for part in range(self.kernel.parts)
        ]

    def pack_panel(self, panel: Panel, at: Place, left: Any, start: Any, count: Any) -> None:
        """Of the columns from `left`."""
        w, view, group, groups = self.w, self.view, self.kernel.group, self.kernel.groups
        depth, first = w.name(wide(count * self.inner)), view.depth[0]
        at = at | locate(w, view.columns, left)
        column, corner = view.columns[-1], at[view.columns[-1]]

        def copy(g: Any, half: Any, lane: Any, members: int | None) -> None:
            """With no `members`, as many as the depth still has."""
            words = [tirx.const(0, "uint32")] * self.kernel.parts
            for member in range(members or group - 1):
                k = g * group + member
                place = at | {column: corner + half * w.lanes + lane}
                place |= _unflattened(view.depth, k if members else tirx.min(k, depth - 1))
                place[first] += start
                for part, bits in enumerate(self._encoded(view.right, place)):
                    bits = bits if members else tirx.Select(k < depth, bits, bits * 0)
                    words[part] |= bits << tirx.const(member * self._bits, "uint32")
            elements = self.in_panel(panel, g // groups, g % groups, half, lane)
            for element, word in zip(elements, words, strict=True):
                w.store(element, word)

        is_deep_enough = first.is_static and first.size * self.inner % self.kernel.step_depth == 0
        for width, is_edge in tile_widths(w, column, corner, self.tile_n):
            if is_edge or not is_deep_enough:
                self._clear(panel, 0 if is_edge else self.steps(count) - 1, self.steps(count))
            if not view.has_columns_side_by_side:
                with w.loop(width) as n, w.loop(depth // group) as g:
                    copy(g, n // w.lanes, n % w.lanes, group)
            else:
                # Weights that share a word are unpacked together, so that each shift is a constant.
                fields = max(fields_in_a_word(view.stage), group)
                together = 1 if math.gcd(self.inner, fields) < fields else fields // group
                with w.nest([depth // group // together, together], unroll_last=True) as (g, i):
                    for half, lane in w.runs(width, w.lanes):
                        copy(g * together + i, half, lane, group)
            if not first.is_static or first.size * self.inner % group:
                with w.when(depth % group > 0), w.loop(width) as n:
                    copy(depth // group, n // w.lanes, n % w.lanes, None)

    def _clear(self, panel: Panel, start: Any, end: Any) -> None:
        w = self.w
        sizes = end - start, self.tile_n // w.lanes, self.kernel.groups
        with w.nest(sizes) as (step, half, group), w.vector(w.lanes) as lane:
            for element in self.in_panel(panel, start + step, group, half, lane):
                w.store(element, 0)

    # Elements.

    @property
    def _bits(self) -> int:
        return 32 // self.kernel.group

    def _encoded(self, factor: ir.Expr, place: Place) -> list[ir.Expr]:
        """Each part's bits, in a uint32."""
        value, dtype = at_place(factor, place), dtype_of(factor)
        if "int" in dtype:
            return [(value.astype("int32") & 0xFF).astype("uint32")]
        if dtype == "bfloat16" and self.kernel.parts == 1:
            return [_bits_of(value).astype("uint32")]
        return parts.split(value.astype("float32"), self.kernel.parts, self.w.bind)

    def members(self, words: Sequence[ir.Expr], member: Any) -> list[ir.Expr]:
        """One step's bits, from each of a group's words."""
        shift, mask = (member * self._bits).astype("uint32"), 2**self._bits - 1
        return [word >> shift & tirx.const(mask, "uint32") for word in words]

    def decoded(self, bits: Sequence[ir.Expr], dtype: str) -> ir.Expr:
        if "float" in dtype:
            return parts.total_of(bits)
        byte = bits[0].astype("int32")
        return (byte ^ 128) - 128 if dtype == "int8" else byte


def at_place(expr: Any, place: Place) -> Any:
    return substitute(expr, {a.var: wide(i).astype(dtype_of(a.var)) for a, i in place.items()})


def volume(axes: Sequence[Axis]) -> Any:
    """A number if it can be."""
    return math.prod(axis.size if axis.is_static else wide(axis.extent) for axis in axes)


def locate(w: Writer, axes: Sequence[Axis], flat: Any) -> Place:
    """TVM puts constant quotients together again, and cannot bound any others."""
    place = _unflattened(axes, flat)
    is_static = all(axis.is_static for axis in axes[1:])
    return place if is_static else {axis: w.name(index) for axis, index in place.items()}


def tile_widths(w: Writer, column: Axis, corner: Any, tile_n: int) -> Iterator[tuple[Any, bool]]:
    """A case for a whole tile and one for the edge, where each can be: (width, is the edge)."""
    room = wide(column.extent) - corner
    rest = column.size % tile_n if column.is_static else room
    if not column.is_static or column.size >= tile_n:
        with w.when(room >= tile_n) if not column.is_static or rest else nullcontext():
            yield tile_n, False
    if not column.is_static or rest:
        with w.when(room < tile_n):
            yield rest, True


def _bits_of(value: ir.Expr) -> ir.Expr:
    """Taken where they are loaded, since a bfloat16 that is chosen would be rounded again."""
    if op_name(value) != "if_then_else":
        return tirx.reinterpret("uint16", value)
    condition, *sides = value.args
    return tirx.if_then_else(condition, *map(_bits_of, sides))


def _unflattened(axes: Sequence[Axis], flat: Any) -> Place:
    place = {}
    for axis in reversed(axes[1:]):
        flat, place[axis] = flat // wide(axis.extent), flat % wide(axis.extent)
    return place | dict.fromkeys(axes[:1], flat)
