"""Elementwise operators and reductions, with PyTorch's promotion of types."""

import math
from functools import partial, reduce
from typing import Any

from tvm import ir, tirx
from tvm.relax import op

from schedlib.frontends.emitter import dims, type_of, wide
from schedlib.frontends.extents import is_size, product
from schedlib.frontends.operators import reductions
from schedlib.frontends.operators.arithmetic import floor_divide, integer_power, remainder
from schedlib.frontends.torch.table import Call, converts, is_tensor

_UNARY = {"neg": op.negative, "relu": op.nn.relu, "silu": op.nn.silu}
_COMPARISONS = {"eq": op.equal, "ne": op.not_equal, "lt": op.less, "le": op.less_equal}
_COMPARISONS |= {"gt": op.greater, "ge": op.greater_equal}
# For numbers, and for bools.
_PRODUCT = op.multiply, op.logical_and
_BINARY = {
    "mul.Tensor mul.Scalar": _PRODUCT,
    "maximum max.other": (op.maximum, op.logical_or),
    "minimum min.other": (op.minimum, op.logical_and),
    "fmod.Tensor fmod.Scalar": (op.mod, None),
    "atan2": (op.atan2, None),
}
for _name in ("and", "or", "xor"):
    _spellings = f"bitwise_{_name}.Tensor bitwise_{_name}.Scalar __{_name}__.Tensor logical_{_name}"
    _BINARY[_spellings] = getattr(op, f"bitwise_{_name}"), getattr(op, f"logical_{_name}")


@converts("acos acosh asin asinh atan atanh cos cosh sin sinh tan tanh")
@converts("abs erf exp log neg relu rsqrt sigmoid sign silu sqrt")
def _unary(emit: Call, x: Any) -> ir.Expr:
    return (_UNARY.get(emit.name) or getattr(op, emit.name))(emit.operand(x))


@converts("ceil floor round trunc")
def _rounding(emit: Call, x: Any) -> ir.Expr:
    return _unary(emit, x) if "float" in emit.dtype else x


@converts("isnan isinf")
def _test(emit: Call, x: Any) -> ir.Expr:
    return getattr(op, emit.name)(emit.cast(x, "float64" if x.ty.dtype == "float64" else "float32"))


@converts("log2 log10 log1p")
def _libm(emit: Call, x: Any) -> ir.Expr:
    return emit.compute(emit.shape, lambda at, x: getattr(tirx, emit.name)(x(*at)), emit.operand(x))


def _binary(operators: tuple[Any, Any], emit: Call, x: Any, y: Any) -> ir.Expr:
    return operators[emit.dtype == "bool"](emit.operand(x), emit.operand(y))


for _name, _operators in _BINARY.items():
    converts(_name)(partial(_binary, _operators))


@converts(" ".join(f"{name}.Tensor {name}.Scalar" for name in _COMPARISONS))
def _compare(emit: Call, x: Any, y: Any) -> ir.Expr:
    dtype = "int8" if emit.operands_dtype == "bool" else emit.operands_dtype
    return _COMPARISONS[emit.name](emit.tensor(x, dtype), emit.tensor(y, dtype))


@converts("bitwise_not logical_not")
def _not(emit: Call, x: Any) -> ir.Expr:
    return (op.logical_not if emit.dtype == "bool" else op.bitwise_not)(emit.tensor(x))


@converts("reciprocal")
def _reciprocal(emit: Call, x: Any) -> ir.Expr:
    return _binary((op.divide, None), emit, 1, x)


@converts("expm1")
def _expm1(emit: Call, x: Any) -> ir.Expr:
    """tanh(x/2)·(eˣ + 1) keeps the digits that eˣ − 1 cancels near zero."""
    x, half, one = (emit.operand(value) for value in (x, 0.5, 1))
    return op.tanh(x * half) * (op.exp(x) + one)


def _scaled(emit: Call, x: Any, factor: Any) -> Any:
    return x if is_size(factor, 1) else emit(_binary(_PRODUCT, emit, x, factor))


@converts("add.Tensor add.Scalar")
def _add(emit: Call, x: Any, y: Any, alpha: Any = 1) -> ir.Expr:
    if is_size(y, 0) and "int" in emit.dtype:
        return x
    return _binary((op.add, op.logical_or), emit, x, _scaled(emit, y, alpha))


@converts("sub.Tensor sub.Scalar")
def _subtract(emit: Call, x: Any, y: Any, alpha: Any = 1) -> ir.Expr:
    return _binary((op.subtract, None), emit, x, _scaled(emit, y, alpha))


@converts("div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode")
def _divide(emit: Call, x: Any, y: Any, rounding_mode: str | None = None) -> ir.Expr:
    x, y = emit.operand(x), emit.operand(y)
    if rounding_mode == "floor":
        return floor_divide(emit, x, y)
    return op.trunc(x / y) if rounding_mode and "float" in emit.dtype else x / y


@converts("remainder.Tensor remainder.Scalar")
def _remainder(emit: Call, x: Any, y: Any) -> ir.Expr:
    return remainder(emit, emit.operand(x), emit.operand(y))


