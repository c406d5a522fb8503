"""The knobs and defaults of the schedules that are bound by memory: elementwise, and by rows."""

from collections.abc import Sequence
from dataclasses import replace

from schedlib.analysis.dataflow import Member, epilogue_of, row_group
from schedlib.analysis.matrix_view import innermost_axis
from schedlib.analysis.stages import Stage, volume
from schedlib.rules.cpu.costs import STREAM_BYTES, WAKE_CYCLES
from schedlib.rules.cpu.style import choose_style
from schedlib.schedules.cpu.elementwise import schedule_elementwise, schedule_plainly
from schedlib.schedules.cpu.rows import schedule_rows
from schedlib.schedules.cpu.steps import Style
from schedlib.schedules.knobs import Knobs
from schedlib.schedules.program import Program
from schedlib.target import Cpu

_CALL_CYCLES = 12  # one vector of `exp` or its kind


def apply_elementwise(program: Program, stage: Stage, cpu: Cpu, knobs: Knobs) -> None:
    followers = [member.stage for member in epilogue_of(program.stages, stage)]
    style = _style([stage, *followers], cpu, knobs)
    schedule_elementwise(program, stage, style, knobs.size("vectors", (1, 2, 4), 1))


def apply_plainly(program: Program, stage: Stage, cpu: Cpu, knobs: Knobs) -> None:
    schedule_plainly(program, stage, replace(_style([stage], cpu, knobs), vectorize=False))


def fusable_rows(program: Program) -> list[Member]:
    """The function's stages, if it reduces contiguous rows and then goes over them again."""
    members = row_group(program.stages)
    if len(members) < 2 or any(m.stage.outputs & program.params for m in members[:-1]):
        return []
    reductions = [m.stage for m in members if m.stage.reduced]
    contiguous = all(any(r.stride(s.reduced[-1]) == 1 for r in s.reads) for s in reductions)
    last = members[-1]
    revisits = len(reductions) > 1 or len(last.stage.spatial) > len(last.axes)
    if not (reductions and contiguous and revisits):
        return []
    wider = len(last.stage.spatial) > len(last.axes)
    return [] if wider and innermost_axis(last.stage.writes[0]) in last.axes.values() else members


def apply_rows(program: Program, members: list[Member], cpu: Cpu, knobs: Knobs) -> None:
    stages = [member.stage for member in members]
    style = _style(stages, cpu, knobs)
    length = max(volume(stage.reduced) for stage in stages)
    vectors = knobs.size("vectors", (1, 2, 4), 4 if length >= 16 * style.lanes else 2)
    rows = knobs.size("tile_m", (1, 2, 4, 8), 4 if length <= 1024 else 1)
    innermost_row = list(members[0].axes)[-1]
    rows = min(rows, innermost_row.size) if innermost_row.is_static else 1
    schedule_rows(program, members, style, rows, vectors)


def _style(stages: Sequence[Stage], cpu: Cpu, knobs: Knobs) -> Style:
    accesses = [access for stage in stages for access in stage.reads + stage.writes]
    # Indices are often int64, but they are not what fills the vectors.
    widths = [a.element_bytes for a in accesses if a.dtype != "int64"] or [8]
    lanes = cpu.lanes(max(4, *widths))
    traffic = sum(volume(access.axes) * access.element_bytes for access in accesses)
    calls = sum(stage.iterations for stage in stages if stage.is_costly)
    cycles = traffic / STREAM_BYTES + calls * _CALL_CYCLES / lanes
    return choose_style(knobs, lanes, cpu, cycles > WAKE_CYCLES)
