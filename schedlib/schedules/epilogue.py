"""Keeping a reduction's results in fast memory until their elementwise consumers are done."""

from collections.abc import Callable, Sequence

from tvm import ir
from tvm.s_tir.schedule import LoopRV

from schedlib.analysis.dataflow import Member
from schedlib.analysis.stages import Access, Axis, Stage
from schedlib.schedules.program import Program


def claim_epilogue(
    program: Program, stage: Stage, scope: str, but: Sequence[Stage] = ()
) -> list[Member]:
    """Give `stage` private accumulators in `scope`, and return the stages that write them back."""
    sch, block = program.sch, program.blocks[stage]
    fused = [member for member in program.epilogue(stage) if member.stage not in but]
    group = [stage, *(member.stage for member in fused)]
    copies = []
    for owner in group:
        for index, region in enumerate(owner.block.writes):
            if program.is_private(region.source, group):
                if scope != "global":
                    sch.set_scope(program.blocks[owner], index, scope)
            elif owner is stage and stage.spatial:
                copy = program.adopt(sch.cache_write(block, index, scope))
                write = output_access(stage, index)
                axes = {a: copy.axes[write.dimensions(a)[0]] for a in stage.spatial}
                copies.append(Member(copy, axes))
    return [*copies, *fused]


def attach(program: Program, members: list[Member], loop: LoopRV) -> None:
    """Run each stage at the end of `loop`'s body, on the elements which that body finished."""
    for member in members:
        program.sch.reverse_compute_at(program.take(member.stage), loop, preserve_unit_loops=True)


def store_innermost(program: Program, stage: Stage, axis: Axis) -> None:
    """Lay out a stage's private accumulators with `axis` last."""
    for index in range(len(stage.block.writes)):
        write = output_access(stage, index)
        order = sorted(range(len(write.indices)), key=lambda d: d in write.dimensions(axis))
        program.sch.transform_layout(program.blocks[stage], ("write", index), _permutation(order))


def output_access(stage: Stage, index: int) -> Access:
    return next(w for w in stage.writes if w.buffer.same_as(stage.block.writes[index].source))


def _permutation(order: list[int]) -> Callable[..., list[ir.Expr]]:
    return lambda *index: [index[d] for d in order]
