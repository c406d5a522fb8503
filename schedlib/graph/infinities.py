"""Rewrites of what TVM lowers wrongly, or not at all, where an infinity arises."""

from typing import Any

import numpy as np
from tvm import ir, relax, te, topi

from schedlib.analysis.ir import op_name, static
from schedlib.graph.folding import CONVOLUTIONS
from schedlib.graph.rewriter import Graph, as_constant, constant, is_constant, shape_of


def takes_a_zero(call: Any) -> bool:
    """Whether it divides by the number 0.0, or multiplies by it."""
    operands = {"divide": slice(1, 2), "multiply": slice(2)}.get(op_name(call))
    return operands is not None and any(map(_is_zero, list(call.args)[operands]))


def hide_zeros(graph: Graph, call: Any) -> ir.Expr | None:
    """TVM refuses such a quotient, and takes such a product for 0 even of NaN."""
    if not takes_a_zero(call):
        return None
    x, number = call.args if _is_zero(call.args[1]) else reversed(call.args)
    zero = np.asarray(constant(number))
    if op_name(call) == "divide":
        return x * as_constant(np.asarray(np.copysign(np.inf, np.float64(zero)), zero.dtype))
    return x * as_constant(zero.reshape(1)) if x.ty.ndim > 0 else None


def _is_zero(value: ir.Expr) -> bool:
    is_number = is_constant(value) and not value.ty.ndim and "float" in str(value.ty.dtype)
    return is_number and not constant(value)


def undilate_weights(graph: Graph, call: Any) -> ir.Expr | None:
    """A dilated transposed convolution, as a dilated convolution of its input spread out.

    TVM spreads out the weights with zeros instead, and each of those turns an infinity into NaN.
    """
    name = op_name(call).removesuffix("_transpose")
    if name == op_name(call) or name not in CONVOLUTIONS or shape_of(call.args[0]) is None:
        return None
    attrs, kernel = call.attrs, [static(n) for n in shape_of(call.args[1]) or [None]]
    is_plain = attrs.data_layout[:2] == attrs.out_layout[:2] == "NC"
    if not is_plain or attrs.kernel_layout[:2] != "IO" or None in kernel:
        return None
    (inputs, outputs, *sizes), groups = map(int, shape_of(call.args[1]) or []), attrs.groups
    if all(size == 1 or gap == 1 for size, gap in zip(sizes, attrs.dilation, strict=True)):
        return None
    rank = len(sizes)
    reach = [(size - 1) * int(gap) for size, gap in zip(sizes, attrs.dilation, strict=True)]
    before = [reach[d] - int(attrs.padding[d]) for d in range(rank)]
    after = [reach[d] - int(attrs.padding[rank + d] - attrs.output_padding[d]) for d in range(rank)]

    def spread(x: te.Tensor) -> te.Tensor:
        return topi.nn.pad(
            topi.nn.dilate(x, [1, 1, *attrs.strides]), [0, 0, *before], [0, 0, *after]
        )

    def flipped(weights: te.Tensor) -> te.Tensor:
        def element(out: Any, channel: Any, *taps: Any) -> Any:
            mirrored = (size - 1 - tap for size, tap in zip(sizes, taps, strict=True))
            return weights(out // outputs * (inputs // groups) + channel, out % outputs, *mirrored)

        shape = relax.ShapeExpr([outputs * groups, inputs // groups, *sizes]).values
        return te.compute(list(shape), lambda *index: element(*index), "flipped")

    operands = (
        graph.builder.emit_te(f, x) for f, x in zip((spread, flipped), call.args, strict=True)
    )
    convolve = getattr(relax.op.nn, name.removeprefix("nn."))
    return convolve(
        *operands, dilation=list(attrs.dilation), groups=groups, out_dtype=str(call.ty.dtype)
    )
