"""dp4a, and the tensor cores: `mma.sync` by warps, and Hopper's `wgmma` by groups of four warps.

A tile in "local" scope is a fragment: each lane keeps its own few elements at the start of the
tile's first row, and 16-bit sums as float32. Only these intrinsics touch such a tile, so they need
agree only with each other. Once loops are unrolled every index is a constant, and the compiler
drops the rest.

Each pointer is to one element, so that finishing may lay a shared tile out anew. `wgmma` needs that
step, and does not build without it. The others are right in stock TVM too.
"""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

from tvm import ir, tirx

from schedlib.analysis.ir import bytes_of
from schedlib.base import marks
from schedlib.intrinsics import ptx
from schedlib.intrinsics.frame import Operand, Pair, define
from schedlib.target.gpu import DYNAMIC_SHARED, WARP

TILE = 16  # the side of a warp's tile
WARPGROUP_ROWS, WARPGROUP_COLUMNS = 64, (16, 32, 64, 128, 256)
_DEPTH_BYTES, _PANEL_BYTES = 32, 128
_BYTES, _HALVES = ("int8", "uint8"), ("float16", "bfloat16")
# (left, right, sum)
INTEGER_TYPES = tuple(product(_BYTES, _BYTES, ["int32"]))
TENSOR_TYPES = (*INTEGER_TYPES, *((t, t, total) for t in _HALVES for total in (t, "float32")))


def name(kind: str, *parts: object) -> str:
    return ".".join(["schedlib.cuda", kind, *map(str, parts)])


def tensor_depth(dtype: str) -> int:
    return _DEPTH_BYTES // bytes_of(dtype)


def definitions() -> dict[str, Callable[[], Pair]]:
    """Each intrinsic is named by its maker and that maker's arguments."""
    both = (False, True)
    rows: list[tuple[Any, ...]] = [(dp4a, a, b) for a, b, _ in INTEGER_TYPES]
    for a, b, c in TENSOR_TYPES:
        # Only integers saturate, and only 16-bit operands can be read transposed.
        saturating, transposed = (both, [False]) if c == "int32" else ([False], both)
        rows += [(load_fragment, a, *rest) for rest in product((0, 1), transposed)]
        rows += [(warp_product, a, b, c, saturate) for saturate in saturating]
        variants = product(saturating, WARPGROUP_COLUMNS, transposed, transposed)
        rows += [(warpgroup_product, a, b, c, *rest) for rest in variants]
        for tile in [(TILE, TILE), *product([WARPGROUP_ROWS], WARPGROUP_COLUMNS)]:
            rows += [(clear_sums, c, *tile), *((store_sums, c, *tile, turned) for turned in both)]
    return {name(maker.__name__, *rest): partial(maker, *rest) for maker, *rest in rows}


def dp4a(a: str, b: str) -> Pair:
    def element(z: Any, x: Any, y: Any, k: Any) -> tirx.Stmt:
        return tirx.BufferStore(z, z[0] + x[k].astype("int32") * y[k].astype("int32"), [0])

    def run(z: Any, x: Any, y: Any) -> tirx.Stmt:
        return ptx.dp4a(a, b)(z.access_ptr("rw"), x.access_ptr("r"), y.access_ptr("r"))

    operands = [Operand((1,), "int32", "local"), *(Operand((4,), t, "local") for t in (a, b))]
    return define(operands, "R", [4], element, run)


