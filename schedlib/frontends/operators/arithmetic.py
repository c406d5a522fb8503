"""Remainders, quotients and other elementwise operators that TVM's own get wrong."""

from typing import Any

from tvm import ir, te, tirx
from tvm.relax import op
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as T

from schedlib.analysis.ir import bytes_of
from schedlib.frontends.emitter import Emitter, number, type_of
from schedlib.frontends.extents import product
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


def integer_power(emit: Emitter, base: ir.Expr, exponent: ir.Expr) -> ir.Expr:
    """By squaring, since a double holds only 53 bits. A negative power is 0, 1 or -1."""
    real = op.power(op.astype(base, "float64"), op.astype(exponent, "float64"))
    if "float" in type_of(exponent):
        return op.astype(real, type_of(base))
    result, square, count = op.ones_like(base), base, op.astype(exponent, "int64")
    for bit in range(6):
        is_set = op.not_equal(op.bitwise_and(count, number(1 << bit, "int64")), number(0, "int64"))
        result, square = op.where(is_set, result * square, result), square * square
    is_usual = op.equal(op.right_shift(count, number(6, "int64")), number(0, "int64"))
    return op.where(is_usual, result, op.astype(real, type_of(base)))


def wrapping_power(emit: Emitter, base: ir.Expr, exponent: ir.Expr, shape: list[Any]) -> ir.Expr:
    """Exact where it overflows too, which takes every bit of the exponent, and so a loop."""
    dtype = type_of(base)
    one, zero = tirx.const(1, dtype), tirx.const(0, dtype)

    def steps(given: Any, results: Any) -> tirx.Stmt:
        (bases, counts), (powers,) = given, results
        with IRBuilder() as builder, T.parallel(0, powers.ty.shape[0]) as i:
            square = T.alloc_buffer([1], dtype)
            T.buffer_store(square, bases[i], [0])
            is_unit = tirx.EQ(tirx.abs(bases[i].astype("float64")), tirx.const(1, "float64"))
            T.buffer_store(powers, tirx.Select(tirx.Or(counts[i] >= zero, is_unit), one, zero), [i])
            with T.serial(0, 8 * bytes_of(dtype)) as bit:
                is_set = tirx.EQ((counts[i] >> bit.astype(dtype)) & one, one)
                T.buffer_store(powers, tirx.Select(is_set, powers[i] * square[0], powers[i]), [i])
                T.buffer_store(square, square[0] * square[0], [0])
        return builder.get()

    def power(*operands: te.Tensor) -> te.Tensor:
        return te.extern([operands[0].shape], operands, steps, "power", dtype)

    flat = [emit.reshape(emit.broadcast(x, shape), [product(shape)]) for x in (base, exponent)]
    return emit.reshape(emit.builder.emit_te(power, *flat), shape)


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
