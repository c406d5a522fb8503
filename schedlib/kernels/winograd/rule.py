"""The rule for a convolution in Winograd's form whose weights are small beside its image."""

from functools import cached_property
from typing import Any

from schedlib.analysis.ir import ceil_div
from schedlib.analysis.stages import Stage
from schedlib.base.errors import DoesNotFit
from schedlib.intrinsics.micro_kernels.kernel import MicroKernel
from schedlib.kernels.winograd.loops import WinogradTiling, write_winograd
from schedlib.kernels.winograd.match import FEWEST_TILES, PLACES, Winograd, fits_in_blocks
from schedlib.schedules.partition import Partition, parts_within
from schedlib.schedules.program import Program
from schedlib.schedules.rule import Sizes, knob
from schedlib.schedules.written import WrittenNest
from schedlib.target.cpu import FLOAT_BYTES, cpu_of

_L2_SHARE = 0.25  # for a block's V and M
_WEIGHTS_STRIPS = 0.5  # A block's first pass over the weights takes as long as so many strips.


class WinogradBlocks(WrittenNest[Winograd]):
    mark, tiling_type = "schedlib.winograd", WinogradTiling
    read, write = staticmethod(Winograd.of), staticmethod(write_winograd)

    @classmethod
    def match(cls, program: Program, stage: Stage) -> Winograd:
        view = super().match(program, stage)
        if not fits_in_blocks(view.shape, view.ins, cpu_of(program.target)):
            raise DoesNotFit("its weights are large, or its tiles few")
        return view

    def can_use(self, kernel: MicroKernel) -> bool:
        """The weights are read as the form left them."""
        return ("float32",) * 3 in kernel.types and kernel.group == 1 and not kernel.packed_as

    def tiling(self, **shared: Any) -> WinogradTiling:
        tiles = ceil_div(min(self.block_tiles, self.view.tiles), self.tile_m) * self.tile_m
        return WinogradTiling(tile_m=self.tile_m, block_tiles=tiles, **shared)

    @knob(int)
    def block_tiles(self) -> Sizes:
        """As many strips as fit, in equal shares for the threads."""
        tile_bytes = PLACES * (self.view.ins + self.channels) * FLOAT_BYTES
        most = max(int(self.cpu.chip.l2_bytes * _L2_SHARE) // tile_bytes, FEWEST_TILES)
        strips, threads = ceil_div(self.view.tiles, self.tile_m), self.cpu.cores

        def time(size: int) -> float:
            return Partition([strips], [size]).busiest(threads, lambda n: n + _WEIGHTS_STRIPS)

        best = min(parts_within(strips, ceil_div(most, self.tile_m), threads), key=time)
        return best * self.tile_m, [n * self.tile_m for n in (1, 2, 4, 8)]

    @cached_property
    def channels(self) -> int:
        return self.view.shape[3]

    def cycles_per_waking(self) -> float:
        return PLACES * self.view.tiles * self.view.ins * self.channels / self.lanes
