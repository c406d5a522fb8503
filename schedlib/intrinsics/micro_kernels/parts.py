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
Namer = Callable[[ir.Expr], ir.Expr]
_HALF, _NAN = 16, 0x7FC0
_LEAST, _GREATEST = (127 - 40) << 23, (127 + 40) << 23


def split(value: ir.Expr, count: int, name: Namer) -> list[ir.Expr]:
    """`name` binds a value that is used more than once."""
    return {1: _in_one, 2: _in_two, EXACT_PARTS: _in_three}[count](name(value), name)


def _in_one(value: ir.Expr, _: Namer) -> list[ir.Expr]:
    return [tirx.Select(tirx.isnan(value), _u(_NAN), _rounded(value))]


def _in_two(value: ir.Expr, name: Namer) -> list[ir.Expr]:
    """In the fewest instructions. Adding to a NaN's bits may lose it, so the remainder, which is
    then NaN too, is rounded by scaling it up by about half of its last place.
    """
    first = name(_bits(value) + _u(2 ** (_HALF - 1)) >> _u(_HALF))
    return [first, _bits((value - value_of(first)) * (1 + 2**-8.5)) >> _u(_HALF)]


def _in_three(value: ir.Expr, name: Namer) -> list[ir.Expr]:
    parts, rest = [], value
    for _ in range(EXACT_PARTS - 1):
        parts.append(name(_rounded(rest)))
        rest = name(rest - value_of(parts[-1]))
    parts.append(_bits(rest) >> _u(_HALF))
    size = name(_bits(value) & _u(2**31 - 1))
    is_tame = tirx.Or(size == _u(0), tirx.And(size >= _u(_LEAST), size <= _u(_GREATEST)))
    marked = _u(_NAN), _bits(value) >> _u(_HALF), _bits(value) & _u(2**_HALF - 1)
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


def _rounded(value: ir.Expr) -> ir.Expr:
    """To the nearest, and a tie to the even one."""
    bits = _bits(value)
    return bits + (bits >> _u(_HALF) & _u(1)) + _u(2 ** (_HALF - 1) - 1) >> _u(_HALF)


def _bits(value: ir.Expr) -> ir.Expr:
    return tirx.reinterpret("uint32", value)


def _float(bits: ir.Expr) -> ir.Expr:
    return tirx.reinterpret("float32", bits)


def _u(value: int) -> ir.Expr:
    return tirx.const(value, "uint32")
