"""The cycles of a product on a matrix unit, and the blocks with which it ends first.

The rates are those of one core of an Emerald Rapids Xeon, whose tiles come from L2.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product

from schedlib.analysis.ir import ceil_div
from schedlib.analysis.stages import guessed_volume
from schedlib.intrinsics.micro_kernels.amx import SIDE
from schedlib.intrinsics.micro_kernels.kernel import MicroKernel
from schedlib.kernels.whole_tiles.match import Product
from schedlib.schedules.partition import Partition, even_part, parts
from schedlib.target.cpu import FLOAT_BYTES, Cpu

_TILE_CYCLES = 24  # to load a register, or to store one. A product hides behind its load.
_SET_UP_CYCLES = 800  # for each task: three configurations, and its scratch
_SCALING_CYCLES = 40  # for each register of sums, after each block of 4-bit weights
_UNPACKING_CYCLES = 12  # for each line of a panel that is worked out, and not just copied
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

    @cached_property
    def rows(self) -> int:
        return guessed_volume(self.view.rows)

    @cached_property
    def strips(self) -> int:
        return ceil_div(self.rows, self.tile_m)

    @cached_property
    def panels(self) -> int:
        *outer, last = self.view.columns
        return guessed_volume(outer) * ceil_div(last.guessed_size, self.tile_n)

    @cached_property
    def inner(self) -> int:
        return guessed_volume(self.view.depth[1:])

    @cached_property
    def steps(self) -> int:
        return ceil_div(guessed_volume(self.view.depth), self.kernel.step_depth)

    def block_depth(self, at_most: int) -> int:
        """In steps of the first summed axis. Each block but the last is whole steps of the unit."""
        first, step = self.view.depth[0], self.kernel.step_depth
        unit = step // math.gcd(step, self.inner)
        units = max(at_most // self.inner // unit, 1)
        if not first.is_static:
            return units * unit
        return min(even_part(ceil_div(first.size, unit), units) * unit, first.size)

    def best(self, threads: int) -> tuple[Blocks, float]:
        costs = {blocks: self.cycles(blocks, threads) for blocks in self._options(threads)}
        return min(costs.items(), key=lambda item: item[1])

    def cycles(self, blocks: Blocks, threads: int) -> float:
        """Of the busiest thread."""
        chip, kernel = self.cpu.chip, self.kernel
        cut = Partition(
            [guessed_volume(self.view.batch), self.panels, self.strips],
            [1, blocks.panels, blocks.strips],
        )
        # Weights that stay in L2 from one task to the next come from further only once.
        is_resident = blocks.panels * self.panel_bytes <= _WEIGHTS_SHARE * chip.l2_bytes
        fetches = 1 / min(cut.counts[2], cut.rounds(threads)) if is_resident else 1
        panel = fetches * self.panel_bytes / chip.cache_bandwidth
        panel += 0 if self.is_packed_ahead else self._panel_packing
        strip = (
            self.tile_m * self.steps * (2 + 4 * (self.view.types[0] == "float32") * kernel.parts)
        )
        strip += self.tile_m * self.inner_runs * 2
        tile = self._tile_cycles(ceil_div(self.view.depth[0].guessed_size, blocks.depth))

        def task(_: int, panels: int, strips: int) -> float:
            # Each panel writes a line or two of each row, and TLBs hold only so many rows.
            scatter = 1 + strips / 100
            return _SET_UP_CYCLES + strips * strip + panels * (panel + strips * tile * scatter)

        return cut.busiest(threads, task)

    @cached_property
    def inner_runs(self) -> int:
        """The runs of neighbours that a row is packed from."""
        return guessed_volume(self.view.depth[:-1])

    @cached_property
    def panel_bytes(self) -> int:
        return self.tile_n * self.steps * self._step_bytes

    @property
    def _step_bytes(self) -> int:
        """Of one row or column."""
        return self.kernel.groups * FLOAT_BYTES * self.kernel.parts

    @property
    def _panel_packing(self) -> float:
        is_copy = self.view.types[1] != "float32" and not self.view.nibbles
        lines = self.panel_bytes / (SIDE * FLOAT_BYTES)
        if not self.view.has_columns_side_by_side:
            return lines * SIDE * self.cpu.chip.transpose_cycles * (2 if is_copy else 8)
        return lines * (self.kernel.group if is_copy else _UNPACKING_CYCLES)

    def _tile_cycles(self, blocks: int) -> float:
        rows = self.rows / self.strips  # A short last strip takes a lower tile.
        down, across = ceil_div(math.ceil(rows), SIDE), self.tile_n // SIDE
        products = down * across * (self.kernel.cost or 1)
        step = max(products, (down + across) * self.kernel.parts) * _TILE_CYCLES
        step += down * across * _SCALING_CYCLES * bool(self.view.nibbles)
        return self.steps * step + (2 * blocks - 1) * down * across * _TILE_CYCLES + rows * across

    def _options(self, threads: int) -> Iterator[Blocks]:
        l2_bytes, heights = self.cpu.chip.l2_bytes, parts(self.strips)
        heights = sorted({min(n, _MOST_STRIPS) for n in [*heights, 2, 4, 8] if n <= self.strips})
        open_rows = [axis for axis in self.view.rows if not axis.is_static]
        if open_rows and self.strips <= _MOST_STRIPS:
            # Halves of a guessed length may be one full task and one empty one.
            has_other_tasks = guessed_volume(self.view.batch) * self.panels >= threads
            heights = [_MOST_STRIPS // 2 if has_other_tasks else 1]
        for strips, panels in product(heights, parts(self.panels)):
            steps = l2_bytes * _STRIPS_SHARE / (strips * self.tile_m * self._step_bytes)
            depth = self.block_depth(int(steps) * self.kernel.step_depth)
            first = self.view.depth[0]
            waiting = strips * panels * self.tile_m * self.tile_n * FLOAT_BYTES
            waits = not first.is_static or depth < first.size
            if not waits or waiting <= l2_bytes * _SUMS_SHARE or panels == 1:
                yield Blocks(strips, panels, depth)