def load_fragment(dtype: str, side: int, transposed: bool) -> Pair:
    """A's four 8×8 matrices go down and then along the depth. B's go along the depth first."""
    shape = (TILE, tensor_depth(dtype))

    def element(fragment: Any, tile: Any, i: Any, j: Any) -> tirx.Stmt:
        return tirx.BufferStore(fragment, tile[i, j], [j, i] if transposed else [i, j])

    def run(fragment: Any, tile: Any, lane: Any) -> tirx.Stmt:
        down_first = (lane % 16, lane // 16)
        row, half = down_first if side == transposed else (lane // 16 * 8 + lane % 8, lane // 8 % 2)
        start = _at(tile, row, half * (shape[1] // 2))
        return ptx.load_matrices(transposed)(_at(fragment, mode="w"), start)

    operands = [Operand(shape, dtype, "local"), Operand(shape, dtype, DYNAMIC_SHARED)]
    return define(operands, "SS", shape, element, in_each_lane(TILE, run))


def warp_product(a: str, b: str, c: str, saturate: bool) -> Pair:
    def run(z: Any, x: Any, y: Any, _lane: Any) -> tirx.Stmt:
        return ptx.warp_product(a, b, c, saturate)(_at(z, mode="rw"), _at(x), _at(y))

    return tile_product((a, b, c), (TILE, TILE), "local", (False, False), run)


def warpgroup_product(a: str, b: str, c: str, saturate: bool, columns: int, *flags: bool) -> Pair:
    transposed = (flags[0], flags[1])

    def describe(tile: Any, is_transposed: bool) -> ir.Expr:
        panel = _PANEL_BYTES // bytes_of(a)
        across = panel if is_transposed and tile.ty.shape[1] > panel else 0
        to = partial(tirx.call_pure_extern, "int32", marks.DISTANCE, _at(tile))
        return ptx.DESCRIBE_TILE.value(
            "uint64", _at(tile), to(_at(tile, 0, across)), to(_at(tile, 8))
        )

    def run(z: Any, x: Any, y: Any, _lane: Any) -> tirx.Stmt:
        multiply = ptx.warpgroup_product(a, b, c, saturate, columns, transposed)
        return multiply(_at(z, mode="rw"), *map(describe, (x, y), transposed))

    return tile_product((a, b, c), (WARPGROUP_ROWS, columns), DYNAMIC_SHARED, transposed, run)


def clear_sums(dtype: str, rows: int, columns: int) -> Pair:
    def element(z: Any, i: Any, j: Any) -> tirx.Stmt:
        return tirx.BufferStore(z, tirx.const(0, dtype), [i, j])

    def run(z: Any, _lane: Any) -> tirx.Stmt:
        return _unrolled(columns // 2, lambda i: ptx.clear_sum(dtype)(_at(z, mode="w"), i))

    shape = (rows, columns)
    return define([Operand(shape, dtype, "local")], "SS", shape, element, in_each_lane(rows, run))


def store_sums(dtype: str, rows: int, columns: int, turned: bool) -> Pair:
    """A lane holds two neighbours of two rows in each eight columns. A warp holds 16 rows."""
    order = -1 if turned else 1

    def element(tile: Any, z: Any, i: Any, j: Any) -> tirx.Stmt:
        return tirx.BufferStore(tile, z[i, j], [i, j][::order])

    def run(tile: Any, z: Any, lane: Any) -> tirx.Stmt:
        def store(pair: Any) -> tirx.Stmt:
            member = ir.Var("member", "int32")
            row = lane // WARP * TILE + pair % 2 * 8 + lane % WARP // 4
            column = pair // 2 * 8 + lane % 4 * 2 + member
            value = ptx.read_sum(dtype).value(ptx.kept_as(dtype), _at(z), pair * 2 + member)
            put = tirx.BufferStore(tile, value.astype(dtype), [row, column][::order])
            kind = tirx.ForKind.UNROLLED if turned else tirx.ForKind.VECTORIZED
            return tirx.For(member, 0, 2, kind, put)

        return _unrolled(columns // 4, store)

    shape = (rows, columns)
    operands = [Operand(shape[::order], dtype, DYNAMIC_SHARED), Operand(shape, dtype, "local")]
    return define(operands, "SS", shape, element, in_each_lane(rows, run))


def tile_product(
    types: tuple[str, str, str],
    tile: tuple[int, int],
    scope: str,
    transposed: tuple[bool, bool],
    run: Callable[..., tirx.Stmt],
) -> Pair:
    (a, b, c), (left, right) = types, (-1 if flag else 1 for flag in transposed)

    def element(z: Any, x: Any, y: Any, i: Any, j: Any, k: Any) -> tirx.Stmt:
        term = x[(i, k)[::left]].astype(c) * y[(j, k)[::right]].astype(c)
        return tirx.BufferStore(z, z[i, j] + term, [i, j])

    operands = [
        Operand(tile, c, "local"),
        Operand((tile[0], tensor_depth(a))[::left], a, scope),
        Operand((tile[1], tensor_depth(a))[::right], b, scope),
    ]
    return define(operands, "SSR", [*tile, tensor_depth(a)], element, in_each_lane(tile[0], run))


def in_each_lane(rows: int, run: Callable[..., tirx.Stmt]) -> Callable[..., tirx.Stmt]:
    """`run(*buffers, lane)` by the threads that share a tile of so many rows."""

    def implementation(*buffers: ir.Var) -> tirx.Stmt:
        lane, tag = ir.Var("lane", "int32"), "threadIdx.x"
        thread = tirx.IterVar(None, ir.Var("thread", "int32"), tirx.IterVar.ThreadIndex, tag)
        lanes = rows // TILE * WARP
        return tirx.For(lane, 0, lanes, tirx.ForKind.THREAD_BINDING, run(*buffers, lane), thread)

    return implementation


def _unrolled(count: int, body: Callable[[ir.Var], tirx.Stmt]) -> tirx.Stmt:
    step = ir.Var("i", "int32")
    return tirx.For(step, 0, count, tirx.ForKind.UNROLLED, body(step))


def _at(tile: Any, row: Any = 0, column: Any = 0, mode: str = "r") -> ir.Expr:
    return tile.access_ptr(mode, offset=row * tile.ty.strides[0] + column, extent=1)
