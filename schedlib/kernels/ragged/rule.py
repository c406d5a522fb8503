"""The rule for sums whose bounds come from data: what it takes, its knobs and their defaults."""

import math
from functools import reduce
from typing import Any

from tvm import ir, tirx

from schedlib.analysis.dependence import is_ragged, recurs
from schedlib.analysis.edits import sequence, substitute
from schedlib.analysis.effects import may_trap
from schedlib.analysis.ir import bytes_of, ceil_div, dtype_of, find, static, variables
from schedlib.analysis.masks import MaskedSum, is_masked, margin
from schedlib.analysis.nests import Nest, accesses, inside, serial
from schedlib.analysis.polynomials import ONE, Polynomial
from schedlib.analysis.reductions import is_contraction
from schedlib.analysis.stages import Stage
from schedlib.base.errors import DoesNotFit
from schedlib.kernels.ragged.loops import RaggedWriter
from schedlib.schedules.jamming import Layout
from schedlib.schedules.nest_rule import NestRule
from schedlib.schedules.partition import even_part
from schedlib.schedules.rule import Sizes, knob

_BYTES_IN_FLIGHT = 4096  # of rows that have been asked for, and not yet used


class RaggedRows(NestRule):
    mark, writer = "schedlib.ragged", RaggedWriter

    @classmethod
    def may_take(cls, stage: Stage) -> bool:
        """Padded rows are left to the rules with register tiles, and vectors along the sum."""
        bounds = [r for r in stage.reads if "int" in r.dtype and not r.axes & set(stage.reduced)]
        if not is_masked(stage) or not bounds or len(stage.reduced) != 1:
            return False
        rows, (summed,) = {axis for read in bounds for axis in read.axes}, stage.reduced
        is_padded = any(read.axes & rows and read.stride(summed) == 1 for read in stage.reads)
        return not is_padded and not (is_contraction(stage) and len(set(stage.spatial) - rows) > 1)

    @classmethod
    def check(cls, nest: Nest, is_plain: bool) -> None:
        if not is_ragged(nest.body) or recurs(nest):
            raise DoesNotFit("it is no sum whose bounds come from data")

    @classmethod
    def unmasked(cls, nest: Nest) -> Nest:
        """`start[i] ≤ k < end[i]`, as a condition, becomes the bounds of the loop over k."""
        found = MaskedSum.of(nest)
        if found is None or len(found.reduced) != 1:
            return nest
        (loop,), others = found.reduced, []
        starts, ends = [loop.min], [loop.extent]
        for condition in found.conditions:
            room = None if isinstance(condition, tirx.EQ) else margin(condition)
            step = room.stride(loop.loop_var) if room else None
            loads = find(condition, ir.TensorLoad)
            is_safe = not may_trap(condition) and all(map(nest.ranges.is_in_bounds, loads))
            if not (room and step and step.number in (1, -1) and loads and is_safe):
                others.append(condition)
            elif step == ONE:
                starts.append((Polynomial.of(loop.loop_var) - room).expression())
            else:
                ends.append((room + Polynomial.of(loop.loop_var) + ONE).expression())
        if len(others) == len(found.conditions):
            return nest
        first, var = reduce(tirx.max, starts), ir.Var("k", "int64")
        step = substitute(found.step(others), {loop.loop_var: first + var})
        steps = serial(var, reduce(tirx.min, ends) - first, step)
        return found.in_place_of(nest, inside(found.spatial, sequence([found.start, steps])))

    def layout(self, **shared: Any) -> Layout:
        if not self.direction:
            return Layout(vectors=1, **shared)
        ahead = self.distance if self.prefetch else 0
        return Layout(vectors=self.vectors, ahead=ahead, **shared)

    @knob(range(1, 17))
    def vectors(self) -> Sizes:
        """A row is walked once for each tile, so as many as leave a few registers over."""
        neighbours = [1, 2, 4, 8, 12, 16]
        if self.direction and static(self.direction.axis.extent) is None:
            return 4, neighbours
        return even_part(
            ceil_div(self.width, self.lanes), 8 + self.cpu.registers // 32 * 8
        ), neighbours

    @knob(bool)
    def prefetch(self) -> bool:
        """Only rows that are gathered, and from a table that L2 does not hold."""
        gathered = [
            x.source
            for loop in find(self.view.nest.body, tirx.For)
            for x in accesses(loop)
            if find(loop.extent, ir.TensorLoad)
            and loop.loop_var in variables(find(x.indices, ir.TensorLoad))
        ]
        sizes = [
            math.prod(static(n) or 2**16 for n in table.ty.shape) * bytes_of(dtype_of(table))
            for table in gathered
        ]
        return max(sizes, default=0) > self.cpu.chip.l2_bytes

    @knob(range(1, 257))
    def distance(self) -> Sizes:
        tile_bytes = min(self.vectors * self.lanes, self.width) * self.element_bytes
        return min(max(_BYTES_IN_FLIGHT // tile_bytes, 4), 16), [2, 4, 8, 16, 32]
