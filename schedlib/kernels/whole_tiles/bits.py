"""Operands as a matrix unit reads them: bytes, or parts of bfloat16. Each is given in a uint32."""

from collections.abc import Sequence
from typing import Any

from tvm import ir, tirx

from schedlib.analysis.ir import dtype_of, op_name
from schedlib.intrinsics.micro_kernels import parts
from schedlib.intrinsics.micro_kernels.kernel import MicroKernel
from schedlib.schedules.writing import Writer


def width_of(kernel: MicroKernel) -> int:
    """In bits. A group fills a word."""
    return 32 // kernel.group


def encoded(w: Writer, value: ir.Expr) -> list[ir.Expr]:
    if "int" in dtype_of(value):
        return [(value.astype("int32") & 0xFF).astype("uint32")]
    if dtype_of(value) == "bfloat16" and w.kernel.parts == 1:
        return [_as_it_is(value).astype("uint32")]
    return parts.split(value.astype("float32"), w.kernel.parts, w.bind)


def decoded(bits: Sequence[ir.Expr], dtype: str) -> ir.Expr:
    if "float" in dtype:
        return parts.total_of(bits)
    byte = bits[0].astype("int32")
    return (byte ^ 128) - 128 if dtype == "int8" else byte


def member_of(word: ir.Expr, member: Any, kernel: MicroKernel) -> ir.Expr:
    width = width_of(kernel)
    return word >> (member * width).astype("uint32") & tirx.const(2**width - 1, "uint32")


def _as_it_is(value: ir.Expr) -> ir.Expr:
    """Taken where it is loaded, since a bfloat16 that is chosen would be rounded again."""
    if op_name(value) != "if_then_else":
        return tirx.reinterpret("uint16", value)
    condition, *sides = value.args
    return tirx.if_then_else(condition, *map(_as_it_is, sides))
