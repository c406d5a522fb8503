"""Between floats and int64 in vectors, which x86 before AVX-512 converts one lane at a time."""

from typing import Any

from tvm import ir, tirx

from schedlib.analysis.edits import constant_like, rewrite
from schedlib.analysis.ir import dtype_of, find, static, variables
from schedlib.target.cpu import Cpu

_WORD = 2**32
_EXACT_IN_DOUBLES = (tirx.Add, tirx.Sub, tirx.Mul, tirx.Min, tirx.Max)
_SMALL = 2**16  # A larger factor is a hash's, which relies on wrapping.


def convert_in_vectors(body: tirx.Stmt, cpu: Cpu) -> tirx.Stmt:
    if "sse4.1" not in cpu.features or "avx512dq" in cpu.features:
        return body

    def visit(loop: tirx.For) -> tirx.For:
        if loop.kind != tirx.ForKind.VECTORIZED:
            return loop
        loop = rewrite(loop, tirx.FloorMod, _low_word)
        return rewrite(loop, tirx.Cast, lambda cast: _count(cast, loop.loop_var))

    return rewrite(body, tirx.For, visit)


def _low_word(rest: tirx.FloorMod) -> ir.Expr:
    """`int64(x) % 2³²`, as in a cast to 32 bits that wraps. Each step is exact."""
    if not _converts(rest.a, "float32", "int64") or static(rest.b) != _WORD:
        return rest
    x = rest.a.value
    low = x - tirx.trunc(x * constant_like(x, 1 / _WORD)) * constant_like(x, _WORD)
    half = tirx.trunc(low * constant_like(x, 0.5))  # `low` itself may not fit an int32.
    twice, odd = (n.astype("int32") for n in (half, low - half * constant_like(x, 2)))
    unsigned = [tirx.reinterpret("uint32", n) for n in (twice, odd)]
    return (unsigned[0] * tirx.const(2, "uint32") + unsigned[1]).astype("int64")


def _count(cast: tirx.Cast, lane: ir.Var) -> ir.Expr:
    """A count of what lies between bounds, such as an average's divisor, worked out in doubles."""
    if not _converts(cast, "int64", "float32") or find(cast, ir.TensorLoad):
        return cast
    is_bounded = lane in variables(find(cast, (tirx.Min, tirx.Max)))
    if not is_bounded or any(abs(n.value) > _SMALL for n in find(cast, tirx.IntImm)):
        return cast

    def in_doubles(node: Any) -> ir.Expr:
        if node.same_as(lane):
            return lane.astype("int32").astype("float64")
        if not (isinstance(node, _EXACT_IN_DOUBLES) and lane in variables(node)):
            return node.astype("float64")
        return type(node)(in_doubles(node.a), in_doubles(node.b))

    return in_doubles(cast.value).astype("float32")


def _converts(node: Any, source: str, result: str) -> bool:
    is_cast = isinstance(node, tirx.Cast)
    return is_cast and (dtype_of(node.value), dtype_of(node)) == (source, result)
