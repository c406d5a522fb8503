"""Weights of 4 or 8 bits that share 32-bit words: how they are spelled, and recognizing that."""

from dataclasses import dataclass
from typing import Any

from tvm import ir, tirx

from schedlib.analysis.edits import constant_like
from schedlib.analysis.ir import dtype_of, find, same, static, variables
from schedlib.analysis.reducers import adds_to_own
from schedlib.analysis.stages import Stage

BLOCK = 32  # inputs that share a scale when they are rounded, and that one step multiplies
MIDDLE = 8  # the zero point of 4-bit weights that have none


def shift_of(k: Any, bits: int) -> Any:
    """Where weight `k` lies in its word. One mask then gives four neighbours as bytes."""
    return k % 4 * 8 + (k % 8 // 4 * 4 if bits == 4 else 0)


def field(word: ir.Expr, k: ir.Expr, bits: int) -> ir.Expr:
    shifted = word >> shift_of(k, bits).astype("uint32")
    return (shifted & tirx.const(2**bits - 1, "uint32")).astype("int32")


def fields_in_a_word(stage: Stage) -> int:
    """How many steps of the depth read the same word. It is 1 for ordinary operands."""
    k = stage.reduced[-1].var
    words = [read.indices for read in stage.reads if read.dtype == "uint32"]
    divisors = [q.b for q in find(words, tirx.FloorDiv) if q.a.same_as(k)]
    return max((int(n.value) for n in divisors if isinstance(n, tirx.IntImm)), default=1)


@dataclass(frozen=True)
class NibbleProduct:
    """A block of int8 inputs against a block of 4-bit weights. Each part has a type of its own."""

    inputs: ir.Expr
    words: ir.Expr
    total: ir.Expr  # of the block's inputs
    scales: list[ir.Expr]
    zero: ir.Expr | None

    def term(self, k: ir.Expr) -> ir.Expr:
        """The zero point's whole share is taken in the first step."""
        excess = tirx.Select(k == constant_like(k, 0), self.excess, 0)
        return self.scaled(self.inputs.astype("int32") * field(self.words, k, 4) - excess)

    @property
    def excess(self) -> ir.Expr:
        """What the zero point adds to a block's sum."""
        return self.total * (MIDDLE if self.zero is None else self.zero.astype("int32"))

    def scaled(self, whole: ir.Expr) -> ir.Expr:
        return whole.astype("float32") * (self.scales[0] * self.scales[1])

    @classmethod
    def among(cls, loads: list[ir.TensorLoad]) -> "NibbleProduct | None":
        types = ("int8", "uint32", "int32", "float32", "uint8")
        *singles, scales, zeros = ([x for x in loads if dtype_of(x) == dtype] for dtype in types)
        if any(len(found) != 1 for found in singles) or len(scales) != 2 or len(zeros) > 1:
            return None
        (inputs,), (words,), (total,) = singles
        return cls(inputs, words, total, scales, zeros[0] if zeros else None)

    @classmethod
    def is_summed_by(cls, stage: Stage) -> bool:
        if not adds_to_own(store := stage.block.body):
            return False
        parts = cls.among(find(store.value.b, ir.TensorLoad))
        if not parts or not stage.reduced or static((k := stage.reduced[-1]).extent) != BLOCK:
            return False
        steady = [parts.total, parts.scales, parts.zero, parts.inputs.indices[:-1]]
        *leading, word, column = parts.words.indices
        is_laid_out = parts.inputs.indices[-1].same_as(k.var) and same(word, k.var // 8)
        is_laid_out = is_laid_out and k.var not in variables([steady, leading, column])
        return is_laid_out and same(store.value.b, parts.term(k.var))
