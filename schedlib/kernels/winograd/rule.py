"""The rule for a convolution in Winograd's form, a block of tiles at a time."""

import math
from functools import cached_property
from typing import Any

from schedlib.analysis.ir import ceil_div
from schedlib.analysis.stages import Stage
from schedlib.base.errors import DoesNotFit
from schedlib.intrinsics.micro_kernels.kernel import MicroKernel
from schedlib.kernels.winograd.loops import WinogradTiling, write_winograd
from schedlib.kernels.winograd.match import (
    FEWEST_TILES,
    Winograd,
    fits_in_blocks,
    weights_fit_in_l2,
)
from schedlib.kernels.winograd.transforms import SMALL
from schedlib.schedules.partition import Partition, parts_within
from schedlib.schedules.program import Program
from schedlib.schedules.rule import Sizes, knob, switch
from schedlib.schedules.written import WrittenNest
from schedlib.target.cpu import FLOAT_BYTES, Cpu, cpu_of

_L2_SHARE = 0.25  # for a block's V and M
_WEIGHTS_STRIPS = 0.5  # A block's first pass over the weights takes as long as so many strips.
_COLD_WEIGHTS_STRIPS = 2  # The same, if they come from beyond L2.
_TILES_TO_HIDE_WEIGHTS = 64  # With so many, multiplying takes longer than fetching those.
_TRANSFORM_CHANNELS = 12  # Making V takes as long as the products of so many output channels.


class WinogradBlocks(WrittenNest[Winograd]):
    mark, tiling_type = "schedlib.winograd", WinogradTiling
    read, write = staticmethod(Winograd.of), staticmethod(write_winograd)

    @classmethod
    def match(cls, program: Program, stage: Stage) -> Winograd:
        view = super().match(program, stage)
        cpu = cpu_of(program.target)
        if view.transform is SMALL and not (
            fits_in_blocks(view.shape, view.ins, cpu) or _gives_each_thread_a_panel(view, cpu)
        ):
            raise DoesNotFit("it has too few tiles and whole vectors of channels for the threads")
        return view

    def can_use(self, kernel: MicroKernel) -> bool:
        """The weights are read as the form left them."""
        return ("float32",) * 3 in kernel.types and kernel.group == 1 and not kernel.packed_as

    def tiling(self, **shared: Any) -> WinogradTiling:
        tiles = ceil_div(min(self.block_tiles, self.view.tiles), self.tile_m) * self.tile_m
        return WinogradTiling(
            tile_m=self.tile_m,
            block_tiles=tiles,
            blocks_across=self.blocks_across,
            shares=self._shares(ceil_div(self.view.tiles, tiles)),
            prefetch_weights=not self.are_weights_small and self.prefetch,
            prefetch_pixels=self.is_image_large and self.prefetch,
            **shared,
        )

    prefetch = switch(0.3)

    @knob(range(1, 65))
    def tile_m(self) -> Sizes:
        """The last strip is filled up, which counts where there are few."""
        tallest, heights = self.tallest_tile
        if self.kernel.shapes or (self.view.transform is SMALL and self.are_weights_small):
            return tallest, heights
        options = range(tallest, (tallest + 1) // 2, -1) or [tallest]
        return min(options, key=lambda m: ceil_div(self.view.tiles, m) * (m + 1)), heights

    @knob(int)
    def block_tiles(self) -> Sizes:
        """As many strips as fit, in equal shares for the threads."""
        view, chip, threads = self.view, self.cpu.chip, self.cpu.cores
        tile_bytes = view.transform.places * (view.ins + self.channels // self.blocks_across)
        fitting = int(chip.l2_bytes * _L2_SHARE) // (tile_bytes * FLOAT_BYTES)
        most = max(fitting, FEWEST_TILES if self.are_weights_small else _TILES_TO_HIDE_WEIGHTS)
        strips = ceil_div(view.tiles, self.tile_m)
        first_pass = _WEIGHTS_STRIPS if self.are_weights_small else _COLD_WEIGHTS_STRIPS

        def time(size: int) -> float:
            shares = self._shares(ceil_div(strips, size))
            transforms = _TRANSFORM_CHANNELS / self.channels
            cut = Partition([shares, strips], [1, size])
            return cut.busiest(threads, lambda _, n: (n + first_pass) / shares + n * transforms)

        best = min(parts_within(strips, ceil_div(most, self.tile_m), threads), key=time)
        return best * self.tile_m, [n * self.tile_m for n in (1, 2, 4, 8)]

    @cached_property
    def are_weights_small(self) -> bool:
        return weights_fit_in_l2(self.view.transform, self.view.ins, self.channels, self.cpu)

    @cached_property
    def is_image_large(self) -> bool:
        size = math.prod(self.view.shape[:3]) * (self.view.ins + self.channels) * FLOAT_BYTES
        return size > self.cpu.chip.l2_bytes * self.cpu.cores

    @cached_property
    def blocks_across(self) -> int:
        """With large weights, M is kept for one panel at a time, so that more tiles fit."""
        panels, rest = divmod(self.channels, self.vectors * self.lanes)
        return 1 if self.are_weights_small or rest else panels

    def _shares(self, blocks: int) -> int:
        """Threads that have no block of tiles to themselves share out the channels."""
        spare = max(self.cpu.cores // blocks, 1)
        return max(n for n in range(1, spare + 1) if self.blocks_across % n == 0)

    @cached_property
    def channels(self) -> int:
        return self.view.shape[3]

    def cycles_per_waking(self) -> float:
        return (
            self.view.transform.places
            * self.view.tiles
            * self.view.ins
            * self.channels
            / self.lanes
        )


def _gives_each_thread_a_panel(view: Winograd, cpu: Cpu) -> bool:
    """Then large weights are shared out, or read by enough tiles to hide the wait for them."""
    panels, rest = divmod(view.shape[3], 4 * cpu.lanes())
    is_large = not weights_fit_in_l2(view.transform, view.ins, view.shape[3], cpu)
    tasks = panels * ceil_div(view.tiles, _TILES_TO_HIDE_WEIGHTS)
    return is_large and not rest and tasks >= cpu.cores
