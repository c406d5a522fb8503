"""Copying an operand into the order in which the register tile reads it, or sparing a copy."""

from dataclasses import dataclass, replace

from tvm.s_tir import Schedule
from tvm.s_tir.schedule import LoopRV, SBlockRV

from schedlib.analysis.contraction import Contraction, innermost_axis
from schedlib.analysis.ir import static
from schedlib.analysis.stages import Access, Axis, Stage
from schedlib.base import marks
from schedlib.schedules import partition, steps
from schedlib.schedules.program import Program
from schedlib.target.cpu import cpu_of


@dataclass(frozen=True)
class Pack:
    """A copy of `operand` in which `width` steps of `axis` are neighbours; all steps, if None."""

    block: SBlockRV
    operand: Access
    axis: Axis
    width: int | None
    order: list[int]  # the other dimensions, outermost first
    batch: int  # how many of those lie outside the panels
    group: tuple[Axis, int] | None  # this many steps of another axis lie innermost of all


def add_pack(
    program: Program,
    stage: Stage,
    operand: Access,
    axis: Axis | None,
    width: int | None,
    dtype: str | None = None,
    group: tuple[Axis, int] | None = None,
) -> Pack:
    """Make `stage` read a copy of an operand. An elementwise producer is computed in the copy."""
    assert axis is not None
    sch, reader = program.sch, program.blocks[stage]
    block = sch.cache_read(reader, program.read_index(reader, operand.buffer), "global", [reader])
    if (prologue := program.prologue(stage, operand)) and not prologue.conditioned_axes:
        sch.compute_inline(program.take(prologue))
    else:
        sch.annotate(block, marks.PACK, 1)
    if dtype:
        sch.unsafe_set_dtype(block, 0, dtype)  # Safe here, since it only widens.

    def depth_in_nest(dimension: int) -> int:
        summed = [a.depth for a in stage.reduced if dimension in operand.dimensions(a)]
        return max(summed, default=-1)

    others = [d for d in range(len(operand.indices)) if d != operand.plain_dimension(axis)]
    order = sorted(others, key=depth_in_nest)
    # Weights lie in the order that the tasks read them, so that each can prefetch the next one's.
    batch = {d for a in stage.spatial if a is not axis for d in operand.dimensions(a)}
    outside = [i + 1 for i, d in enumerate(order) if d in batch and depth_in_nest(d) < 0]
    leading = max(outside, default=0) if operand.buffer in program.constants else 0
    return Pack(block, operand, axis, width, order, leading, group)


def place_pack(program: Program, pack: Pack, style: steps.Style, inside: LoopRV | None) -> None:
    """Lay the copy out, and run it `inside` a loop of its reader or else once, ahead of it."""
    sch, width = program.sch, pack.width
    shape = pack.operand.buffer.ty.shape
    along = pack.operand.dimensions(pack.axis)[0]
    contiguous = max(d for d, extent in enumerate(shape) if static(extent) != 1)
    grouped = pack.operand.dimensions(pack.group[0])[0] if pack.group else None
    group = pack.group[1] if pack.group else 1
    if inside is not None:
        sch.compute_at(pack.block, inside, preserve_unit_loops=True)

    def layout(*index):  # type: ignore[no-untyped-def]  # TVM inspects this signature.
        rest = [index[d] // group if d == grouped else index[d] for d in pack.order]
        if width is None:
            return [*rest, index[along]]
        within = index[along] % width
        last = within if grouped is None else within * group + index[grouped] % group
        return [*rest[: pack.batch], index[along] // width, *rest[pack.batch :], last]

    # The last panel may be partly unused. Nothing reads that part.
    sch.transform_layout(pack.block, ("write", 0), layout, assume_injective_transform=True)

    loops = sch.get_loops(pack.block)[-len(shape) :]
    if grouped is not None and width is not None:
        _interleave(sch, style, loops, (along, width), (grouped, group), threaded=inside is None)
        return
    outer = [loop for d, loop in enumerate(loops) if d not in (along, contiguous)]
    across = None if contiguous == along else loops[contiguous]
    if width is None:
        panels, within = sch.add_unit_loop(loops[0]), loops[along]
    else:
        panels, within = steps.split(sch, loops[along], width)
    if inside is None:
        outer = steps.vectorize_copy(sch, style, [panels, *outer], within, across)
        partition.spread_tiles(sch, style, outer[:-1] if across is None else outer)
    else:
        # Either way, the source is read in the order that it lies in memory.
        outer = [*outer, panels] if across is None else [panels, *outer]
        steps.vectorize_copy(sch, style, outer, within, across)
        steps.mark_tile(sch, panels)


def inline_padding(program: Program, view: Contraction, operand: Access) -> None:
    """Test for the border at each load, if that test is the same for a whole vector."""
    padding = _padding_of(program, view, operand)
    if padding and not _pads_columns(padding, view, operand):
        program.sch.compute_inline(program.take(padding))


def pad_by_strip(
    program: Program, view: Contraction, operand: Access, style: steps.Style, strips: LoopRV
) -> None:
    """Where the border crosses the vectors, each strip makes its own padded copy, in L1."""
    padding = _padding_of(program, view, operand)
    if not (padding and padding.spatial and _pads_columns(padding, view, operand)):
        return
    program.sch.compute_at(program.take(padding), strips, preserve_unit_loops=True)
    loops = program.moved_loops(padding)
    if not {access.dtype for access in padding.reads + padding.writes} <= {
        *cpu_of(program.target).maskable
    }:
        steps.vectorize_map(program.sch, style, padding, loops)
        return
    # With the rows inside, each vector's mask is worked out once.
    vectors, lanes = steps.split(
        program.sch, loops.pop(innermost_axis(padding.writes[0])), style.lanes
    )
    steps.reorder(program.sch, vectors, *loops.values(), lanes)
    steps.vectorize(program.sch, style, lanes)


def _padding_of(program: Program, view: Contraction, operand: Access) -> Stage | None:
    maker = program.prologue(view.stage, operand)
    return maker if maker and maker.conditioned_axes and not maker.is_costly else None


def _pads_columns(padding: Stage, view: Contraction, operand: Access) -> bool:
    padded = {d for axis in padding.conditioned_axes for d in padding.writes[0].dimensions(axis)}
    return not view.column or not padded.isdisjoint(operand.dimensions(view.column))


def _interleave(
    sch: Schedule,
    style: steps.Style,
    loops: list[LoopRV],
    columns: tuple[int, int],
    depth: tuple[int, int],
    threaded: bool,
) -> None:
    """`columns` and `depth` are (dimension, width). LLVM vectorizes this better than TVM does."""
    panels, within = steps.split(sch, loops[columns[0]], columns[1])
    groups, members = steps.split(sch, loops[depth[0]], depth[1])
    others = [loop for d, loop in enumerate(loops) if d not in (columns[0], depth[0])]
    sch.reorder(panels, *others, groups, within, members)
    steps.unroll(sch, style, members)
    partition.spread_tiles(sch, replace(style, parallel=style.parallel and threaded), [panels])
