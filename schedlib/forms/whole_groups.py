"""A convolution of too few channels for the CPU's dot products, such as an image's three.

Channels of zeros fill up the group that one instruction takes. Both sides get them, so nothing
that the original does not multiply is multiplied.
"""

from functools import partial

import numpy as np
from tvm import ir, te, tirx

from schedlib.analysis.edits import constant_like, substitute, with_stage
from schedlib.analysis.ir import static
from schedlib.analysis.reductions import product_types, slides
from schedlib.analysis.stages import Access, Stage, read_stages
from schedlib.graph.form import Context, Form, Level, Rewrite, convertible
from schedlib.intrinsics.micro_kernels import MICRO_KERNELS, has_matrix_unit
from schedlib.target.cpu import cpu_of


def _rewrite(func: tirx.PrimFunc, context: Context) -> Rewrite | None:
    fixed, cpu = convertible(func, context.constants), cpu_of(context.target)
    kernels = [kernel for kernel in MICRO_KERNELS.values() if kernel.runs_on(cpu)]
    for position, stage in enumerate(read_stages(func)):
        if not (types := product_types(stage)) or len(stage.reads) != 2 or not stage.reduced:
            continue
        (image, weights), channel = stage.reads, stage.reduced[-1]
        group = min(max((k.group for k in kernels if types in k.types), default=1), 4)
        if not channel.is_static or channel.size % group == 0 or weights.buffer not in fixed:
            continue
        places = [operand.plain_dimension(channel) for operand in stage.reads]
        is_whole = all(
            d is not None and static(operand.buffer.ty.shape[d]) == channel.size
            for operand, d in zip(stage.reads, places, strict=True)
        )
        if is_whole and slides(stage, image):
            widths = [
                (0, -channel.size % group * (d == places[1])) for d in range(len(weights.indices))
            ]
            filled = _filled(func, position, stage, channel.size + -channel.size % group)
            # Among many channels, the few that are left over cost less than the copy.
            # A matrix unit takes its groups across the taps.
            pays = channel.size < 4 * group and not has_matrix_unit(cpu, types)
            return Rewrite(filled, pays, {fixed[weights.buffer]: partial(np.pad, pad_width=widths)})
    return None


WHOLE_GROUPS = Form("whole groups", "whole groups of channels", Level.FUNCTION, _rewrite, "conv")


def _filled(func: tirx.PrimFunc, position: int, stage: Stage, channels: int) -> tirx.PrimFunc:
    (image, weights), (output,), channel = stage.reads, stage.writes, stage.reduced[-1]
    extent, place = constant_like(channel.var, channels), image.dimensions(channel)[0]

    def wider(operand: Access) -> list[ir.Expr]:
        along = operand.dimensions(channel)
        return [extent if d in along else n for d, n in enumerate(operand.buffer.ty.shape)]

    def or_zero(*at: ir.Var) -> ir.Expr:
        return tirx.if_then_else(at[place] < channel.extent, x(*at), tirx.const(0, image.dtype))

    def element(*index: ir.Var) -> ir.Expr:
        depth = [te.reduce_axis((0, extent if a is channel else a.extent)) for a in stage.reduced]
        names = dict(zip(output.indices, index, strict=True))
        names |= {axis.var: k.var for axis, k in zip(stage.reduced, depth, strict=True)}
        left, right = (
            tensor(*substitute(list(operand.indices), names)).astype(output.dtype)
            for tensor, operand in ((padded, image), (w, weights))
        )
        return te.sum(left * right, depth)

    x = te.placeholder(image.buffer.ty.shape, image.dtype)
    w, padded = te.placeholder(wider(weights), weights.dtype), te.compute(wider(image), or_zero)
    inner = te.create_prim_func([x, w, te.compute(output.buffer.ty.shape, element, "conv")])
    return with_stage(func, position, inner, [image.buffer, weights.buffer, output.buffer])
