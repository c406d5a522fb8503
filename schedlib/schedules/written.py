"""The base of the rules whose loops no primitive can derive.

The trace only notes their sizes, and the finishing step has the rule write the loops from those.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar

import msgspec
from tvm import ir, s_tir, tirx

from schedlib.analysis.edits import in_root_block, sequence
from schedlib.analysis.ir import ceil_div, find
from schedlib.analysis.stages import Stage, read_stages
from schedlib.intrinsics.micro_kernels import MICRO_KERNELS
from schedlib.intrinsics.micro_kernels.amx import SIDE
from schedlib.intrinsics.micro_kernels.kernel import PLAIN, MicroKernel
from schedlib.schedules.cpu_rule import CpuRule
from schedlib.schedules.program import Program
from schedlib.schedules.rule import Names, Sizes, View, knob
from schedlib.schedules.writing import Writer

_TALLEST = 8


class Tiling(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What a trace notes, as JSON. It is part of the work dir format."""

    lanes: int
    tile_m: int
    tile_vectors: int  # in a row of a register tile
    parallel: bool
    instruction: str = PLAIN.name


class WrittenNest(CpuRule[View]):
    families, takes_whole_function = ("dense",), True
    mark: ClassVar[str]  # of the note, on the function's last block
    tiling_type: ClassVar[type[Tiling]]
    fewest_vectors: ClassVar[int] = 1

    @staticmethod
    def read(stages: Sequence[Stage], params: set[ir.Var]) -> View:
        """Raises `DoesNotFit` to decline."""
        raise NotImplementedError

    @staticmethod
    def write(w: Writer, view: View, tiling: Any) -> None:
        raise NotImplementedError

    def tiling(self, **shared: Any) -> Tiling:
        raise NotImplementedError

    def can_use(self, kernel: MicroKernel) -> bool:
        raise NotImplementedError

    @classmethod
    def match(cls, program: Program, stage: Stage) -> View:
        return cls.read(program.stages, program.params)

    def apply(self) -> None:
        shared = {"lanes": self.lanes, "tile_vectors": self.vectors, "parallel": self.parallel}
        note = msgspec.json.encode(self.tiling(instruction=self.kernel.name, **shared)).decode()
        self.program.sch.annotate(self.program.blocks[self.program.stages[-1]], self.mark, note)

    @classmethod
    def finish(cls, func: tirx.PrimFunc) -> tirx.PrimFunc:
        noted = cls.noted(func)
        return cls.written(func, *noted) if noted else func

    @classmethod
    def noted(cls, func: tirx.PrimFunc) -> tuple[View, Any] | None:
        """What a function is, and its tiling, if this rule has scheduled it."""
        for block in find(func.body, s_tir.SBlock):
            if note := block.annotations.get(cls.mark):
                tiling = msgspec.json.decode(str(note), type=cls.tiling_type)
                return cls.read(read_stages(func), set(func.params)), tiling
        return None

    @classmethod
    def written(cls, func: tirx.PrimFunc, view: View, tiling: Tiling) -> tirx.PrimFunc:
        cls.write(w := Writer(tiling.lanes, MICRO_KERNELS[tiling.instruction]), view, tiling)
        return func.with_body(in_root_block(sequence(w.statements)))

    @knob(MICRO_KERNELS, interest=0.1)
    def instruction(self) -> Names:
        costs = {kernel.name: (kernel.cost or 1) / kernel.step_depth for kernel in self.usable}
        return min(costs, key=costs.__getitem__), list(costs)

    @knob(range(1, 513))
    def tile_n(self) -> Sizes:
        """The widest that divides the channels, so that no narrow tile is left over."""
        if widths := sorted({n for _, n in self.kernel.shapes}, reverse=True):
            if self.kernel.is_matrix_unit:  # It takes a narrow tile for what is left over.
                return widths[0], widths
            return next((n for n in widths if self.channels % n == 0), widths[-1]), widths
        widest, vectors = 4 if self.cpu.registers >= 32 else 3, ceil_div(self.channels, self.lanes)
        best = next((n for n in range(widest, 1, -1) if vectors % n == 0), min(widest, vectors))
        widths = [n * self.lanes for n in range(1, widest + 1)]
        return max(best, self.fewest_vectors) * self.lanes, widths

    @knob(range(1, 65))
    def tile_m(self) -> Sizes:
        return self.tallest_tile

    @cached_property
    def tallest_tile(self) -> Sizes:
        if heights := [m for m, n in self.kernel.shapes if n == self.vectors * self.lanes]:
            return max(heights), heights
        spare = 3 if "neon" in self.cpu.features else 1 + (self.cpu.vector_bytes == 16)
        tallest = max((self.cpu.registers - self.vectors - spare) // self.vectors, 1)
        return min(tallest, _TALLEST), [m for m in (2, 3, 4, 6, 8, 12) if m <= tallest]

    @cached_property
    def usable(self) -> list[MicroKernel]:
        written = [k for k in MICRO_KERNELS.values() if k.is_written and k.runs_on(self.cpu)]
        return [*filter(self.can_use, written), PLAIN]

    @cached_property
    def kernel(self) -> MicroKernel:
        return MICRO_KERNELS[self.instruction] if len(self.usable) > 1 else PLAIN

    @cached_property
    def channels(self) -> int:
        """What a register tile's vectors run along."""
        raise NotImplementedError

    @cached_property
    def vectors(self) -> int:
        vectors = ceil_div(self.tile_n, self.lanes)
        return min(vectors, 2) if self.kernel.is_matrix_unit else vectors

    @cached_property
    def lanes(self) -> int:
        return SIDE if self.kernel.is_matrix_unit else self.cpu.lanes()
