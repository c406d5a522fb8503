"""Elementwise operators and reductions, with PyTorch's promotion of types."""

import math
from collections.abc import Callable
from functools import partial, reduce
from operator import mul
from typing import Any

from tvm import ir, relax, tirx

from schedlib.base.errors import SchedlibError
from schedlib.frontends.torch.table import Emitter, converts, dims, is_size, is_tensor

op = relax.op
Operator = Callable[..., ir.Expr]

_SAME_NAME = (
    "acos acosh asin asinh atan atanh cos cosh erf exp log rsqrt sigmoid sin sinh sqrt tan tanh"
)
_UNARY = {name: getattr(op, name) for name in f"{_SAME_NAME} abs sign".split()}
_UNARY |= {"neg": op.negative, "relu": op.nn.relu, "silu": op.nn.silu}
_COMPARISONS = {"eq": op.equal, "ne": op.not_equal, "lt": op.less, "le": op.less_equal}
_COMPARISONS |= {"gt": op.greater, "ge": op.greater_equal}
# For integers, and for bools.
_BITWISE = {
    "and": (op.bitwise_and, op.logical_and),
    "or": (op.bitwise_or, op.logical_or),
    "xor": (op.bitwise_xor, op.logical_xor),
}
_BINARY = {
    "mul.Tensor mul.Scalar": (op.multiply, op.logical_and),
    "maximum max.other": (op.maximum, op.logical_or),
    "minimum min.other": (op.minimum, op.logical_and),
    "remainder.Tensor remainder.Scalar": (op.floor_mod, None),
    "fmod.Tensor fmod.Scalar": (op.mod, None),
    "atan2": (op.atan2, None),
}
_LIBM = ("log2", "log10", "log1p")


def _wide(dtype: str) -> str:
    """PyTorch computes 16-bit floats in float32, and rounds the result."""
    return "float32" if dtype in ("float16", "bfloat16") else dtype


def _unary(operator: Operator, emit: Emitter, x: Any) -> ir.Expr:
    return operator(emit.tensor(x, _wide(emit.dtype)))


def _rounding(operator: Operator, emit: Emitter, x: Any) -> ir.Expr:
    return _unary(operator, emit, x) if "float" in emit.dtype else x


def _test(operator: Operator, emit: Emitter, x: Any) -> ir.Expr:
    return operator(emit.tensor(x, "float64" if x.ty.dtype == "float64" else "float32"))


def _libm(name: str, emit: Emitter, x: Any) -> ir.Expr:
    x = emit.tensor(x, _wide(emit.dtype))
    return emit.compute(name, emit.shape, lambda at, data: getattr(tirx, name)(data(*at)), x)


def _binary(operators: tuple[Operator, Any], emit: Emitter, x: Any, y: Any) -> ir.Expr:
    x, y = (emit.tensor(value, _wide(emit.dtype)) for value in (x, y))
    return operators[emit.dtype == "bool"](x, y)


def _compare(operator: Operator, emit: Emitter, x: Any, y: Any) -> ir.Expr:
    dtype = "int8" if emit.operands_dtype == "bool" else emit.operands_dtype
    return operator(emit.tensor(x, dtype), emit.tensor(y, dtype))


for _name, _operator in _UNARY.items():
    converts(_name)(partial(_unary, _operator))
for _name in ("ceil", "floor", "round", "trunc"):
    converts(_name)(partial(_rounding, getattr(op, _name)))
for _name in ("isnan", "isinf"):
    converts(_name)(partial(_test, getattr(op, _name)))
for _name in _LIBM:
    converts(_name)(partial(_libm, _name))
for _name, _operator in _COMPARISONS.items():
    converts(f"{_name}.Tensor {_name}.Scalar")(partial(_compare, _operator))
for _name, _pair in _BITWISE.items():
    _spellings = f"bitwise_{_name}.Tensor bitwise_{_name}.Scalar __{_name}__.Tensor logical_{_name}"
    converts(_spellings)(partial(_binary, _pair))
for _name, _operators in _BINARY.items():
    converts(_name)(partial(_binary, _operators))


