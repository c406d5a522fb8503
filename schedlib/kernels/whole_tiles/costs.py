"""The cycles of a product on a matrix unit, and the blocks with which it ends first.

The rates are those of one core of an Emerald Rapids Xeon, whose tiles come from L2.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

from schedlib.analysis.ir import ceil_div
from schedlib.analysis.stages import guessed_volume
from schedlib.intrinsics.micro_kernels import MICRO_KERNELS
from schedlib.intrinsics.micro_kernels.amx import SIDE
from schedlib.intrinsics.micro_kernels.kernel import MicroKernel
from schedlib.kernels.whole_tiles.match import Product
from schedlib.kernels.whole_tiles.window import Window
from schedlib.schedules.partition import Partition, even_part, parts
from schedlib.target.cpu import FLOAT_BYTES, Cpu

_TILE_CYCLES = 24  # to load a register, or to store one. A product hides behind its loads.
_PRODUCT_CYCLES = 20
_SET_UP_CYCLES = 800  # for each task: three configurations, and its scratch
# The rest are counts of instructions, and have not been fitted.
_SCALING_CYCLES = 40  # for each register of sums, after each block of 4-bit weights
_COPY_CYCLES, _PART_CYCLES, _UNPACKING_CYCLES = 2, 5, 12  # for each line that is packed
_STRIPS_SHARE, _SUMS_SHARE, _WEIGHTS_SHARE = 0.3, 0.25, 0.4  # of L2
_MOST_STRIPS = 16


@dataclass(frozen=True)
class Blocks:
    strips: int
    panels: int
    depth: int  # steps of the first summed axis


@dataclass(frozen=True)
class UnitModel:
    view: Product
    cpu: Cpu
    kernel: MicroKernel
    tile_m: int
    tile_n: int
    is_packed_ahead: bool
    window: Window | None  # if its strips slide

    @classmethod
    def best_of(
        cls,
        view: Product,
        cpu: Cpu,
        kernel: MicroKernel,
        is_packed_ahead: bool,
        tile: tuple[int, int] | None = None,
        may_slide: bool = True,
    ) -> "UnitModel":
        copied = cls(view, cpu, kernel, *(tile or best_tile(view)), is_packed_ahead, None)
        if not (may_slide and view.window) or view.depth[-1].size % kernel.step_depth:
            return copied
        models = copied, replace(copied, window=view.window)
        return min(models, key=lambda model: model.best(cpu.cores)[1])

    @cached_property
    def rows(self) -> int:
        if not self.window:
            return guessed_volume(self.view.rows)
        padded = (axis.guessed_size + self.window.reaches.get(axis, 0) for axis in self.view.rows)
        return math.prod(padded) - self.window.halo

    @cached_property
    def strips(self) -> int:
        return ceil_div(self.rows, self.tile_m)

    @cached_property
    def panels(self) -> int:
        *outer, last = self.view.columns
        return guessed_volume(outer) * ceil_div(last.guessed_size, self.tile_n)

    @cached_property
    def steps(self) -> int:
        return ceil_div(guessed_volume(self.view.depth), self.kernel.step_depth)

    @cached_property
    def panel_bytes(self) -> int:
        return self.tile_n * self.steps * self._step_bytes

    def block_depth(self, at_most: int) -> int:
        """In steps of the first summed axis. Each block but the last is whole steps of the unit."""
        first, step = self.view.depth[0], self.kernel.step_depth
        unit = step // math.gcd(step, self.view.inner)
        units = max(at_most // self.view.inner // unit, 1)
        if not first.is_static:
            return units * unit
        return min(even_part(ceil_div(first.size, unit), units) * unit, first.size)

    def best(self, threads: int) -> tuple[Blocks, float]:
        """With the cycles of the busiest thread."""
        costs = ((blocks, self._cycles(blocks, threads)) for blocks in self._options(threads))
        return min(costs, key=lambda item: item[1])

    def _options(self, threads: int) -> Iterator[Blocks]:
        view, l2_bytes, first = self.view, self.cpu.chip.l2_bytes, self.view.depth[0]
        most = _MOST_STRIPS + (4 * self.window.halo // self.tile_m if self.window else 0)
        heights = sorted({min(n, most, self.strips) for n in [*parts(self.strips), 2, 4, 8]})
        if self.strips <= _MOST_STRIPS and not all(axis.is_static for axis in view.rows):
            # Halves of a guessed length may be one full task and one empty one.
            has_other_tasks = guessed_volume(view.batch) * self.panels >= threads
            heights = [_MOST_STRIPS // 2 if has_other_tasks else 1]
        for strips, panels in product(heights, parts(self.panels)):
            if self.window:
                size = self._pixels(strips) * self._step_bytes
                if size <= l2_bytes * _STRIPS_SHARE or strips == heights[0]:
                    yield Blocks(strips, panels, first.size)
                continue
            steps = l2_bytes * _STRIPS_SHARE / (strips * self.tile_m * self._step_bytes)
            depth = self.block_depth(int(steps) * self.kernel.step_depth)
            waiting = strips * panels * self.tile_m * self.tile_n * FLOAT_BYTES
            waits = not first.is_static or depth < first.size
            if not waits or waiting <= l2_bytes * _SUMS_SHARE or panels == 1:
                yield Blocks(strips, panels, depth)

    def _cycles(self, blocks: Blocks, threads: int) -> float:
        chip, grid = self.cpu.chip, [guessed_volume(self.view.batch), self.panels, self.strips]
        cut = Partition(grid, [1, blocks.panels, blocks.strips])
        # Weights that stay in L2 from one task to the next come from further only once.
        is_resident = blocks.panels * self.panel_bytes <= _WEIGHTS_SHARE * chip.l2_bytes
        fetches = 1 / min(cut.counts[2], cut.rounds(threads)) if is_resident else 1
        panel = fetches * self.panel_bytes / chip.cache_bandwidth
        panel += 0 if self.is_packed_ahead else self._panel_packing
        tile = self._tile_cycles(ceil_div(self.view.depth[0].guessed_size, blocks.depth))

        def task(_: int, panels: int, strips: int) -> float:
            return _SET_UP_CYCLES + self._strips_packing(strips) + panels * (panel + strips * tile)

        return cut.busiest(threads, task)

    def _tile_cycles(self, blocks: int) -> float:
        down = ceil_div(self.rows, SIDE) / self.strips  # A short last strip takes a lower tile.
        across = self.tile_n // SIDE
        products = down * across * (self.kernel.cost or 1) * _PRODUCT_CYCLES
        step = max(products, (down + across) * self.kernel.parts * _TILE_CYCLES)
        step += down * across * _SCALING_CYCLES * bool(self.view.nibbles)
        return self.steps * step + down * across * ((2 * blocks - 1) * _TILE_CYCLES + SIDE)

    def _strips_packing(self, strips: int) -> float:
        is_split = self.view.types[0] == "float32"
        line = (_PART_CYCLES if is_split else _COPY_CYCLES) * self.kernel.parts
        if self.window:
            return self._pixels(strips) * line
        # A run of the depth that is shorter than a step still takes a whole vector's time.
        runs = guessed_volume(self.view.depth[: -2 if self.view.has_short_runs else -1])
        return strips * self.tile_m * max(self.steps, runs) * line

    def _pixels(self, strips: int) -> int:
        """In sliding strips, counted once for each step of their channels."""
        assert self.window is not None
        pieces = self.view.depth[-1].size // self.kernel.step_depth
        return (strips * self.tile_m + self.window.halo) * pieces

    @property
    def _panel_packing(self) -> float:
        is_copy = self.view.types[1] != "float32" and not self.view.nibbles
        line: float = self.kernel.group if is_copy else _UNPACKING_CYCLES
        if not self.view.has_columns_side_by_side:
            line = SIDE * (1.5 if is_copy else _UNPACKING_CYCLES / 2)
        return line * self.panel_bytes / (SIDE * FLOAT_BYTES)

    @property
    def _step_bytes(self) -> int:
        """Of one row or column."""
        return self.kernel.groups * FLOAT_BYTES * self.kernel.parts


def best_tile(view: Product) -> tuple[int, int]:
    rows, columns = guessed_volume(view.rows), view.columns[-1].guessed_size
    return SIDE * (1 + (rows > SIDE)), SIDE * (1 + (columns > SIDE))


def unit_for(view: Product, cpu: Cpu, count: int) -> MicroKernel | None:
    """A float32 comes in `count` parts."""
    types, count = view.types, count if view.types[0] == "float32" else 1
    if types[0] == "float32" and count == 1:
        types = ("bfloat16", "bfloat16", types[2])
    units = (k for k in MICRO_KERNELS.values() if k.is_matrix_unit and k.runs_on(cpu))
    return next((k for k in units if types in k.types and k.parts == count), None)
