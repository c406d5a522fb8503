"""The rules for what is bound by memory: the stages of a row, and elementwise stages."""

from functools import cached_property

from schedlib.analysis.contraction import innermost_axis
from schedlib.analysis.dataflow import Member, row_group
from schedlib.analysis.stages import Stage, guessed_volume
from schedlib.base.errors import DoesNotFit
from schedlib.kernels.streaming.elementwise import schedule_elementwise, schedule_plainly
from schedlib.kernels.streaming.rows import schedule_rows
from schedlib.schedules.cpu_rule import CpuRule
from schedlib.schedules.program import Program
from schedlib.schedules.rule import Sizes, knob, size


class Streaming(CpuRule[list[Member]]):
    @classmethod
    def match(cls, program: Program, stage: Stage) -> list[Member]:
        return [Member(stage, {}), *program.epilogue(stage)]

    @cached_property
    def lanes(self) -> int:
        # Indices are often int64, but they are not what fills the vectors.
        accesses = [a for m in self.view for a in m.stage.reads + m.stage.writes]
        widths = [access.element_bytes for access in accesses if access.dtype != "int64"] or [8]
        return self.cpu.lanes(max(4, *widths))

    def cycles_per_waking(self) -> float:
        chip, stages = self.cpu.chip, [member.stage for member in self.view]
        traffic = sum(access.guessed_bytes for s in stages for access in s.reads + s.writes)
        calls = sum(stage.guessed_iterations for stage in stages if stage.is_costly)
        return traffic / chip.cache_bandwidth + calls * chip.call_cycles / self.lanes


class FusedRows(Streaming):
    """A whole function that reduces contiguous rows, and then goes over them again."""

    families = ("reduction",)

    @classmethod
    def match(cls, program: Program, stage: Stage) -> list[Member]:
        members = row_group(program.stages) if stage is program.heaviest else []
        if len(members) < 2 or any(m.stage.outputs & program.params for m in members[:-1]):
            raise DoesNotFit("its function is no chain of stages on the same rows")
        reductions, last = [m.stage for m in members if m.stage.reduced], members[-1]
        if not all(any(r.stride(s.reduced[-1]) == 1 for r in s.reads) for s in reductions):
            raise DoesNotFit("its rows are not contiguous")
        widens = len(last.stage.spatial) > len(last.axes)
        if len(reductions) + widens < 2:
            raise DoesNotFit("it goes over each row only once")
        if widens and innermost_axis(last.stage.writes[0]) in last.axes.values():
            raise DoesNotFit("it stores its rows as columns")
        return members

    @cached_property
    def length(self) -> int:
        return max(guessed_volume(member.stage.reduced) for member in self.view)

    @knob(range(1, 17))
    def vectors(self) -> Sizes:
        return 4 if self.length >= 16 * self.lanes else 2, [1, 2, 4]

    @knob(range(1, 65))
    def tile_m(self) -> Sizes:
        return 4 if self.length <= 1024 else 1, [1, 2, 4, 8]

    def apply(self) -> None:
        row = list(self.view[0].axes)[-1]
        rows = min(self.tile_m, row.size) if row.is_static else 1
        schedule_rows(self.program, self.view, self.style(self.lanes), rows, self.vectors)


class Elementwise(Streaming):
    families = ("elementwise",)
    vectors = size(1, [1, 2, 4], range(1, 17))

    @property
    def may_be_long(self) -> bool:
        """Its guessed size says little, and its code is cheap to repeat."""
        return not self.view[0].stage.is_static

    def apply(self) -> None:
        stage, style = self.view[0].stage, self.style(self.lanes)
        if self.may_be_long:
            style = self.alone_if_short(style, sum(m.stage.guessed_iterations for m in self.view))
        schedule_elementwise(self.program, stage, style, self.vectors)


class Plain(Streaming):
    families = ("dense", "conv", "reduction", "elementwise")

    def apply(self) -> None:
        schedule_plainly(self.program, self.view[0].stage, self.parallel)