@converts("bitwise_not logical_not")
def _not(emit: Emitter, x: Any) -> ir.Expr:
    return (op.logical_not if emit.dtype == "bool" else op.bitwise_not)(emit.tensor(x))


@converts("reciprocal")
def _reciprocal(emit: Emitter, x: Any) -> ir.Expr:
    return _binary((op.divide, None), emit, 1, x)


@converts("expm1")
def _expm1(emit: Emitter, x: Any) -> ir.Expr:
    """tanh(x/2)·(eˣ + 1) keeps the digits that eˣ − 1 cancels near zero."""
    x, half, one = (emit.tensor(value, _wide(emit.dtype)) for value in (x, 0.5, 1))
    return op.tanh(x * half) * (op.exp(x) + one)


def _scaled(emit: Emitter, x: Any, factor: Any) -> Any:
    return (
        x
        if is_size(factor, 1)
        else emit(_binary(_BINARY["mul.Tensor mul.Scalar"], emit, x, factor))
    )


@converts("add.Tensor add.Scalar")
def _add(emit: Emitter, x: Any, y: Any, alpha: Any = 1) -> ir.Expr:
    if is_size(y, 0) and "int" in emit.dtype:
        return x
    return _binary((op.add, op.logical_or), emit, x, _scaled(emit, y, alpha))


@converts("sub.Tensor sub.Scalar")
def _subtract(emit: Emitter, x: Any, y: Any, alpha: Any = 1) -> ir.Expr:
    return _binary((op.subtract, None), emit, x, _scaled(emit, y, alpha))


@converts("div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode")
def _divide(emit: Emitter, x: Any, y: Any, rounding_mode: str | None = None) -> ir.Expr:
    if rounding_mode == "floor" and "float" in emit.dtype:
        # The rounded quotient may reach an integer that the true one falls short of: 1 // 0.1 is 9.
        x, y, zero, one = (emit.tensor(value, _wide(emit.dtype)) for value in (x, y, 0, 1))
        rest = emit(op.mod(x, y))
        is_over = op.less(op.sign(rest) * op.sign(y), zero)
        whole = op.round((x - rest) / y) - op.where(is_over, one, zero)
        return op.where(op.equal(y, zero), x / y, whole)
    quotient = _binary(
        (op.floor_divide if rounding_mode == "floor" else op.divide, None), emit, x, y
    )
    return op.trunc(quotient) if rounding_mode and "float" in emit.dtype else quotient


@converts("pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar")
def _power(emit: Emitter, x: Any, exponent: Any) -> ir.Expr:
    x, most = emit.tensor(x, _wide(emit.dtype)), 4 if "float" in emit.dtype else 64
    if isinstance(exponent, int | float) and exponent in range(1, most):
        return reduce(lambda a, b: emit(op.multiply(a, b)), [x] * int(exponent))
    if "float" not in emit.dtype:
        raise SchedlibError("an integer's power other than a small, fixed, positive one")
    if isinstance(exponent, float) and abs(exponent) == 0.5:
        return op.sqrt(x) if exponent > 0 else op.rsqrt(x)
    return op.power(x, emit.tensor(exponent, _wide(emit.dtype)))


@converts("clamp clamp.Tensor hardtanh")
def _clamp(emit: Emitter, x: Any, least: Any, most: Any) -> ir.Expr:
    x = emit.tensor(x)
    x = x if least is None else emit(op.maximum(x, emit.tensor(least)))
    return x if most is None else op.minimum(x, emit.tensor(most))


@converts("where.self where.ScalarOther where.ScalarSelf where.Scalar")
def _where(emit: Emitter, condition: Any, x: Any, y: Any) -> ir.Expr:
    return op.where(emit.tensor(condition, "bool"), emit.tensor(x), emit.tensor(y))


@converts("masked_fill.Scalar masked_fill.Tensor")
def _masked_fill(emit: Emitter, x: Any, mask: Any, value: Any) -> ir.Expr:
    return _where(emit, mask, value, x)


def _axes(x: ir.Expr, dim: Any) -> list[int]:
    """None, or an empty list, means all."""
    rank, given = x.ty.ndim, [dim] if isinstance(dim, int) else dim
    return [axis % rank for axis in given] if given and rank else list(range(rank))


