"""Everything that is not a matrix product: a thread for each element, or a block for each row
or for each few columns.
"""

from schedlib.analysis.dataflow import Member
from schedlib.analysis.stages import Axis, Stage
from schedlib.schedules.epilogue import attach, claim_epilogue
from schedlib.schedules.program import Program

_LOADS_IN_FLIGHT = 8


def schedule_by_element(program: Program, stage: Stage, threads: int, fuse_epilogue: bool) -> None:
    """Right for any stage. A reduction runs in its thread, in its own order."""
    sch = program.sch
    keeps_registers = fuse_epilogue and (stage.is_reduction or program.epilogue(stage))
    epilogue = claim_epilogue(program, stage, "local") if keeps_registers else []
    outputs = [loop for axis, loop in program.loops(stage).items() if not axis.is_reduction]
    block = program.take(stage)
    if not outputs:
        outputs = [sch.add_unit_loop((sch.get_loops(block) or [block])[0])]
    attach(program, epilogue, outputs[-1])
    blocks, lanes = sch.split(sch.fuse(*outputs), [None, threads])
    sch.bind(blocks, "blockIdx.x")
    sch.bind(lanes, "threadIdx.x")


def schedule_by_row(program: Program, members: list[Member], threads: int) -> None:
    """A block's threads share each stage of one row. What they pass on stays in shared memory."""
    sch, last = program.sch, members[-1]
    loops = program.loops(last.stage)
    rows = [loops.pop(axis) for axis in last.axes.values()]
    rows = rows or [sch.add_unit_loop(sch.get_loops(program.blocks[last.stage])[0])]
    if len(rows) + len(loops) > 1:
        sch.reorder(*rows, *loops.values())
    for member in reversed(members[:-1]):
        block = program.blocks[member.stage]
        sch.compute_at(block, rows[-1], preserve_unit_loops=True)
        for index in range(len(member.stage.block.writes)):
            sch.set_scope(block, index, "shared")
    own_loops = [*(program.moved_loops(member.stage) for member in members[:-1]), loops]
    sch.bind(sch.fuse(*rows), "blockIdx.x")
    for member, own in zip(members, own_loops, strict=True):
        block, is_reduction = program.take(member.stage), member.stage.is_reduction
        shared = [loop for axis, loop in own.items() if axis.is_reduction == is_reduction]
        fused = sch.fuse(*shared or [sch.add_unit_loop(block)])
        sch.bind(sch.split(fused, [None, threads])[1], "threadIdx.x")


def schedule_by_column(
    program: Program, stage: Stage, column: Axis, lanes: int, slices: int
) -> None:
    """A block takes `lanes` neighbouring outputs, and cuts their reduction into `slices`.

    So neighbouring threads read neighbouring elements, and there are threads enough.
    """
    sch, epilogue = program.sch, claim_epilogue(program, stage, "local")
    loops = program.loops(stage)
    block, across = program.take(stage), loops.pop(column)
    others = [loop for axis, loop in loops.items() if not axis.is_reduction]
    depth = [loop for axis, loop in loops.items() if axis.is_reduction]
    sch.reorder(*others, across, *depth)
    attach(program, epilogue, across)
    partial = sch.rfactor(sch.split(sch.fuse(*depth), [None, slices])[1], 0)

    *outer, across_partial, steps, slice_ = sch.get_loops(partial)
    groups, lane = sch.split(across_partial, [None, lanes])
    sch.reorder(slice_, lane, steps)
    thread, groups = sch.fuse(slice_, lane), sch.fuse(*outer, groups)
    shared = sch.cache_write(partial, 0, "local")
    sch.reverse_compute_at(shared, thread)
    sch.set_scope(shared, 0, "shared")
    sch.bind(thread, "threadIdx.x")
    sch.unroll(sch.split(steps, [None, _LOADS_IN_FLIGHT])[1])

    *outer, across, _ = sch.get_loops(block)
    final_groups, lane = sch.split(across, [None, lanes])
    sch.bind(sch.split(lane, [None, lanes * slices])[1], "threadIdx.x")
    sch.bind(sch.merge(groups, sch.fuse(*outer, final_groups)), "blockIdx.x")
