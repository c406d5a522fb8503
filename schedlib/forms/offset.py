"""A product of bytes whose inputs have the wrong sign for the CPU's best instruction.

Adding ±128 gives them the other sign, and each sum starts from what that will add to it:

    Σ x·w = −d·Σ w + Σ (x + d)·w

Constant weights need no form, since the integer form takes their sums ahead of time.
"""

from tvm import ir, s_tir, te, tirx

from schedlib.analysis.contraction import Contraction
from schedlib.analysis.edits import (
    in_root_block,
    move_accesses,
    rewrite,
    sequence,
    substitute,
    with_parts,
)
from schedlib.analysis.ir import statements
from schedlib.analysis.reductions import product_types
from schedlib.analysis.stages import Access, Stage, guessed_volume, read_stages
from schedlib.graph.form import Context, Form, Level, Rewrite
from schedlib.graph.integers.values import BYTES, offset
from schedlib.intrinsics.micro_kernels import best_input_type, has_matrix_unit
from schedlib.target.cpu import cpu_of

# With fewer rows or columns, the extra pass over the other side costs what the instruction gains.
_ENOUGH = 32


def _rewrite(func: tirx.PrimFunc, context: Context) -> Rewrite | None:
    if not (wanted := best_input_type(cpu := cpu_of(context.target))):
        return None
    fixed = {func.params[position] for position in context.constants}
    for position, stage in enumerate(read_stages(func)):
        types, view = product_types(stage), Contraction.of(stage)
        if not types or types[2] != "int32" or not len(view.strips) == len(view.panels) == 1:
            continue
        (strip,), (panel,) = view.strips, view.panels
        is_wrong = strip.dtype in BYTES and strip.dtype != wanted and panel.dtype == "int8"
        is_whole = panel.is_plain and set(stage.reduced) <= panel.axes and len(stage.inputs) == 2
        if is_wrong and is_whole and panel.buffer not in fixed:
            pays = min(guessed_volume(view.outer_rows) * view.rows, view.columns) >= _ENOUGH
            pays = pays and not has_matrix_unit(cpu, types)  # That takes either sign.
            return Rewrite(_shifted(func, position, stage, strip, panel, wanted), pays)
    return None


OFFSET_DENSE = Form("offset", "the offset form", Level.FUNCTION, _rewrite, "dense")
OFFSET_CONV = Form("offset conv", "the offset form", Level.FUNCTION, _rewrite, "conv")


def _shifted(
    func: tirx.PrimFunc, position: int, stage: Stage, strip: Access, panel: Access, wanted: str
) -> tirx.PrimFunc:
    x, w = (te.placeholder(each.buffer.ty.shape, each.dtype) for each in (strip, panel))
    shift, kept = int(offset(strip.dtype, wanted)), [a for a in stage.spatial if a in panel.axes]

    def start(*index: ir.Var) -> ir.Expr:
        depth = [te.reduce_axis((0, axis.extent), "k") for axis in stage.reduced]
        places = zip([*kept, *stage.reduced], [*index, *(k.var for k in depth)], strict=True)
        at = substitute(list(panel.indices), {axis.var: place for axis, place in places})
        return te.sum(w(*at).astype("int32"), depth)

    moved = te.compute(
        x.shape, lambda *i: (x(*i).astype("int32") + shift).astype(wanted), "shifted"
    )
    ahead = te.create_prim_func(
        [x, w, moved, te.compute([a.extent for a in kept], start, "totals")]
    )
    inputs, (shifted, totals) = ahead.params[:2], ahead.params[2:]
    stages = substitute(ahead.body, dict(zip(inputs, (strip.buffer, panel.buffer), strict=True)))

    def started(block: s_tir.SBlock) -> s_tir.SBlock:
        place, init = [axis.var for axis in kept], block.init
        region = tirx.BufferRegion(totals, [ir.Range.from_min_extent(i, 1) for i in place])
        return with_parts(
            block,
            reads=[*substitute(block.reads, {strip.buffer: shifted}), region],
            init=tirx.BufferStore(init.buffer, totals[tuple(place)] * -shift, init.indices),
            body=move_accesses(block.body, {strip.buffer: lambda *at: (shifted, list(at))}),
        )

    root, nests = func.body.block, statements(func.body.block.body)
    nests[position] = sequence([stages.block.body, rewrite(nests[position], s_tir.SBlock, started)])
    return func.with_body(in_root_block(sequence(nests), [*root.alloc_buffers, shifted, totals]))
