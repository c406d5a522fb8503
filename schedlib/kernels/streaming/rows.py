"""Softmax, the norms and their kin: every stage runs on one row while that row is in cache."""

from schedlib.analysis.dataflow import Member
from schedlib.analysis.reductions import can_spread_over_lanes
from schedlib.base import marks
from schedlib.schedules import partition, steps
from schedlib.schedules.program import Program


def schedule_rows(
    program: Program, members: list[Member], style: steps.Style, rows: int, vectors: int
) -> None:
    """`rows` are taken at a time, and each reduction keeps `vectors` vectors of partial results.

    Both hide latency: one row's result is needed before its next stage can start.
    """
    sch = program.sch
    last = members[-1]
    loops = program.loops(last.stage)
    shared = [loops.pop(axis) for axis in last.axes.values()]
    shared[-1], row_in_step = steps.split(sch, shared[-1], rows)
    units = [loops.pop(a) for a in list(loops) if a.guessed_size == 1 and not a.is_reduction]
    steps.reorder(sch, *units, *shared, row_in_step, *loops.values())
    loops[list(last.axes.values())[-1]] = row_in_step

    for member in reversed(members[:-1]):
        sch.compute_at(program.blocks[member.stage], shared[-1], preserve_unit_loops=True)
    own_loops = [*(program.moved_loops(member.stage) for member in members[:-1]), loops]

    steps.mark_tile(sch, partition.as_tasks(sch, style, shared))

    for member, own in zip(members, own_loops, strict=True):
        stage = member.stage
        block = program.take(stage)
        if not stage.is_reduction:
            steps.vectorize_map(sch, style, stage, own)
        elif stage.reduced:
            depth = [own[axis] for axis in stage.axes if axis.is_reduction]
            steps.reorder(sch, *(own[axis] for axis in stage.spatial if axis in own), *depth)
            k = steps.fuse(sch, depth)
            sch.decompose_reduction(block, k)
            if style.vectorize and can_spread_over_lanes(stage):
                sch.annotate(k, marks.LANES, style.lanes * vectors)
