"""The base of the rules that take a whole function, and leave its loops to the finishing step."""

from functools import cached_property
from typing import ClassVar

import msgspec

from schedlib.rules.cpu.costs import ceil_div
from schedlib.rules.cpu.rule import CpuRule
from schedlib.rules.rule import Sizes, View, knob
from schedlib.schedules.program import Program
from schedlib.target.cpu import Cpu

FLOAT_BYTES = 4
_TALLEST = 8


class WrittenNest(CpuRule[View]):
    families = ("dense",)
    mark: ClassVar[str]
    fewest_vectors: ClassVar[int] = 1

    @staticmethod
    def match_function(program: Program, cpu: Cpu) -> View:
        """It is asked before any stage is inlined. Raises `DoesNotFit` to decline."""
        raise NotImplementedError

    def tiling(self) -> msgspec.Struct:
        raise NotImplementedError

    def apply(self) -> None:
        note = msgspec.json.encode(self.tiling()).decode()
        self.program.sch.annotate(self.program.blocks[self.program.stages[-1]], self.mark, note)

    @knob(range(1, 513))
    def tile_n(self) -> Sizes:
        """The widest that divides the channels, so that no narrow tile is left over."""
        widest, vectors = 4 if self.cpu.registers >= 32 else 3, ceil_div(self.channels, self.lanes)
        best = next((n for n in range(widest, 1, -1) if vectors % n == 0), min(widest, vectors))
        return max(best, self.fewest_vectors) * self.lanes, [
            n * self.lanes for n in range(1, widest + 1)
        ]

    @knob(range(1, 65))
    def tile_m(self) -> Sizes:
        spare = 3 if "neon" in self.cpu.features else 1 + (self.cpu.vector_bytes == 16)
        tallest = max((self.cpu.registers - self.vectors - spare) // self.vectors, 1)
        return min(tallest, _TALLEST), [m for m in (2, 3, 4, 6, 8, 12) if m <= tallest]

    @cached_property
    def channels(self) -> int:
        """What a register tile's vectors run along."""
        raise NotImplementedError

    @cached_property
    def vectors(self) -> int:
        return ceil_div(self.tile_n, self.lanes)

    @cached_property
    def lanes(self) -> int:
        return self.cpu.lanes(FLOAT_BYTES)
