"""One pass over memory: threads outside, vectors inside."""

from schedlib.analysis.matrix_view import innermost_axis
from schedlib.analysis.stages import Axis, Stage, volume
from schedlib.schedules.cpu.steps import (
    Style,
    fuse,
    leading_loops,
    reorder,
    share_among_threads,
    split,
    spread_tiles,
    unroll,
    vectorize_copy,
    vectorize_map,
)
from schedlib.schedules.program import Program


def schedule_elementwise(program: Program, stage: Stage, style: Style, vectors: int = 1) -> None:
    """`vectors` is how many vectors each step of the innermost loop computes."""
    sch, loops = program.sch, program.loops(stage)
    program.take(stage)
    run = _contiguous_run(stage)
    if len(run) > 1:
        others = [loops[axis] for axis in stage.spatial if axis not in run]
        reorder(sch, *others, *(loops[axis] for axis in run))
        outer = vectorize_copy(sch, style, others, fuse(sch, [loops[a] for a in run]), None)
    else:
        outer = vectorize_map(sch, style, stage, loops)
    if not outer:
        return
    if vectors > 1:
        outer[-1], step = split(sch, outer[-1], vectors)
        unroll(sch, style, step)
    spread_tiles(sch, style, outer)


def schedule_plainly(program: Program, stage: Stage, style: Style) -> None:
    """Threads over the output and nothing else, which is safe for any stage."""
    sch, loops = program.sch, program.loops(stage)
    program.take(stage)
    spatial = [loops[axis] for axis in stage.spatial]
    reorder(sch, *spatial, *(loops[axis] for axis in stage.reduced))
    share_among_threads(sch, style, leading_loops(sch, spatial))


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
        if volume(run) % 16 == 0 or not all(a.spans(longer) for a in stage.reads + stage.writes):
            break
        run = longer
    return run
