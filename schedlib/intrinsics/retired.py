"""CUDA intrinsics that no schedule uses, but that released work dirs name.

Their traces leave pipelines and barriers to TVM, which sees only accesses by `access_ptr`. Both
operands' fragments have A's layout.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from tvm import tirx

from schedlib.analysis.edits import sequence
from schedlib.analysis.ir import bytes_of
from schedlib.intrinsics import cuda, ptx
from schedlib.intrinsics.cuda import TILE, in_each_lane, name
from schedlib.intrinsics.frame import Operand, Pair, define
from schedlib.target.gpu import DYNAMIC_SHARED

# From the order of A's four matrices to that of B's, and back.
_SWAP_MIDDLE = ptx.DeviceFunction(
    "swap_middle",
    "void* fragment",
    "unsigned *r = (unsigned*)fragment, second = r[1];\nr[1] = r[2], r[2] = second;",
)
_OFFSET = ptx.DeviceFunction(
    "offset", "void* tile, int bytes", "return (char*)tile + bytes;", "void*"
)


def definitions() -> dict[str, Callable[[], Pair]]:
    table: dict[str, Callable[[], Pair]] = {}
    for a, b, c in (types for types in cuda.TENSOR_TYPES if "bfloat16" not in types):
        table[name("mma", a, b, c)] = partial(_mma, a, b, c, False)
        if c == "int32":
            table[name("mma_saturating", a, b, c)] = partial(_mma, a, b, c, True)
        table[name("load", a)] = partial(_load, a, False)
        table[name("zero", c)] = partial(cuda.clear_sums, c, TILE, TILE)
        table[name("store", c)] = partial(_store, c)
    table[name("load_transposed", "float16")] = partial(_load, "float16", True)
    copied = ("int8", "uint8", "float16", "float32")
    return table | {name("cp_async", dtype): partial(_cp_async, dtype) for dtype in copied}


def _cp_async(dtype: str) -> Pair:
    count = 16 // bytes_of(dtype)
    return define(
        [Operand((count,), dtype, DYNAMIC_SHARED), Operand((count,), dtype, "global")],
        "S",
        [count],
        lambda to, source, i: tirx.BufferStore(to, source[i], [i]),
        lambda to, source: ptx.copy_async(16)(to.access_ptr("w"), source.access_ptr("r"), 1),
    )


def _mma(a: str, b: str, c: str, saturate: bool) -> Pair:
    multiply = ptx.warp_product(a, b, c, saturate)

    def run(z: Any, x: Any, y: Any, _lane: Any) -> tirx.Stmt:
        swap = _SWAP_MIDDLE(y.access_ptr("rw"))
        pointers = z.access_ptr("rw"), x.access_ptr("r"), y.access_ptr("r")
        return sequence([swap, multiply(*pointers), swap])

    return cuda.tile_product((a, b, c), (TILE, TILE), "local", (False, False), run)


def _load(dtype: str, transposed: bool) -> Pair:
    def element(fragment: Any, tile: Any, i: Any, j: Any) -> tirx.Stmt:
        return tirx.BufferStore(fragment, tile[i, j], [j, i] if transposed else [i, j])

    def run(fragment: Any, tile: Any, lane: Any) -> tirx.Stmt:
        down_first = (lane % 16, lane // 16)
        row, half = (lane // 16 * 8 + lane % 8, lane // 8 % 2) if transposed else down_first
        offset = row * tile.ty.strides[0] * bytes_of(dtype) + half * 16
        start = _OFFSET.value("handle", tile.access_ptr("r"), offset)
        return ptx.load_matrices(transposed)(fragment.access_ptr("w"), start)

    shape = (TILE, cuda.tensor_depth(dtype))
    operands = [Operand(shape, dtype, "local"), Operand(shape, dtype, DYNAMIC_SHARED)]
    return define(operands, "SS", shape, element, in_each_lane(TILE, run))


def _store(dtype: str) -> Pair:
    def element(tile: Any, z: Any, i: Any, j: Any) -> tirx.Stmt:
        return tirx.BufferStore(tile, z[i, j], [i, j])

    def run(tile: Any, z: Any, lane: Any) -> tirx.Stmt:
        word, kept = ("int", "int32") if dtype == "int32" else ("float", "float32")
        read = ptx.DeviceFunction(f"{word}_sum", "void* c, int i", f"return (({word}*)c)[i];", word)

        def store(i: int) -> tirx.Stmt:
            place = [lane // 4 + i // 2 % 2 * 8, lane % 4 * 2 + i % 2 + i // 4 * 8]
            return tirx.BufferStore(
                tile, read.value(kept, z.access_ptr("r"), i).astype(dtype), place
            )

        return sequence([store(i) for i in range(8)])

    shape = (TILE, TILE)
    operands = [Operand(shape, dtype, DYNAMIC_SHARED), Operand(shape, dtype, "local")]
    return define(operands, "SS", shape, element, in_each_lane(TILE, run))
