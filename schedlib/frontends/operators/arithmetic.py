"""Remainders, quotients and other elementwise operators that TVM's own get wrong."""

from tvm import ir
from tvm.relax import op

from schedlib.analysis.ir import bytes_of
from schedlib.frontends.emitter import Emitter, number, type_of
from schedlib.graph.rewriter import constant


def remainder(emit: Emitter, x: ir.Expr, y: ir.Expr) -> ir.Expr:
    """With the divisor's sign. For floats TVM takes x − ⌊x/y⌋·y, which rounding ruins."""
    if "float" not in (dtype := type_of(x)):
        return op.floor_mod(x, y)
    rest, zero = op.mod(x, y), number(0, dtype)
    differs = op.logical_xor(op.less(rest, zero), op.less(y, zero))
    signed_zero = op.where(op.less(y, zero), number(-0.0, dtype), zero)
    return op.where(op.equal(rest, zero), signed_zero, op.where(differs, rest + y, rest))


def floor_divide(emit: Emitter, x: ir.Expr, y: ir.Expr) -> ir.Expr:
    """A rounded quotient may reach an integer that the true one falls short of: 1 // 0.1 is 9."""
    if "float" not in (dtype := type_of(x)):
        return op.floor_divide(x, y)
    rest, zero, one = emit(op.mod(x, y)), number(0, dtype), number(1, dtype)
    is_over = op.less(op.sign(rest) * op.sign(y), zero)
    whole = op.round((x - rest) / y) - op.where(is_over, one, zero)
    return op.where(op.equal(y, zero), x / y, whole)


def integer_power(emit: Emitter, base: ir.Expr, exponent: ir.Expr, bits: int = 6) -> ir.Expr:
    """By squaring for so many `bits` of the exponent, since a double would lose digits.

    A negative power is 0, 1 or -1.
    """
    real = op.power(op.astype(base, "float64"), op.astype(exponent, "float64"))
    if "float" in type_of(exponent):
        return op.astype(real, type_of(base))
    result, square, count = op.ones_like(base), base, op.astype(exponent, "int64")
    for bit in range(bits):
        is_set = op.not_equal(op.bitwise_and(count, number(1 << bit, "int64")), number(0, "int64"))
        result, square = op.where(is_set, result * square, result), square * square
    is_usual = op.equal(op.right_shift(count, number(bits, "int64")), number(0, "int64"))
    return op.where(is_usual, result, op.astype(real, type_of(base)))


def shift(x: ir.Expr, amount: ir.Expr, is_left: bool) -> ir.Expr:
    """LLVM leaves a shift by the whole width undefined."""
    move, dtype = op.left_shift if is_left else op.right_shift, type_of(x)
    bits, known = 8 * bytes_of(dtype), constant(amount)
    if known is not None and ((known >= 0) & (known < bits)).all():
        return move(x, amount)
    last, zero = number(bits - 1, dtype), number(0, dtype)
    fits = op.logical_and(op.greater_equal(amount, zero), op.less_equal(amount, last))
    moved = move(x, op.where(fits, amount, last))
    return op.where(fits, moved, zero) if is_left or "uint" in dtype else moved
