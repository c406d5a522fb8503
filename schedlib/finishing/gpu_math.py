"""Math that stays right on GPUs, whose compilers trade it for speed.

TVM compiles CUDA with `--use_fast_math`. Then `pow` of a negative base is NaN, `sin` and `log` lose
all their digits near their zeros, and 49 / 49 is less than 1.
"""

from typing import Any

from tvm import ir, tirx

from schedlib.analysis.edits import constant_like, rewrite
from schedlib.analysis.ir import dtype_of, op_name
from schedlib.intrinsics import ptx

_FLOATS = ("float16", "bfloat16", "float32")
# What the flag replaces, and what TVM has no 16-bit or no CUDA spelling of.
_LIBDEVICE = {"pow", "exp", "exp2", "exp10", "log", "log2", "log10", "log1p", "sin", "cos", "tan"}
_LIBDEVICE |= {"tanh", "sinh", "cosh", "asin", "acos", "atan", "atan2", "asinh", "acosh", "atanh"}
_LIBDEVICE |= {"erf", "hypot", "fmod", "copysign"}
_ROUNDINGS = ("floor", "ceil", "round", "nearbyint", "trunc")


def accurate_cuda_math(body: tirx.Stmt, fast_exp: bool) -> tirx.Stmt:
    """16-bit functions are computed in float32. `fast_exp` leaves `exp` to the hardware."""

    def exp(x: ir.Expr) -> ir.Expr:
        return tirx.exp(x) if fast_exp else _libdevice("exp", x)

    composed = {
        **{name: getattr(tirx, name) for name in _ROUNDINGS},
        "exp": exp,
        "sqrt": _root,
        "rsqrt": lambda x: _quotient(constant_like(x, 1), _root(x)),
        "sigmoid": lambda x: _quotient(constant_like(x, 1), 1 + exp(-x)),
    }

    def mend(node: Any) -> ir.Expr:
        name, is_division = op_name(node), isinstance(node, tirx.Div)
        is_math = is_division or name in composed or name in _LIBDEVICE
        if not is_math or dtype_of(node) not in _FLOATS:
            return node
        operands = [x.astype("float32") for x in ((node.a, node.b) if is_division else node.args)]
        function = _quotient if is_division else composed.get(name)
        value = function(*operands) if function else _libdevice(name, *operands)
        return value.astype(dtype_of(node))

    return rewrite(body, (ir.Call, tirx.Div), mend)


def multiply_out_powers(body: tirx.Stmt) -> tirx.Stmt:
    """Exported norms and GELUs square and cube. WebGPU leaves that undefined for a negative base."""

    def multiply(call: ir.Call) -> ir.Expr:
        if op_name(call) != "pow" or not isinstance(call.args[1], tirx.FloatImm):
            return call
        x, exponent = call.args
        return {2: x * x, 3: x * x * x}.get(exponent.value, call)

    return rewrite(body, ir.Call, multiply)


def _libdevice(name: str, *operands: ir.Expr) -> ir.Expr:
    return ptx.libdevice(name, len(operands)).value("float32", *operands)


def _quotient(a: ir.Expr, b: ir.Expr) -> ir.Expr:
    return tirx.call_pure_extern("float32", "__fdiv_rn", a, b)


def _root(x: ir.Expr) -> ir.Expr:
    return tirx.call_pure_extern("float32", "__fsqrt_rn", x)
