"""Math that stays right on GPUs, whose compilers trade it for speed.

TVM compiles CUDA with `--use_fast_math`. Then `pow` of a negative base is NaN, `sin` and `log` lose
all their digits near their zeros, and 49 / 49 is less than 1.
"""

import math
from collections.abc import Callable
from typing import Any

from tvm import ir, tirx
from tvm.target import Target

from schedlib.analysis.edits import constant_like, rewrite
from schedlib.analysis.ir import dtype_of, op_name
from schedlib.intrinsics import ptx

_FLOATS = ("float16", "bfloat16", "float32")
_INVERSES = {"asin", "acos", "atan", "atan2", "asinh", "acosh", "atanh"}
# What the flag replaces, and what TVM has no 16-bit or no CUDA spelling of.
_LIBDEVICE = {"pow", "exp", "exp2", "exp10", "log", "log2", "log10", "log1p", "sin", "cos", "tan"}
_LIBDEVICE |= {"tanh", "sinh", "cosh", "erf", "hypot", "fmod", "copysign", *_INVERSES}
_ROUNDINGS = ("floor", "ceil", "round", "nearbyint", "trunc")
# TVM's own takes the address of its operand, which a constant does not have.
_BIT_CASTS = {("float32", "uint32"): "__float_as_uint", ("uint32", "float32"): "__uint_as_float"}


def mend_math(body: tirx.Stmt, target: Target, fast_exp: bool) -> tirx.Stmt:
    body, kind = _multiply_out_powers(body), target.kind.name
    if kind == "cuda":
        return _for_cuda(body, fast_exp)
    return _for_shaders(body, kind) if kind in ("opencl", "metal", "webgpu") else body


def _for_cuda(body: tirx.Stmt, fast_exp: bool) -> tirx.Stmt:
    """16-bit functions are computed in float32. `fast_exp` leaves `exp` to the hardware."""

    def exp(x: ir.Expr) -> ir.Expr:
        return tirx.exp(x) if fast_exp else _libdevice("exp", x)

    composed: dict[str, Callable[..., ir.Expr]] = {
        **{name: getattr(tirx, name) for name in _ROUNDINGS},
        "exp": exp,
        "sqrt": _root,
        "rsqrt": lambda x: _quotient(constant_like(x, 1), _root(x)),
        "sigmoid": lambda x: _quotient(constant_like(x, 1), 1 + exp(-x)),
    }

    def mend(node: Any) -> ir.Expr:
        name, is_division = op_name(node), isinstance(node, tirx.Div)
        if name == "reinterpret" and isinstance(node.ty, ir.PrimType):
            cast = _BIT_CASTS.get((dtype_of(node.args[0]), dtype_of(node)))
            return tirx.call_pure_extern(dtype_of(node), cast, *node.args) if cast else node
        is_math = is_division or name in composed or name in _LIBDEVICE
        if not is_math or dtype_of(node) not in _FLOATS:
            return node
        operands = [x.astype("float32") for x in ((node.a, node.b) if is_division else node.args)]
        function = _quotient if is_division else composed.get(name)
        value = function(*operands) if function else _libdevice(name, *operands)
        return value.astype(dtype_of(node))

    return rewrite(body, (ir.Call, tirx.Div), mend)


def _for_shaders(body: tirx.Stmt, kind: str) -> tirx.Stmt:
    """For OpenCL, Metal and WebGPU, where TVM calls some functions by names that only C has.

    The last two lack a few altogether, and leave `pow` of a negative base undefined.
    """
    by_name = _INVERSES | ({"log1p", "hypot"} if kind == "opencl" else set())
    composed: dict[str, Callable[..., ir.Expr]] = {
        "pow": _signed_power,
        "exp10": lambda x: tirx.exp2(x * math.log2(10)),
        "log10": lambda x: tirx.log2(x) * math.log10(2),
        "log1p": lambda x: tirx.Select(
            tirx.abs(x) < 0.01, x - x * x * (0.5 - x / 3), tirx.log(x + 1)
        ),
        "hypot": _hypotenuse,
        "fmod": lambda x, y: x - y * tirx.trunc(x / y),
    }

    def mend(call: ir.Call) -> ir.Expr:
        if (name := op_name(call)) in by_name:
            return tirx.call_pure_extern(dtype_of(call), name, *call.args)
        if name not in composed or kind == "opencl":
            return call
        return composed[name](*(x.astype("float32") for x in call.args)).astype(dtype_of(call))

    return rewrite(body, ir.Call, mend)


def _multiply_out_powers(body: tirx.Stmt) -> tirx.Stmt:
    """Exported norms and GELUs square and cube, and an accurate `pow` is slow."""

    def multiply(call: ir.Call) -> ir.Expr:
        if op_name(call) != "pow" or not isinstance(call.args[1], tirx.FloatImm):
            return call
        x, exponent = call.args[0], call.args[1].value
        return x * x if exponent == 2 else x * x * x if exponent == 3 else call

    return rewrite(body, ir.Call, multiply)


def _signed_power(x: ir.Expr, y: ir.Expr) -> ir.Expr:
    is_whole, is_odd = tirx.floor(y) == y, tirx.floor(y * 0.5) * 2 + 1 == y
    power = tirx.pow(tirx.Select(is_whole, tirx.abs(x), x), y)
    signed = power * tirx.Select(tirx.And(x < 0, is_odd), constant_like(x, -1), constant_like(x, 1))
    return tirx.Select(y == 0, constant_like(x, 1), signed)


def _hypotenuse(x: ir.Expr, y: ir.Expr) -> ir.Expr:
    """Scaled, so that the squares cannot overflow."""
    scale = tirx.max(tirx.max(tirx.abs(x), tirx.abs(y)), constant_like(x, 1e-30))
    return scale * tirx.sqrt(x / scale * (x / scale) + y / scale * (y / scale))


def _libdevice(name: str, *operands: ir.Expr) -> ir.Expr:
    return ptx.libdevice(name, len(operands)).value("float32", *operands)


def _quotient(a: ir.Expr, b: ir.Expr) -> ir.Expr:
    return tirx.call_pure_extern("float32", "__fdiv_rn", a, b)


def _root(x: ir.Expr) -> ir.Expr:
    return tirx.call_pure_extern("float32", "__fsqrt_rn", x)
