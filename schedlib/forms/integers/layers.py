"""A matmul and a convolution on bytes, seen alike: each column of weights gives one channel."""

from typing import Any

import numpy as np
from tvm import ir, relax, te, topi

from schedlib.graph.integers.values import (
    Quantized,
    Value,
    expression,
    is_single,
    is_zero,
    ranked,
    reshaped,
)
from schedlib.graph.rewriter import Graph, as_constant


class Matmul:
    def __init__(self, graph: Graph, call: ir.Call):
        self.graph, self.call = graph, call

    def takes(self, x: Quantized, w: Quantized) -> bool:
        """Nothing may vary along the depth."""
        parts = [ranked(part, 2) for part in (w.zero, w.scale) if part is not None]
        is_by_column = w.data.ndim == 2 and all(part.shape[0] == 1 for part in parts)
        return x.is_per_tensor and x.data.ty.ndim >= 2 and is_by_column

    def product(self, x: Quantized, weights: np.ndarray) -> ir.Expr:
        return self.graph.emit(relax.op.matmul(x.data, as_constant(weights), out_dtype="int32"))

    def input_sums(self, x: Quantized, weights: np.ndarray) -> ir.Expr:
        wide = relax.op.astype(x.data, "int32")
        return self.graph.emit(relax.op.sum(self.graph.emit(wide), -1, keepdims=True))

    def weight_sums(self, weights: np.ndarray) -> np.ndarray:
        return weights.sum(0, dtype="int32")

    def by_channel(self, values: np.ndarray) -> np.ndarray:
        return values.ravel()


class Convolution(Matmul):
    """Of the importers' layout. It runs with channels last, and its border holds the zero point."""

    def takes(self, x: Quantized, w: Quantized) -> bool:
        attrs, parts = self.call.attrs, [part for part in (w.zero, w.scale) if part is not None]
        is_usual = attrs.data_layout == attrs.out_layout == "NC" + attrs.kernel_layout[2:]
        is_usual = is_usual and attrs.kernel_layout[:2] == "OI" and attrs.kernel_layout.isupper()
        is_by_channel = all(is_single(ranked(part, w.data.ndim)[0]) for part in parts)
        return is_usual and x.is_per_tensor and is_by_channel

    def product(self, x: Quantized, weights: np.ndarray) -> ir.Expr:
        graph, attrs, rank = self.graph, self.call.attrs, weights.ndim
        window, pads = attrs.kernel_layout[2:], [int(n) for n in attrs.padding]

        def convolve(image: te.Tensor, kernel: te.Tensor, *zero: te.Tensor) -> te.Tensor:
            before, after = ([0, *side, 0] for side in (pads[: rank - 2], pads[rank - 2 :]))
            border: Any = zero[0]().astype(image.dtype) if zero else 0
            padded = topi.nn.pad(image, before, after, border) if any(pads) else image
            steps = [[int(n) for n in each] for each in (attrs.strides, attrs.dilation)]
            layouts = f"N{window}C", f"{window}IO"
            return topi.nn.conv(
                padded, kernel, steps[0], 0, steps[1], attrs.groups, *layouts, "int32"
            )

        image = graph.emit(graph.permute(x.data, [0, *range(2, rank), 1]))
        operands: list[Value] = [image, weights.transpose(*range(2, rank), 1, 0)]
        if any(pads) and not is_zero(x.zero):
            operands.append(reshaped(graph, x.zero, []))
        call = graph.builder.call_te(
            convolve, *map(expression, operands), primfunc_name_hint="conv"
        )
        return graph.emit(graph.permute(graph.emit(call), [0, rank - 1, *range(1, rank - 1)]))

    def input_sums(self, x: Quantized, weights: np.ndarray) -> ir.Expr:
        """One channel of ones serves them all, unless they read different groups."""
        return self.product(
            x, np.ones_like(weights[:1] if self.call.attrs.groups == 1 else weights)
        )

    def weight_sums(self, weights: np.ndarray) -> np.ndarray:
        return weights.reshape(len(weights), -1).sum(1, dtype="int32")

    def by_channel(self, values: np.ndarray) -> np.ndarray:
        return values.reshape(-1, *[1] * (self.call.ty.ndim - 2))
