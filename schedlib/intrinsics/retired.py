"""CUDA intrinsics that no schedule uses, but that released work dirs name.

Their traces leave the pipeline to TVM, and give both operands' fragments A's layout.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from tvm import tirx

from schedlib.analysis.edits import sequence
from schedlib.analysis.ir import bytes_of
from schedlib.intrinsics import cuda, ptx
from schedlib.intrinsics.cuda import TILE, name
from schedlib.intrinsics.frame import Operand, Pair, define
from schedlib.target.gpu import DYNAMIC_SHARED

# From the order of A's four matrices to that of B's, and back.
_SWAP_MIDDLE = ptx.DeviceFunction(
    "swap_middle",
    "void* fragment",
    "unsigned *r = (unsigned*)fragment, second = r[1];\nr[1] = r[2], r[2] = second;",
)


def definitions() -> dict[str, Callable[[], Pair]]:
    table: dict[str, Callable[[], Pair]] = {}
    for a, b, c in (types for types in cuda.TENSOR_TYPES if "bfloat16" not in types):
        table[name("mma", a, b, c)] = partial(_mma, a, b, c, False)
        if c == "int32":
            table[name("mma_saturating", a, b, c)] = partial(_mma, a, b, c, True)
        table[name("load", a)] = partial(cuda.load_fragment, a, 0, False)
        table[name("zero", c)] = partial(cuda.clear_sums, c, TILE, TILE)
        table[name("store", c)] = partial(cuda.store_sums, c, TILE, TILE, False)
    table[name("load_transposed", "float16")] = partial(cuda.load_fragment, "float16", 0, True)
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
