"""float32 `exp`, `log`, `sin` and their kind as plain arithmetic, which vectorizes.

The listed coefficients are minimax fits of relative error. `log`, `sin` and `cos` are series in
float64, and so round as libm's do. docs/schedules.md gives the error bounds.
Every limit is applied by a comparison that is false for NaN, so NaN comes out as NaN.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

from tvm import ir, tirx

from schedlib.analysis.edits import rewrite
from schedlib.analysis.ir import dtype_of, op_name
from schedlib.analysis.loops import let
from schedlib.schedules.writing import real

# (exp(r) - 1 - r) / r² on |r| ≤ ln(2)/2, lowest power first.
_EXP = (0.499999934, 0.1666652, 0.0416683958, 0.00836879682, 0.00138144331)
# f(x) / x as a ratio of polynomials in x², up to where f(x) rounds to 1.
_ERF = (
    3.92,
    (1.12837915, 0.190406735, 0.0527487636, 0.00376562969, 0.000284883218, 2.05008798e-06),
    (1.0, 0.502076316, 0.114109227, 0.0149692421, 0.00116253897, 3.80917479e-05),
)
_TANH = (
    9.02,
    (1.0, 0.133797207, 0.00349403777, 2.05835304e-05, 1.33191332e-08),
    (1.0, 0.46713036, 0.0258710856, 0.000328309793, 7.76204596e-07),
)
# ln(2) in two parts. The first has few enough bits that its product with any exponent is exact.
_LN2_HIGH = 45426 / 65536
_LN2_LOW = math.log(2) - _LN2_HIGH
# Adding this leaves a small number, rounded to an integer, in the low bits of the sum.
_ROUNDER, _ROUNDER_BITS = 1.5 * 2**23, 0x4B400000
# Results below this would be subnormal, which costs a hundred cycles on many CPUs. They are 0.
_EXP_LOWEST, _EXP_HIGHEST = -86.98, 89.0
# atanh(s) / s and sin(r) / r, in the square of each.
_ATANH = [1 / (2 * n + 1) for n in range(7)]
_SINE = [(-1) ** n / math.factorial(2 * n + 1) for n in range(8)]
_ROOT_HALF_BITS = 0x3FE6A09E667F3BCD
# 1/2π, 28 bits at a time, so that the product of each with any float32 is exact in float64.
_TURNS = (0x28BE60D, 0xB939105, 0x4A7F09D, 0x5F47D4D, 0x377036D, 0x8A5664F, 0x10E4107)
# What LLVM has no instruction for.
_LIBM = {"cosh", "sinh", "acos", "asin", "atan", "acosh", "asinh", "erf", "log1p"}
_LIBM |= {"atan2", "hypot", "copysign"}


def inline_math(body: tirx.Stmt) -> tirx.Stmt:
    def inline(call: ir.Call) -> ir.Expr:
        function = INLINED.get(op_name(call))
        if op_name(call) == "pow" and getattr(call.args[1], "value", None) in (3, 4):
            function = partial(_power, exponent=int(call.args[1].value))  # GELU has a cube.
        if function is None or dtype_of(call) not in ("float16", "float32"):
            return call
        return let(call.args[0].astype("float32"), function).astype(dtype_of(call))

    return rewrite(body, ir.Call, inline)


def _power(x: ir.Expr, exponent: int) -> ir.Expr:
    return x * x * (x if exponent == 3 else x * x)


def call_lane_by_lane(body: tirx.Stmt) -> tirx.Stmt:
    """TVM cannot lower these for float16, nor some once it has vectorized them. By name it can."""

    def by_name(call: ir.Call) -> ir.Expr:
        name, dtype = op_name(call), dtype_of(call) if op_name(call) in _LIBM else ""
        if dtype not in ("float16", "float32", "float64"):
            return call
        wide, suffix = ("float64", "") if dtype == "float64" else ("float32", "f")
        operands = (operand.astype(wide) for operand in call.args)
        return tirx.call_pure_extern(wide, name + suffix, *operands).astype(dtype)

    return rewrite(body, ir.Call, by_name)


def _exp(x: ir.Expr) -> ir.Expr:
    return tirx.Select(x < real(_EXP_LOWEST), real(0), _bounded_exp(x))


def _bounded_exp(x: ir.Expr) -> ir.Expr:
    """2ⁿ·exp(r), where r = x − n·ln(2). It never falls to 0."""

    def scaled(bounded: ir.Expr, n: ir.Expr) -> ir.Expr:
        whole = n.astype("float32")
        # n reaches 128, whose power of two is not a float, so scale by 2ⁿ⁻¹ and then by 2.
        half_scale = tirx.reinterpret("float32", (n + 126) << 23)
        rest = whole * real(-_LN2_LOW) + (whole * real(-_LN2_HIGH) + bounded)
        return let(rest, lambda r: _polynomial([2, 2, *(2 * c for c in _EXP)], r)) * half_scale

    def reduced(bounded: ir.Expr) -> ir.Expr:
        rounded = tirx.reinterpret("int32", bounded * real(math.log2(math.e)) + real(_ROUNDER))
        return let(rounded - _ROUNDER_BITS, lambda n: scaled(bounded, n))

    return let(_clamp(x, _EXP_LOWEST, _EXP_HIGHEST), reduced)


def _sigmoid(x: ir.Expr) -> ir.Expr:
    return real(1) / (real(1) + let(-x, _bounded_exp))


def _saturating(
    limit: float, above: Sequence[float], below: Sequence[float]
) -> Callable[[ir.Expr], ir.Expr]:
    """An odd function that rises to exactly 1."""

    def function(x: ir.Expr) -> ir.Expr:
        ratio = let(x * x, lambda square: _polynomial(above, square) / _polynomial(below, square))
        value = let(x * ratio, lambda y: _clamp(y, -1, 1))
        value = tirx.Select(x < real(-limit), real(-1), value)
        return tirx.Select(x > real(limit), real(1), value)

    return function


def _log(x: ir.Expr) -> ir.Expr:
    """n·ln(2) + 2·atanh((m − 1) / (m + 1)), where x = 2ⁿ·m and √½ ≤ m < √2."""

    def series(s: ir.Expr) -> ir.Expr:
        return s * let(s * s, partial(_polynomial, [2 * c for c in _ATANH]))

    def of_bits(above: ir.Expr) -> ir.Expr:
        least = tirx.const(_ROOT_HALF_BITS, "int64")
        m = tirx.reinterpret("float64", (above & tirx.const(2**52 - 1, "int64")) + least)
        n = (above >> 52).astype("int32").astype("float64")
        rest = let(m, lambda m: let((m - _double(1)) / (m + _double(1)), series))
        return n * _double(math.log(2)) + rest

    bits = tirx.reinterpret("int64", x.astype("float64"))
    value = let(bits - tirx.const(_ROOT_HALF_BITS, "int64"), of_bits).astype("float32")
    value = tirx.Select(x < real(math.inf), value, x)
    value = tirx.Select(x <= real(0), real(-math.inf), value)
    return tirx.Select(x < real(0), real(math.nan), value)


def _sine(x: ir.Expr, phase: float = 0) -> ir.Expr:
    """sin(x + 2π·phase). Whole turns are dropped exactly, however large x is."""

    def nearest(number: ir.Expr) -> ir.Expr:
        return tirx.floor(number + _double(0.5))  # TVM does not vectorize `nearbyint`.

    def fraction(turns: ir.Expr) -> ir.Expr:
        return let(turns, lambda t: t - nearest(t))

    def in_turns(wide: ir.Expr) -> ir.Expr:
        parts = [wide * _double(bits / 2 ** (28 * i)) for i, bits in enumerate(_TURNS, 1)]
        return sum(map(fraction, parts[1:]), fraction(parts[0]) + _double(phase))

    def series(r: ir.Expr) -> ir.Expr:
        return r * let(r * r, partial(_polynomial, _SINE))

    def of_halves(halves: ir.Expr) -> ir.Expr:
        whole = nearest(halves)
        sign = _double(1) - _double(4) * tirx.abs(fraction(whole * _double(0.5)))
        return sign * let((halves - whole) * _double(math.pi), series)

    value = let(let(x.astype("float64"), in_turns) * _double(2), of_halves).astype("float32")
    return value if phase else tirx.Select(tirx.EQ(x, real(0)), x, value)


def _double(value: float) -> ir.Expr:
    return tirx.const(value, "float64")


def _polynomial(coefficients: Sequence[float], x: ir.Expr) -> ir.Expr:
    value = tirx.const(coefficients[-1], dtype_of(x))
    for coefficient in reversed(coefficients[:-1]):
        value = value * x + tirx.const(coefficient, dtype_of(x))
    return value


def _clamp(x: ir.Expr, low: float, high: float) -> ir.Expr:
    below_high = tirx.Select(real(high) < x, real(high), x)
    return let(below_high, lambda y: tirx.Select(y < real(low), real(low), y))


INLINED = {"exp": _exp, "sigmoid": _sigmoid, "erf": _saturating(*_ERF), "tanh": _saturating(*_TANH)}
INLINED |= {"log": _log, "sin": _sine, "cos": partial(_sine, phase=0.25)}
