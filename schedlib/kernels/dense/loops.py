"""The loop nest of a fast matrix product, for every reduction that can be seen as one.

    for batch, jc, ic in parallel:      # one task: block_m × block_n of the output
        for pc:                         # block_k of the depth
            pack B[pc, jc]              # into panels of tile_n columns, which stay in L2
            for ir:                     # a strip of tile_m rows of A, which stays in L1
                for jr:
                    C_tile = 0          # tile_m × tile_n, in registers
                    for k:
                        C_tile += A[ir, k] ⊗ B[k, jr]
                    C[ir, jr] = epilogue(C_tile)

`pc` usually has one step. When it has more, the task's block of C waits in a buffer between
steps, and the epilogue follows the last. An epilogue that transposes waits for a band of strips.

The micro-kernel is the `⊗`, and the variant says which way its vectors run.
"""

import math
from functools import partial

from tvm.s_tir.schedule import LoopRV

from schedlib.analysis.contraction import Contraction, innermost_axis
from schedlib.analysis.dataflow import Member
from schedlib.analysis.ir import ceil_div
from schedlib.analysis.stages import Axis
from schedlib.base import marks
from schedlib.kernels.dense.packing import add_pack, inline_padding, pad_by_strip, place_pack
from schedlib.kernels.dense.variants import Nest, Tiling, Variant
from schedlib.schedules import partition, steps
from schedlib.schedules.epilogue import attach, claim_epilogue, store_innermost
from schedlib.schedules.program import Program

_SQUARE, _BAND_ROWS = 8, 48


def schedule_dense(program: Program, variant: Variant, tiling: Tiling) -> None:
    sch, view, stage, style = program.sch, variant.view, variant.view.stage, tiling.style
    pack = partial(add_pack, program, stage)
    strips = [pack(operand, view.row, tiling.tile_m) for operand in tiling.packed_strips]
    whole, panels = variant.add_packs(pack, tiling.tile_n) if tiling.packed else ([], [])
    for operand in tiling.padded_in_place:
        inline_padding(program, view, operand)
    turning = [] if tiling.block_k or variant.turned else turning_epilogue(program, view)
    scope = "global" if tiling.block_k else "local"
    epilogue = claim_epilogue(program, stage, scope, but=[member.stage for member in turning])

    nest = _tile(program, variant, tiling, is_banded=bool(turning))
    task = nest.tasks[-1]

    for copy in strips + whole:
        place_pack(program, copy, style, inside=None)
    for copy in panels:
        place_pack(program, copy, style, inside=None if tiling.share_panels else nest.pc or task)

    for operand in tiling.padded_by_strip:
        pad_by_strip(program, view, operand, style, nest.band)

    attach(program, epilogue, task if nest.pc else nest.jr)
    if turned := variant.turned:
        store_innermost(program, stage, turned)
    group = [stage, *(member.stage for member in epilogue)]
    row = min(tiling.tile_n, view.columns)
    writing = style if turned or nest.pc else steps.in_whole_rows(style, group[1:], row)
    for member in epilogue:
        # Only what leaves the tile is transposed back.
        stays = all(program.is_private(buffer, group) for buffer in member.stage.outputs)
        _write_back(program, member, writing, turned, stays, from_registers=not nest.pc)

    attach(program, turning, nest.band)
    for member in turning:
        _write_turned(program, member, style)

    # This follows the write-back, which would take a last, partial vector for a whole one.
    vectors = variant.vectorize(sch, nest, tiling)
    steps.unroll(sch, style, *nest.unrolled_depth, nest.tile_rows, vectors)
    steps.mark_tile(sch, nest.jr)
    tasks = partition.as_tasks(sch, style, nest.tasks)
    sch.decompose_reduction(program.take(stage), nest.pc or nest.depth[0])
    if nest.pc and tiling.reorder:
        sch.annotate(nest.depth[0], marks.RESUMES, 1)
    if tiling.prefetch:
        sch.annotate(tasks, marks.TASK, 1)
        sch.annotate(nest.depth[-1], marks.PREFETCH, 1)


