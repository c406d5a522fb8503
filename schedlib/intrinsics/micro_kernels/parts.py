"""A float32 as a sum of bfloat16 parts, each the rounded remainder of those before it.

Two parts hold 16 bits of it, and three hold all 24. A part is given as 16 bits in a uint32.

A matrix unit takes subnormals for zero, and the parts of an infinity sum to NaN. So three parts
stand only for zero and the numbers from 2⁻⁴⁰ to 2⁴⁰, whose products' parts are all normal. For any
other, the first part is NaN, which marks each sum that it enters, and the other two hold its bits.
"""

from collections.abc import Callable, Sequence
from functools import reduce

from tvm import ir, tirx

EXACT_PARTS = 3
_HALF, _NAN, _INFINITY = 16, 0x7FC0, 0x7F800000
_LEAST, _GREATEST = (127 - 40) << 23, (127 + 40) << 23


def split(value: ir.Expr, count: int, name: Callable[[ir.Expr], ir.Expr]) -> list[ir.Expr]:
    """`name` binds a value that is used more than once."""
    bits = rest = name(tirx.reinterpret("uint32", value))
    size, parts = name(bits & _u(2**31 - 1)), []
    for _ in range(count):
        parts.append(name(_rounded(rest)))
        if len(parts) < count:
            rest = name(tirx.reinterpret("uint32", _float(rest) - value_of(parts[-1])))
    if count < EXACT_PARTS:
        return [tirx.Select(size > _u(_INFINITY), _u(_NAN), parts[0]), *parts[1:]]
    is_tame = tirx.Or(size == _u(0), tirx.And(size >= _u(_LEAST), size <= _u(_GREATEST)))
    marked = _u(_NAN), bits >> _u(_HALF), bits & _u(2**_HALF - 1)
    return [tirx.Select(is_tame, part, mark) for part, mark in zip(parts, marked, strict=True)]


def total_of(parts: Sequence[ir.Expr]) -> ir.Expr:
    """As a matrix unit sees them."""
    return reduce(tirx.Add, map(value_of, parts))


def joined(parts: Sequence[ir.Expr]) -> ir.Expr:
    """The number that three parts were split from."""
    first, high, low = parts
    return tirx.Select(first == _u(_NAN), _float(high << _u(_HALF) | low), total_of(parts))


def value_of(part: ir.Expr) -> ir.Expr:
    return _float(part << _u(_HALF))


def _rounded(bits: ir.Expr) -> ir.Expr:
    """To the nearest, and a tie to the even one."""
    return bits + (bits >> _u(_HALF) & _u(1)) + _u(2 ** (_HALF - 1) - 1) >> _u(_HALF)


def _float(bits: ir.Expr) -> ir.Expr:
    return tirx.reinterpret("float32", bits)


def _u(value: int) -> ir.Expr:
    return tirx.const(value, "uint32")