def _reduce(
    operator: Operator, emit: Emitter, x: Any, dim: Any = None, keep: bool = False, **_: Any
) -> ir.Expr:
    """Its `dtype` is the result's."""
    x = emit.tensor(x, "int8" if emit.dtype == "bool" else _wide(emit.dtype))
    return operator(x, _axes(x, dim), keep) if x.ty.ndim else x


converts("sum sum.dim_IntList")(partial(_reduce, op.sum))
converts("mean mean.dim")(partial(_reduce, op.mean))
converts("prod prod.dim_int")(partial(_reduce, op.prod))
converts("amax max")(partial(_reduce, op.max))
converts("amin min")(partial(_reduce, op.min))


@converts("any any.dim any.dims")
def _any(emit: Emitter, x: Any, dim: Any = None, keep: bool = False) -> ir.Expr:
    truths = emit.tensor(x, "bool")
    return truths if dim == [] else _reduce(op.max, emit, truths, dim, keep)


def _extreme(
    value: Operator, place: Operator, emit: Emitter, x: Any, dim: int, keep: bool
) -> list[ir.Expr]:
    return [_reduce(value, emit, x, dim, keep), place(x, dim, keep)]


converts("max.dim")(partial(_extreme, op.max, op.argmax))
converts("min.dim")(partial(_extreme, op.min, op.argmin))


@converts("var.correction")
def _variance(emit: Emitter, x: Any, dim: Any, correction: Any, keepdim: bool) -> ir.Expr:
    x = emit.tensor(x, dtype := _wide(emit.dtype))
    count = reduce(mul, [dims(x)[axis] for axis in _axes(x, dim)], 1)
    freedom = emit.tensor(count, dtype) - emit.tensor(
        1 if correction is None else correction, dtype
    )
    centred = emit(x - _reduce(op.mean, emit, x, dim, True))
    squares = _reduce(op.sum, emit, emit(centred * centred), dim, keepdim)
    return squares / op.maximum(freedom, emit.tensor(0, dtype))


@converts("linalg_vector_norm")
def _norm(emit: Emitter, x: Any, order: float, dim: Any, keep: bool, **_: Any) -> ir.Expr:
    sizes = emit(op.abs(emit.tensor(x, _wide(emit.dtype))))
    if math.isinf(order):
        return _reduce(op.max if order > 0 else op.min, emit, sizes, dim, keep)
    if order == 0:
        return _reduce(op.sum, emit, emit.tensor(sizes, "bool"), dim, keep)
    total = emit(_reduce(op.sum, emit, emit(_power(emit, sizes, order)), dim, keep))
    return _power(emit, total, 1 / order)


def _scan(operator: Operator, emit: Emitter, x: Any, dim: int, **_: Any) -> ir.Expr:
    x = emit.tensor(x, _wide(emit.dtype))
    return operator(x, dim % x.ty.ndim) if x.ty.ndim else x


converts("cumsum")(partial(_scan, op.cumsum))
converts("cumprod")(partial(_scan, op.cumprod))


@converts("softmax.int _softmax")
def _softmax(emit: Emitter, x: Any, dim: int, _: Any) -> ir.Expr:
    return op.nn.softmax(emit.tensor(x, _wide(emit.dtype)), dim)


def product(emit: Emitter, x: Any, y: Any) -> ir.Expr:
    return emit(op.matmul(x, y, out_dtype=_wide(str(x.ty.dtype))))


converts("matmul mm bmm")(product)


@converts("linear")
def _linear(emit: Emitter, x: Any, weight: Any, bias: Any) -> ir.Expr:
    result = product(emit, x, emit(op.permute_dims(weight)))
    return _add(emit, result, bias) if is_tensor(bias) else result


@converts("addmm baddbmm")
def _add_product(emit: Emitter, bias: Any, x: Any, y: Any, beta: Any, alpha: Any) -> ir.Expr:
    result = _scaled(emit, product(emit, x, y), alpha)
    return result if isinstance(beta, int | float) and beta == 0 else _add(emit, result, bias, beta)
