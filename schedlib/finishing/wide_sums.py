"""A GPU thread's running sums of 16-bit floats are kept in float32, as the tensor cores' are.

In bfloat16, adding 1 to 256 gives 256.
"""

from typing import Any

from tvm import ir, s_tir, tirx

from schedlib.analysis.edits import rewrite, substitute
from schedlib.analysis.ir import dtype_of, find
from schedlib.analysis.reducers import is_own

_HALVES = ("float16", "bfloat16")


def widen_sums(body: tirx.Stmt) -> tirx.Stmt:
    """Only of registers that nothing reaches but loads and stores of single elements."""

    def is_sum(store: tirx.BufferStore) -> bool:
        return isinstance(store.value, tirx.Add) and is_own(store.value.a, store)

    viewed = {m.source.source for block in find(body, s_tir.SBlock) for m in block.match_buffers}
    sums = {store.buffer for store in find(body, tirx.BufferStore) if is_sum(store)} - viewed
    wide = {
        buffer: tirx.decl_buffer(buffer.ty.shape, "float32", buffer.name, scope="local")
        for buffer in sums
        if buffer.scope() == "local" and dtype_of(buffer) in _HALVES
    }

    def exact(term: ir.Expr) -> ir.Expr:
        if isinstance(term, tirx.Mul | tirx.Add):
            return type(term)(exact(term.a), exact(term.b))
        is_narrowed = isinstance(term, tirx.Cast) and getattr(term.value, "source", None) in held
        return term.value if is_narrowed else term.astype("float32")

    def widen(access: Any) -> Any:
        if isinstance(access, ir.TensorLoad) and access.source in wide:
            return tirx.BufferLoad(wide[access.source], access.indices).astype(dtype_of(access))
        if isinstance(access, tirx.BufferStore) and access.buffer in wide:
            return tirx.BufferStore(wide[access.buffer], exact(access.value), access.indices)
        return access

    held = set(wide.values())
    return (
        substitute(rewrite(body, (ir.TensorLoad, tirx.BufferStore), widen), wide) if wide else body
    )
