"""A product with weights of 4 or 8 bits, in groups along the depth that each have a scale."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import ir, relax, te

from schedlib.analysis.packed_words import BLOCK, NibbleProduct, field, shift_of
from schedlib.graph.integers.values import nearest_byte
from schedlib.graph.rewriter import as_constant

TINY = 1e-30  # divides in place of the scale of zeros


@dataclass(frozen=True)
class GroupedWeights:
    """weights[k, n] = (codes[k, n] − zeros[g, n]) · scales[g, n], where g = k // group."""

    codes: np.ndarray  # uint8
    scales: np.ndarray
    zeros: np.ndarray | None  # uint8; None is the middle of the range
    bits: int
    group: int

    def dequantized(self) -> np.ndarray:
        def spread(values: np.ndarray) -> np.ndarray:
            return np.repeat(np.asarray(values, "float32"), self.group, 0)[: len(self.codes)]

        zeros = 2 ** (self.bits - 1) if self.zeros is None else spread(self.zeros)
        return (np.asarray(self.codes, "float32") - zeros) * spread(self.scales)

    @property
    def block(self) -> int:
        """The steps of the depth that the inner loop takes. They share a scale, and fill words."""
        return int(np.gcd(self.group, BLOCK))

    def operands(self) -> list[ir.Expr]:
        """The words as [block, word, column], and the scales and zeros of each group."""
        per_word, columns = 32 // self.bits, self.codes.shape[1]
        padded = np.pad(self.codes, [(0, -len(self.codes) % self.block), (0, 0)])
        fields = padded.reshape(-1, self.block // per_word, per_word, columns)
        words = np.zeros(fields[:, :, 0].shape, "uint32")
        for k in range(per_word):
            words |= fields[:, :, k].astype("uint32") << np.uint32(shift_of(k, self.bits))
        is_centred = self.zeros is None or (self.zeros == 2 ** (self.bits - 1)).all()
        zeros: list[Any] = [] if is_centred else [self.zeros]
        return [as_constant(x) for x in (words, np.asarray(self.scales, "float32"), *zeros)]


def grouped_matmul(
    builder: relax.BlockBuilder, x: ir.Expr, weights: GroupedWeights, rounds_inputs: bool
) -> ir.Expr:
    """With `rounds_inputs`, each block of `x` may be rounded to int8."""
    x = builder.normalize(x)
    dtype, block, bits = str(x.ty.dtype), weights.block, weights.bits
    if block % (32 // bits):
        return relax.op.matmul(x, as_constant(weights.dequantized().astype(dtype)))
    shape, depth = list(x.ty.shape.values), len(weights.codes)
    blocks, blocks_in_group = -(-depth // block), weights.group // block
    x = x if dtype == "float32" else relax.op.astype(x, "float32")
    if depth % block:
        x = relax.op.nn.pad(x, [0] * (2 * len(shape) - 1) + [-depth % block])
    inputs = [builder.emit(relax.op.reshape(x, [*shape[:-1], blocks, block]))]
    if rounds_inputs and bits == 4 and block == BLOCK:
        rounded = builder.emit_te(_round_blocks, inputs[0], primfunc_name_hint="round_blocks")
        inputs = [builder.emit(rounded[i]) for i in range(3)]

    def product(inputs: list[te.Tensor], words: te.Tensor, *affine: te.Tensor) -> te.Tensor:
        b, k = (
            te.reduce_axis((0, words.shape[0]), "b"),
            te.reduce_axis((0, inputs[0].shape[-1]), "k"),
        )

        def element(*index: ir.Var) -> ir.Expr:
            *row, n = index
            value, word = inputs[0](*row, b, k), words[b, k // (32 // bits), n]
            scale, *zero = (tensor[b // blocks_in_group, n] for tensor in affine)
            if len(inputs) > 1:
                own_scale, total = (tensor(*row, b) for tensor in inputs[1:])
                parts = NibbleProduct(
                    value, word, total, [own_scale, scale], next(iter(zero), None)
                )
                return te.sum(parts.term(k.var), [b, k])
            whole = field(word, k.var, bits) - (
                zero[0].astype("int32") if zero else 2 ** (bits - 1)
            )
            return te.sum(value * (whole.astype("float32") * scale), [b, k])

        return te.compute([*inputs[0].shape[:-2], words.shape[2]], element, "matmul")

    result = builder.emit_te(
        product, inputs, *weights.operands(), primfunc_name_hint="grouped_matmul"
    )
    return result if dtype == "float32" else relax.op.astype(result, dtype)


def _round_blocks(x: te.Tensor) -> list[te.Tensor]:
    """The last axis as int8, its scale, and the sum of those integers. NaN stays in the scale."""
    rows, k, again = x.shape[:-1], *(te.reduce_axis((0, x.shape[-1]), "k") for _ in range(2))
    largest = te.compute(rows, lambda *i: te.max(te.abs(x(*i, k)), k), "largest")
    scale = te.compute(rows, lambda *i: largest(*i) / 127, "scale")

    def rounded(*i: ir.Var) -> ir.Expr:
        return nearest_byte(x(*i) * (127 / (largest(*i[:-1]) + TINY)), 0, "int8")

    whole = te.compute(x.shape, rounded, "rounded")
    total = te.compute(rows, lambda *i: te.sum(whole(*i, again).astype("int32"), again), "total")
    return [whole, scale, total]
