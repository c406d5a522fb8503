"""Vectors as micro-kernels use them, and their dot products in arithmetic that any CPU has."""

from tvm import ir, tirx

from schedlib.analysis.ir import ceil_div, dtype_of, is_float


def dot(sums: ir.Expr, strip: ir.Expr, panel: ir.Expr) -> ir.Expr:
    """Each lane adds the products of its own group of neighbours. bfloat16 comes as its bits."""
    lanes, length = lanes_of(sums), lanes_of(strip)
    if length > lanes and (strip.ty.dtype.bits == 8 or is_float(sums) != is_float(strip)):
        for left, right in zip(*(_even_and_odd(x, sums) for x in (strip, panel)), strict=True):
            sums = dot(sums, left, right)
        return sums
    # Spelled so, pairs of int16 become `pmaddwd` wherever there is one.
    wide = f"{_element_of(sums)}x{length}"
    products = strip.astype(wide) * panel.astype(dtype_of(strip)).astype(wide)
    while (length := lanes_of(products)) > lanes:
        even, odd = (tirx.Shuffle([products], list(range(i, length, 2))) for i in (0, 1))
        products = even + odd
    return sums + products


def in_every_lane(group: ir.Expr, lanes: int) -> ir.Expr:
    word = tirx.reinterpret(f"int{group.ty.dtype.bits * lanes_of(group)}", group)
    vector = f"{_element_of(group)}x{lanes * lanes_of(group)}"
    return tirx.reinterpret(vector, tirx.Broadcast(word, lanes))


def resized(value: ir.Expr, length: int) -> ir.Expr:
    have = lanes_of(value)
    copies = [value] * ceil_div(length, have)
    return value if have == length else tirx.Shuffle(copies, list(range(length)))


def filled(value: int, dtype: str, lanes: int) -> ir.Expr:
    return tirx.Broadcast(tirx.const(value, dtype), lanes)


def lanes_of(vector: ir.Expr) -> int:
    return int(vector.ty.dtype.lanes)


def _element_of(vector: ir.Expr) -> str:
    return dtype_of(vector).partition("x")[0]


def _even_and_odd(value: ir.Expr, sums: ir.Expr) -> list[ir.Expr]:
    """Widened where they lie: bytes to int16, or for sums of floats, bfloat16 to float32."""
    bits, length = value.ty.dtype.bits, lanes_of(value) // 2
    word = _element_of(value).replace(str(bits), str(2 * bits))
    both, shift = tirx.reinterpret(f"{word}x{length}", value), filled(bits, word, length)
    if is_float(sums):
        halves = both << shift, both >> shift << shift
        return [tirx.reinterpret(f"float32x{length}", half) for half in halves]
    return [tirx.reinterpret(f"int16x{length}", half >> shift) for half in (both << shift, both)]
