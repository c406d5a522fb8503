"""Reading an operand that was widened as it was packed, without narrowing it again.

`unsafe_set_dtype` casts each load back to the old type, and LLVM cannot know that this is exact.
"""

from tvm import ir, tirx

from schedlib.analysis.edits import rewrite
from schedlib.analysis.ir import dtype_of, find


def drop_round_trips(body: tirx.Stmt) -> tirx.Stmt:
    scratch = {alloc.buffer for alloc in find(body, tirx.AllocBuffer)}
    stores = find(body, tirx.BufferStore)

    def direct(cast: tirx.Cast) -> ir.Expr:
        narrowed = cast.value
        if not isinstance(narrowed, tirx.Cast) or "float16" not in dtype_of(narrowed):
            return cast
        load = narrowed.value
        if not isinstance(load, ir.TensorLoad) or load.source not in scratch:
            return cast
        stored = [store.value for store in stores if store.buffer.same_as(load.source)]
        is_exact = all(
            isinstance(value, tirx.Cast) and dtype_of(value.value) == dtype_of(narrowed)
            for value in stored
        )
        return load if is_exact and dtype_of(load) == dtype_of(cast) == "float32" else cast

    return rewrite(body, tirx.Cast, direct)
