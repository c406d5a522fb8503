"""The rule for a convolution in Winograd's form whose weights are small beside its image."""

from functools import cached_property

import msgspec

from schedlib.analysis.winograd import FEWEST_TILES, PLACES, Winograd, fits_in_blocks
from schedlib.base import marks
from schedlib.base.errors import DoesNotFit
from schedlib.base.tilings import WinogradTiling
from schedlib.rules.cpu.costs import ceil_div
from schedlib.rules.cpu.written import FLOAT_BYTES, WrittenNest
from schedlib.rules.rule import Sizes, knob
from schedlib.schedules.program import Program
from schedlib.target.cpu import Cpu

_L2_SHARE = 0.25  # for a block's V and M


class WinogradBlocks(WrittenNest[Winograd]):
    mark = marks.WINOGRAD

    @staticmethod
    def match_function(program: Program, cpu: Cpu) -> Winograd:
        view = Winograd.of(program.stages, program.params)
        if not fits_in_blocks(view.shape, view.ins, cpu):
            raise DoesNotFit("its weights are large, or its tiles few")
        return view

    def tiling(self) -> msgspec.Struct:
        tiles = ceil_div(min(self.block_tiles, self.view.tiles), self.tile_m) * self.tile_m
        return WinogradTiling(self.lanes, self.tile_m, self.vectors, tiles, self.parallel)

    @knob(int)
    def block_tiles(self) -> Sizes:
        """As many strips as fit, in equal shares for the threads."""
        tile_bytes = PLACES * (self.view.ins + self.channels) * FLOAT_BYTES
        most = max(int(self.cpu.chip.l2_bytes * _L2_SHARE) // tile_bytes, FEWEST_TILES)
        strips, threads = ceil_div(self.view.tiles, self.tile_m), self.cpu.cores
        blocks = ceil_div(ceil_div(strips, ceil_div(most, self.tile_m)), threads) * threads
        return ceil_div(strips, blocks) * self.tile_m, [n * self.tile_m for n in (1, 2, 4, 8)]

    @cached_property
    def channels(self) -> int:
        return self.view.shape[3]

    def cycles_per_waking(self) -> float:
        return PLACES * self.view.tiles * self.view.ins * self.channels / self.lanes