@converts("pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar")
def _power(emit: Call, x: Any, exponent: Any) -> ir.Expr:
    x, most = emit.operand(x), 4 if "float" in emit.dtype else 64
    if isinstance(exponent, int | float) and exponent in range(1, most):
        return reduce(lambda a, b: emit(op.multiply(a, b)), [x] * int(exponent))
    if "float" not in emit.dtype:
        return integer_power(emit, x, emit.tensor(exponent))
    if isinstance(exponent, float) and abs(exponent) == 0.5:
        return op.sqrt(x) if exponent > 0 else op.rsqrt(x)
    return op.power(x, emit.operand(exponent))


@converts("clamp clamp.Tensor hardtanh")
def _clamp(emit: Call, x: Any, least: Any, most: Any) -> ir.Expr:
    x = emit.tensor(x)
    x = x if least is None else emit(op.maximum(x, emit.tensor(least)))
    return x if most is None else op.minimum(x, emit.tensor(most))


@converts("where.self where.ScalarOther where.ScalarSelf where.Scalar")
def _where(emit: Call, condition: Any, x: Any, y: Any) -> ir.Expr:
    return op.where(emit.tensor(condition, "bool"), emit.tensor(x), emit.tensor(y))


@converts("masked_fill.Scalar masked_fill.Tensor")
def _masked_fill(emit: Call, x: Any, mask: Any, value: Any) -> ir.Expr:
    return _where(emit, mask, value, x)


def _axes(x: ir.Expr, dim: Any) -> list[int]:
    """None, or an empty list, means all."""
    rank, given = x.ty.ndim, [dim] if isinstance(dim, int) else dim
    return [axis % rank for axis in given] if given and rank else list(range(rank))


def _reduce(kind: str, emit: Call, x: Any, dim: Any, keep: bool) -> ir.Expr:
    return reductions.reduce(emit, kind, emit.operand(x), _axes(x, dim), keep, byte="int8")


@converts("sum sum.dim_IntList mean mean.dim prod prod.dim_int amax max amin min")
def _reduction(emit: Call, x: Any, dim: Any = None, keep: bool = False, **_: Any) -> ir.Expr:
    """Its `dtype` is the result's."""
    return _reduce(emit.name.removeprefix("a"), emit, x, dim, keep)


@converts("peak")
def _peak(emit: Call, x: Any, dim: Any, keep: bool) -> ir.Expr:
    """A maximum that only keeps powers in range. For that, TVM's finite one serves."""
    return op.max(emit.operand(x), _axes(x, dim), keep) if x.ty.ndim else x


@converts("any any.dim any.dims")
def _any(emit: Call, x: Any, dim: Any = None, keep: bool = False) -> ir.Expr:
    truths = emit.tensor(x, "bool")
    return truths if dim == [] else _reduce("max", emit, truths, dim, keep)


@converts("max.dim min.dim")
def _extreme(emit: Call, x: Any, dim: int, keep: bool) -> list[ir.Expr]:
    return [_reduction(emit, x, dim, keep), getattr(op, f"arg{emit.name}")(x, dim, keep)]


@converts("var.correction")
def _variance(emit: Call, x: Any, dim: Any, correction: Any, keepdim: bool) -> ir.Expr:
    x = emit.operand(x)
    count = emit.operand(product([dims(x)[axis] for axis in _axes(x, dim)]))
    freedom = count - emit.operand(1 if correction is None else correction)
    centred = emit(x - _reduce("mean", emit, x, dim, True))
    squares = _reduce("sum", emit, emit(centred * centred), dim, keepdim)
    return squares / op.maximum(freedom, emit.operand(0))


@converts("linalg_vector_norm")
def _norm(emit: Call, x: Any, order: float, dim: Any, keep: bool, **_: Any) -> ir.Expr:
    sizes = emit(op.abs(emit.operand(x)))
    if math.isinf(order):
        return _reduce("max" if order > 0 else "min", emit, sizes, dim, keep)
    if order == 0:
        return _reduce("sum", emit, emit.tensor(sizes, "bool"), dim, keep)
    total = emit(_reduce("sum", emit, emit(_power(emit, sizes, order)), dim, keep))
    return _power(emit, total, 1 / order)


@converts("cumsum cumprod")
def _scan(emit: Call, x: Any, dim: int, **_: Any) -> ir.Expr:
    return reductions.scan(emit.name, emit.operand(x), dim % x.ty.ndim) if x.ty.ndim else x


@converts("softmax.int _softmax")
def _softmax(emit: Call, x: Any, dim: int, _: Any) -> ir.Expr:
    return op.nn.softmax(emit.operand(x), dim)


@converts("matmul mm bmm")
def matmul(emit: Call, x: Any, y: Any) -> ir.Expr:
    return emit(op.matmul(x, y, out_dtype=wide(type_of(x))))


@converts("linear")
def _linear(emit: Call, x: Any, weight: Any, bias: Any) -> ir.Expr:
    result = matmul(emit, x, emit(op.permute_dims(weight)))
    return _add(emit, result, bias) if is_tensor(bias) else result


@converts("addmm baddbmm")
def _add_product(emit: Call, bias: Any, x: Any, y: Any, beta: Any, alpha: Any) -> ir.Expr:
    result = _scaled(emit, matmul(emit, x, y), alpha)
    return result if isinstance(beta, int | float) and beta == 0 else _add(emit, result, bias, beta)
