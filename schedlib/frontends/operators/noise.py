"""Random numbers. Each is a hash of a seed and of its place, so a library keeps no state."""

import math
from collections.abc import Sequence
from typing import Any

from tvm import ir, tirx

from schedlib.frontends.emitter import Emitter
from schedlib.frontends.extents import Extent, expression, flat_index

# SplitMix64's: the step of its counter, and its two multipliers.
_STEP, _FIRST, _SECOND = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB


def derived_seed(emit: Emitter, seed: ir.Expr, stream: ir.Expr) -> ir.Expr:
    """Another seed for each value of `stream`. All three are int64 scalars."""

    def element(_: list[Any], seed: Any, stream: Any) -> Any:
        return tirx.reinterpret("int64", _hashed(seed(), stream()))

    return emit.compute([], element, seed, stream, name="seed")


def uniform(emit: Emitter, seed: ir.Expr, shape: Sequence[Extent], dtype: str) -> ir.Expr:
    """From 0 to under 1, in steps that `dtype` holds exactly."""
    bits = {"float16": 11, "bfloat16": 8, "float32": 24, "float64": 53}[dtype]
    wide = "float64" if dtype == "float64" else "float32"

    def element(at: list[Any], seed: Any, shape: list[Any]) -> Any:
        word = _hashed(seed(), expression(flat_index(at, shape)))
        return _fraction(word >> _word(64 - bits), bits, wide).astype(dtype)

    return emit.compute(shape, element, seed, list(shape), name="uniform")


def normal(emit: Emitter, seed: ir.Expr, shape: Sequence[Extent], dtype: str) -> ir.Expr:
    """By Box and Muller's transform."""

    def element(at: list[Any], seed: Any, shape: list[Any]) -> Any:
        word = _hashed(seed(), expression(flat_index(at, shape)))
        size = _fraction((word >> _word(32)) + _word(1), 32, "float32")
        turn = _fraction(word & _word(2**24 - 1), 24, "float32")
        return (tirx.sqrt(-2.0 * tirx.log(size)) * tirx.cos(turn * (2 * math.pi))).astype(dtype)

    return emit.compute(shape, element, seed, list(shape), name="normal")


def _hashed(seed: ir.Expr, place: ir.Expr) -> ir.Expr:
    start, count = (tirx.reinterpret("uint64", x) for x in (seed, place + 1))
    word = start + count * _word(_STEP)
    for shift, factor in ((30, _FIRST), (27, _SECOND)):
        word = (word ^ word >> _word(shift)) * _word(factor)
    return word ^ word >> _word(31)


def _fraction(whole: ir.Expr, bits: int, dtype: str) -> ir.Expr:
    return whole.astype("int64").astype(dtype) * tirx.const(2.0**-bits, dtype)


def _word(value: int) -> ir.Expr:
    return tirx.const(value, "uint64")