def _tile(program: Program, variant: Variant, tiling: Tiling, is_banded: bool) -> Nest:
    sch, view, stage = program.sch, variant.view, variant.view.stage
    loops = program.loops(stage)

    def loop_of(axis: Axis | None) -> LoopRV:
        return loops.pop(axis) if axis else sch.add_unit_loop(program.blocks[stage])

    rows = {axis: loop_of(axis) for axis in view.outer_rows}
    ir, tile_rows = steps.split(sch, loop_of(view.row), tiling.tile_m)
    strips = _strips_in_a_band(tiling.tile_m) if is_banded else 1
    band, *within = steps.split(sch, ir, strips) if is_banded else [ir]
    if view.blocked_row in rows:
        ic, rows[view.blocked_row] = steps.split(sch, rows[view.blocked_row], tiling.row_steps)
    else:
        ic, band = steps.split(sch, band, ceil_div(tiling.row_steps, strips))

    jc, jr, tile_columns = steps.split(sch, loop_of(view.column), tiling.panels, tiling.tile_n)

    depth = {axis: loop_of(axis) for axis in variant.depth_order}
    pc = None
    if tiling.block_k and view.blocked_depth:
        pc, depth[view.blocked_depth] = steps.split(sch, depth[view.blocked_depth], tiling.block_k)
    k = [loop_of(axis) for axis in stage.axes if axis.is_reduction and axis not in depth]
    k += depth.values()
    k, k_unrolled, group = variant.split_depth(sch, k, tiling.tile_k)

    batch = [loop_of(axis) for axis in view.batch]
    # Tasks of one step take the images of a batch in turn, as the stages around them do.
    images = [rows.pop(view.open_batch)] if view.open_batch and tiling.row_steps == 1 else []
    blocks = [*images, ic, jc] if tiling.rows_first else [jc, *images, ic]
    tasks = [*loops.values(), *batch, *blocks]  # What is left in `loops` has extent 1.
    tile = [tile_rows, tile_columns]
    kernel = [*k, *k_unrolled, *tile] if tiling.reorder else [*tile, *k, *k_unrolled]
    sch.reorder(*tasks, *filter(None, [pc, *rows.values(), band, *within, jr, *kernel, *group]))
    return Nest(tasks[len(loops) :], pc, band, jr, k, k_unrolled, tile_rows, tile_columns)


def turning_epilogue(program: Program, view: Contraction) -> list[Member]:
    """The epilogue from its first stage that stores the tile's rows side by side."""
    members = program.epilogue(view.stage) if view.row and view.column else []
    for position, member in enumerate(members):
        if innermost_axis(member.stage.writes[0]) is member.axes[view.row]:  # type: ignore[index]
            return members[position:]
    return []


def _strips_in_a_band(tile_m: int) -> int:
    """Whole squares of a transpose, and a few cache lines of each column."""
    strips = _SQUARE // math.gcd(tile_m, _SQUARE)
    return strips * ceil_div(_BAND_ROWS, strips * tile_m)


def _write_turned(program: Program, member: Member, style: steps.Style) -> None:
    """A few columns at a time, so that their lines are filled while they are in L1."""
    loops = steps.vectorize_map(program.sch, style, member.stage, program.moved_loops(member.stage))
    steps.reorder(program.sch, *(swapped := loops[:-3:-1]))
    if swapped and not member.stage.is_static:  # A square that tests its rows is not shuffled.
        steps.mark_tile(program.sch, swapped[-1])


def _write_back(
    program: Program,
    member: Member,
    style: steps.Style,
    turned: Axis | None,
    stays: bool,
    from_registers: bool,
) -> None:
    stage, across = member.stage, member.axes[turned] if turned else None
    own = program.moved_loops(stage)
    if across and stays:
        store_innermost(program, stage, across)
        others = [own[axis] for axis in stage.spatial if axis is not across]
        loops = steps.vectorize_copy(program.sch, style, others, own[across], None)
    else:
        loops = steps.vectorize_map(program.sch, style, stage, own, across)
    # Unrolled, the tile never touches memory. For `exp` and its kind that is not worth the code.
    if from_registers and not stage.is_costly:
        steps.unroll(program.sch, style, *loops)
