"""One pass over memory: threads outside, vectors inside."""

from tvm.s_tir import Schedule
from tvm.s_tir.schedule import LoopRV

from schedlib.analysis.contraction import innermost_axis
from schedlib.analysis.ir import static
from schedlib.analysis.stages import Axis, Stage, guessed_volume
from schedlib.schedules import partition, steps
from schedlib.schedules.epilogue import attach, claim_epilogue
from schedlib.schedules.program import Program

_BATCH_VECTORS = 8


def schedule_elementwise(
    program: Program, stage: Stage, style: steps.Style, vectors: int = 1
) -> None:
    """`vectors` is how many vectors each step of the innermost loop computes."""
    sch = program.sch
    # Stages too costly to inline into each of their readers follow this one, a vector at a time.
    is_followed = stage.spatial and not stage.conditioned_axes and program.epilogue(stage)
    followers = claim_epilogue(program, stage, "local") if is_followed else []
    loops = program.loops(stage)
    program.take(stage)
    run, batch = [] if followers else _contiguous_run(stage), _BATCH_VECTORS
    if len(run) < 2 and stage.spatial and (row := innermost_axis(stage.writes[0])).is_static:
        whole = steps.in_whole_rows(style, [stage, *(f.stage for f in followers)], row.size)
        style, batch = whole, batch * style.lanes // whole.lanes
    if len(run) > 1:
        others = [loops[axis] for axis in stage.spatial if axis not in run]
        steps.reorder(sch, *others, *(loops[axis] for axis in run))
        fused = steps.fuse(sch, [loops[axis] for axis in run])
        outer = steps.vectorize_copy(sch, style, others, fused, None)
    else:
        outer = steps.vectorize_map(sch, style, stage, loops)
    if not outer:
        return
    if followers or batch != _BATCH_VECTORS:
        outer = _around_a_batch(sch, outer, batch)
    attach(program, followers, outer[-1])
    for follower in followers:
        steps.vectorize_map(sch, style, follower.stage, program.moved_loops(follower.stage))
    if vectors > 1:
        outer[-1], step = steps.split(sch, outer[-1], vectors)
        steps.unroll(sch, style, step)
    partition.spread_tiles(sch, style, outer)


def _around_a_batch(sch: Schedule, loops: list[LoopRV], batch: int) -> list[LoopRV]:
    """The loops outside a few vectors. One alone would wait on each stage's latency in turn."""
    vectors = 1
    for depth in reversed(range(len(loops))):
        extent = static(sch.get(loops[depth]).extent)
        if extent is None:
            return loops[: depth + 1]
        if depth == 0 or vectors * extent > 2 * batch:
            count = min(max(batch // vectors, 1), extent)
            return [*loops[:depth], steps.split(sch, loops[depth], count)[0]]
        vectors *= extent
    return loops


def schedule_plainly(program: Program, stage: Stage, parallel: bool) -> None:
    """Threads over the output and nothing else, which is safe for any stage."""
    sch, loops = program.sch, program.loops(stage)
    program.take(stage)
    spatial = [loops[axis] for axis in stage.spatial]
    steps.reorder(sch, *spatial, *(loops[axis] for axis in stage.reduced))
    if spatial and parallel:
        partition.as_tasks(sch, steps.Style(lanes=1), partition.leading_loops(sch, spatial))


def _contiguous_run(stage: Stage) -> list[Axis]:
    """The trailing axes that every access treats as one, so that vectors can span their ends."""
    if not stage.spatial:
        return []
    output = stage.writes[0]
    run = [innermost_axis(output)]
    for axis in sorted(stage.spatial, key=output.dimensions, reverse=True)[1:]:
        longer = [axis, *run]
        if set(longer) & stage.conditioned_axes or not all(a.is_static for a in longer):
            break
        is_one_run = all(access.spans(longer) for access in stage.reads + stage.writes)
        if guessed_volume(run) % 16 == 0 or not is_one_run:
            break
        run = longer
    return run
