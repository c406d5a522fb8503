"""The instructions behind the micro-kernels, and each again in arithmetic that any CPU has.

Each takes (sums, strip, panel, portable) and gives the new sums. A lane of `sums` is 32 bits wide,
and takes one group of neighbours from each operand.
"""

from collections.abc import Sequence
from functools import reduce

from tvm import ir, tirx

from schedlib.analysis.ir import dtype_of

_NEON_LANES = 4
_BFLOAT16_DOTS = {4: "llvm.aarch64.neon.bfdot.v4f32.v8bf16", 16: "llvm.x86.avx512bf16.dpbf16ps.512"}
BFLOAT16_DOT = "schedlib_bfloat16_dot"


def pairs(sums: ir.Expr, strip: ir.Expr, panel: ir.Expr, portable: bool) -> ir.Expr:
    """Of int16. A panel that is still bytes is widened as it is loaded."""
    lanes, panel = lanes_of(sums), panel.astype(dtype_of(strip))
    if portable:
        products = strip.astype(f"int32x{2 * lanes}") * panel.astype(f"int32x{2 * lanes}")
        even, odd = (tirx.Shuffle([products], list(range(i, 2 * lanes, 2))) for i in (0, 1))
        return sums + (even + odd)
    name = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}[lanes]
    return sums + tirx.call_llvm_pure_intrin(dtype_of(sums), f"llvm.x86.{name}", strip, panel)


def quads(sums: ir.Expr, strip: ir.Expr, panel: ir.Expr, portable: bool) -> ir.Expr:
    """Of bytes: `sdot` in 128 bits, and else `vpdpbusd`, whose first operand is unsigned."""
    if portable:
        for x, y in zip(_even_and_odd(strip), _even_and_odd(panel), strict=True):
            sums = pairs(sums, x, y, portable)
        return sums
    lanes = lanes_of(sums)
    name = "aarch64.neon.sdot" if lanes == _NEON_LANES else f"x86.avx512.vpdpbusd.{32 * lanes}"
    return tirx.call_llvm_pure_intrin(dtype_of(sums), f"llvm.{name}", sums, strip, panel)


def octets(sums: ir.Expr, strip: ir.Expr, panel: ir.Expr, portable: bool) -> ir.Expr:
    """Two `quads`, for the edges that `two_by_two` cannot take."""
    for half in (0, 4):
        places = [8 * lane + half + i for lane in range(lanes_of(sums)) for i in range(4)]
        left, right = (tirx.Shuffle([x], places) for x in (strip, panel))
        sums = quads(sums, left, right, portable)
    return sums


def two_by_two(sums: ir.Expr, rows: ir.Expr, columns: ir.Expr) -> ir.Expr:
    """`smmla`: two rows of eight bytes by two columns, into a square of sums."""
    return tirx.call_llvm_pure_intrin("int32x4", "llvm.aarch64.neon.smmla", sums, rows, columns)


def bfloat16_pairs(sums: ir.Expr, strip: ir.Expr, panel: ir.Expr, portable: bool) -> ir.Expr:
    """The operands are given as their bits."""
    words = [tirx.reinterpret(f"int32x{lanes_of(sums)}", x) for x in (strip, panel)]
    if not portable:
        return tirx.call_pure_extern(dtype_of(sums), BFLOAT16_DOT, sums, *words)
    shift, mask = (filled(n, "int32", lanes_of(sums)) for n in (16, -(2**16)))
    for halves in ([x << shift for x in words], [x & mask for x in words]):
        left, right = (tirx.reinterpret(dtype_of(sums), x) for x in halves)
        sums = sums + left * right
    return sums


def bfloat16_dot_in_llvm(lanes: int) -> str:
    """TVM would turn a vector of bfloat16 into floats, so only LLVM may see that type."""
    name, sums = _BFLOAT16_DOTS[lanes], f"<{lanes} x float>"
    words, halves = f"<{lanes} x i32>", f"<{2 * lanes} x bfloat>"
    return f"""
        declare {sums} @{name}({sums}, {halves}, {halves})
        define linkonce_odr {sums} @{BFLOAT16_DOT}({sums} %s, {words} %a, {words} %b) {{
          %x = bitcast {words} %a to {halves}
          %y = bitcast {words} %b to {halves}
          %r = call {sums} @{name}({sums} %s, {halves} %x, {halves} %y)
          ret {sums} %r
        }}"""


def nibble_quads(nibbles: Sequence[ir.Expr], inputs: Sequence[ir.Expr], portable: bool) -> ir.Expr:
    """The sum of `quads` over vectors of bytes up to 15, and as many vectors of int8."""
    lanes = lanes_of(inputs[0]) // 4
    total = filled(0, "int32", lanes)
    for small, signed in zip(nibbles, inputs, strict=True):
        small = tirx.reinterpret(dtype_of(signed), small) if lanes == _NEON_LANES else small
        total = quads(total, small, signed, portable)
    return total


def nibble_pairs(nibbles: Sequence[ir.Expr], inputs: Sequence[ir.Expr], portable: bool) -> ir.Expr:
    """The same on `pmaddubsw`. It cannot saturate: 16 products of 15 and 128 fit an int16."""
    if portable:
        return nibble_quads(nibbles, inputs, portable)
    lanes = lanes_of(inputs[0]) // 4
    name = {4: "ssse3.pmadd.ub.sw.128", 8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"}[lanes]
    products = [
        tirx.call_llvm_pure_intrin(f"int16x{2 * lanes}", f"llvm.x86.{name}", small, signed)
        for small, signed in zip(nibbles, inputs, strict=True)
    ]
    ones = filled(1, "int16", 2 * lanes)
    return pairs(filled(0, "int32", lanes), reduce(tirx.Add, products), ones, portable)


def filled(value: int, dtype: str, lanes: int) -> ir.Expr:
    return tirx.Broadcast(tirx.const(value, dtype), lanes)


def lanes_of(vector: ir.Expr) -> int:
    return int(vector.ty.dtype.lanes)


def _even_and_odd(value: ir.Expr) -> list[ir.Expr]:
    """Of a vector of bytes, widened to int16."""
    element, length = dtype_of(value).partition("x")[0], lanes_of(value) // 2
    words = f"int16x{length}"
    both = tirx.reinterpret("u" * element.startswith("u") + words, value)
    eight = filled(8, element.replace("8", "16"), length)
    return [tirx.reinterpret(words, half >> eight) for half in (both << eight, both)]
