"""A GPU's running sums of 16-bit floats are kept in float32, as the tensor cores' are.

In bfloat16, adding 1 to 256 gives 256. Nor can TVM shuffle that type between a warp's lanes.
"""

from typing import Any

from tvm import ir, s_tir, tirx

from schedlib.analysis.edits import rewrite, substitute
from schedlib.analysis.ir import dtype_of, find, op_name
from schedlib.analysis.reducers import adds_to_own

_HALVES = ("float16", "bfloat16")


def widen_sums(body: tirx.Stmt) -> tirx.Stmt:
    """Only registers that no intrinsic views. What threads reduce together is widened too."""

    shared = [call for call in find(body, ir.Call) if op_name(call) == "tvm_thread_allreduce"]
    sums = {store.buffer for store in find(body, tirx.BufferStore) if adds_to_own(store)}
    sums |= {load.source for load in find(shared, ir.TensorLoad)}
    sums -= {m.source.source for block in find(body, s_tir.SBlock) for m in block.match_buffers}
    wide = {
        buffer: tirx.decl_buffer(buffer.ty.shape, "float32", buffer.name, scope="local")
        for buffer in sums
        if buffer.scope() == "local" and dtype_of(buffer) in _HALVES
    }
    held = set(wide.values())

    def unrounded(term: ir.Expr) -> ir.Expr:
        is_rounded = isinstance(term, tirx.Cast) and getattr(term.value, "source", None) in held
        return term.value if is_rounded else term

    def exact(term: ir.Expr) -> ir.Expr:
        if isinstance(term, tirx.Mul | tirx.Add):
            return type(term)(exact(term.a), exact(term.b))
        return unrounded(term).astype("float32")

    def widen(node: Any) -> Any:
        if isinstance(node, ir.TensorLoad) and node.source in wide:
            return tirx.BufferLoad(wide[node.source], node.indices).astype(dtype_of(node))
        if isinstance(node, tirx.BufferStore) and node.buffer in wide:
            return tirx.BufferStore(wide[node.buffer], exact(node.value), node.indices)
        if isinstance(node, tirx.AttrStmt) and node.attr_key == "reduce_scope":
            call = node.body.value
            call = ir.Call(call.op, [*map(unrounded, call.args)], ret_ty=call.ty)
            reducer = _widened(node.node)
            return tirx.AttrStmt(reducer, node.attr_key, node.value, tirx.Evaluate(call))
        return node

    kinds = (ir.TensorLoad, tirx.BufferStore, tirx.AttrStmt)
    return substitute(rewrite(body, kinds, widen), wide) if wide else body


def _widened(reducer: tirx.CommReducer) -> tirx.CommReducer:
    """TVM shares only sums, maxima and minima, each of its own two operands."""
    types = ["float32" if dtype_of(x) in _HALVES else dtype_of(x) for x in reducer.lhs]
    left, right = ([ir.Var(name, dtype) for dtype in types] for name in "xy")
    results = [type(r)(x, y) for r, x, y in zip(reducer.result, left, right, strict=True)]
    starts = [start.astype(t) for start, t in zip(reducer.identity_element, types, strict=True)]
    return tirx.CommReducer(left, right, results, starts)
