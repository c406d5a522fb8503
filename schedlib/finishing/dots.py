"""Replacing a vector of short integer dot products by the instruction that a schedule chose.

`tensorize` would need padded arrays, and cannot pad a convolution. Here the edges are already
peeled: a short vector is filled up in registers, and a short group stays plain arithmetic.
"""

from tvm import ir, tirx

from schedlib import marks
from schedlib.analysis.affine import Affine
from schedlib.analysis.ir import (
    bytes_of,
    constant_like,
    dtype_of,
    find,
    rewrite,
    static,
    substitute,
    variables,
)
from schedlib.intrinsics.dot_products import DOT_PRODUCTS, DotProduct


def use_dot_products(body: tirx.Stmt, lanes: int, portable: bool) -> tirx.Stmt:
    """`portable` keeps to instructions that build for any CPU."""

    def replace(vector: tirx.For) -> tirx.Stmt:
        group = vector.body
        if vector.kind != tirx.ForKind.VECTORIZED or not isinstance(group, tirx.For):
            return vector
        dot = DOT_PRODUCTS.get(str(group.annotations.get(marks.DOT)))
        if (
            not dot
            or static(group.extent) != dot.group
            or not isinstance(group.body, tirx.BufferStore)
        ):
            return vector
        return _as_instruction(vector, dot, lanes, portable) or vector

    return rewrite(body, tirx.For, replace)


def _as_instruction(
    vector: tirx.For, dot: DotProduct, lanes: int, portable: bool
) -> tirx.Stmt | None:
    lane, k, store = vector.loop_var, vector.body.loop_var, vector.body.body
    count = vector.extent.value
    sums, *operands = find(store.value, ir.TensorLoad)
    strip, panel = sorted(operands, key=lambda load: lane in variables(load.indices))

    def steps(load: ir.TensorLoad) -> tuple[int | None, ...] | None:
        *leading, last = load.indices
        form = Affine.of(last)
        return (
            None
            if {lane, k} & variables(leading)
            else (form.coefficient(lane), form.coefficient(k))
        )

    if [steps(x) for x in (sums, strip, panel)] != [
        (1, 0),
        (0, 1),
        (dot.group, 1),
    ] or count > lanes:
        return None

    def run_of(load: ir.TensorLoad, length: int) -> list[ir.Expr]:
        *leading, last = substitute(load.indices, {v: constant_like(v, 0) for v in (lane, k)})
        return [*leading, tirx.Ramp(last, constant_like(last, 1), length)]

    word = tirx.reinterpret("int32", tirx.BufferLoad(strip.source, run_of(strip, dot.group)))
    left = tirx.reinterpret(f"{dtype_of(strip)}x{lanes * dot.group}", tirx.Broadcast(word, lanes))
    right = _resized(
        tirx.BufferLoad(panel.source, run_of(panel, count * dot.group)), lanes * dot.group
    )
    total = _resized(tirx.BufferLoad(sums.source, run_of(sums, count)), lanes)
    if dot.group == 4 and not portable:
        total = _call(dot, lanes, total, left, right)
    elif not portable:
        total = total + _call(dot, lanes, left, right)  # With VNNI, LLVM fuses the two.
    else:
        for x, y in zip(_as_int16(left), _as_int16(right), strict=True):
            total = total + _pairwise(x, y, lanes)
    return tirx.BufferStore(sums.source, _resized(total, count), run_of(sums, count))


def _call(dot: DotProduct, lanes: int, *operands: ir.Expr) -> ir.Expr:
    return tirx.call_llvm_pure_intrin(f"int32x{lanes}", dot.llvm[32 * lanes], *operands)


def _pairwise(x: ir.Expr, y: ir.Expr, lanes: int) -> ir.Expr:
    """`pmaddwd` in plain arithmetic."""

    def halves(products: ir.Expr) -> ir.Expr:
        even, odd = (tirx.Shuffle([products], list(range(i, 2 * lanes, 2))) for i in (0, 1))
        return even + odd

    wide = f"int32x{2 * lanes}"
    return halves(x.astype(wide) * y.astype(wide))


def _as_int16(value: ir.Expr) -> list[ir.Expr]:
    """A vector of int16 as it is; one of bytes as its even bytes and its odd ones, widened."""
    element, _, length = dtype_of(value).partition("x")
    if bytes_of(element) == 2:
        return [value]
    words = f"int16x{int(length) // 2}"
    pairs = tirx.reinterpret("u" * element.startswith("u") + words, value)
    eight = tirx.Broadcast(tirx.const(8, element.replace("8", "16")), int(length) // 2)
    return [tirx.reinterpret(words, half >> eight) for half in (pairs << eight, pairs)]


def _resized(value: ir.Expr, length: int) -> ir.Expr:
    have = int(dtype_of(value).partition("x")[2])
    return (
        value if have == length else tirx.Shuffle([value] * -(-length // have), list(range(length)))
    )
