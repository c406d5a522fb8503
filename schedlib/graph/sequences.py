"""Sorts and running sums, lowered here for CPUs and wrapped for GPUs.

TOPI's sorts misread bfloat16, lack the small integers, and lose their order at a NaN. Its running
sums round at each step, and write one element of an empty axis. Neither can be scheduled.
"""

from typing import Any

from tvm import ir, relax, te, tirx, topi
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as T

from schedlib.analysis.ir import bytes_of, op_name
from schedlib.graph.rewriter import Graph, shape_of, with_arguments

SEQUENCES = ("sort", "argsort", "topk", "cumsum", "cumprod")
_WIDER = {"float16": "float32", "bfloat16": "float32", "float32": "float64"}


def lower_sequences(graph: Graph, call: Any) -> ir.Expr | None:
    if (name := op_name(call)) not in SEQUENCES or shape_of(call.args[0]) is None:
        return None
    lower = _scan if name.startswith("cum") else _sort
    return graph.builder.call_te(lambda x: lower(call, x), call.args[0], primfunc_name_hint=name)


def wrap_sequences(graph: Graph, call: Any) -> ir.Expr | None:
    """A GPU keeps TOPI's kernels, which get integers to sort and float32 to sum."""
    if (name := op_name(call)) not in SEQUENCES or shape_of(x := call.args[0]) is None:
        return None
    if name.startswith("cum"):
        if _WIDER.get(dtype := str(call.ty.dtype)) != "float32":
            return None
        wide = with_arguments(call, [graph.emit(relax.op.astype(x, "float32"))], dtype="float32")
        return relax.op.astype(graph.emit(wide), dtype)
    if "float" not in str(x.ty.dtype):
        return None
    attrs, keys = call.attrs, graph.builder.emit_te(_keys, x, primfunc_name_hint="keys")
    if name == "topk":
        order = graph.emit(with_arguments(call, [keys], ret_type="indices"))
    else:
        dtype = "int32" if name == "sort" else attrs.dtype
        order = graph.emit(relax.op.argsort(keys, attrs.axis, attrs.descending, dtype))
    if (wanted := _wanted(call)) == "indices":
        return order
    values = graph.emit(relax.op.gather_elements(x, order, attrs.axis))
    return values if wanted == "values" else ir.Tuple([values, order])


def _sort(call: Any, x: te.Tensor) -> Any:
    name, attrs = op_name(call), call.attrs
    keys, axis = _keys(x), attrs.axis % x.ndim
    dtype = "int64" if name == "sort" else str(attrs.dtype)
    if name == "topk":
        order = topi.topk(keys, attrs.k, axis, "indices", not attrs.largest, dtype)
    else:
        order = topi.argsort(keys, axis=axis, is_ascend=not attrs.descending, dtype=dtype)

    def element(*at: Any) -> Any:
        return x(*at[:axis], order(*at).astype("int64"), *at[axis + 1 :])

    values = te.compute(order.shape, element, "values")
    return {"values": values, "indices": order, "both": [values, order]}[_wanted(call)]


def _wanted(call: Any) -> str:
    return {"sort": "values", "argsort": "indices"}.get(op_name(call)) or str(call.attrs.ret_type)


def _keys(x: te.Tensor) -> te.Tensor:
    return te.compute(x.shape, lambda *at: _key(x(*at)), "keys")


def _key(value: ir.Expr) -> ir.Expr:
    """An integer in the same order, where NaN is the greatest and the two zeros tie."""
    dtype = str(value.ty.dtype)
    word = "int64" if bytes_of(dtype) == 8 or dtype == "uint32" else "int32"
    if "float" not in dtype:
        return (
            value.astype(word) ^ tirx.min_value(word) if dtype == "uint64" else value.astype(word)
        )
    real = word.replace("int", "float")
    bits, most = tirx.reinterpret(word, value.astype(real)), tirx.max_value(word)
    size = bits & most
    is_nan = size > tirx.reinterpret(word, tirx.const(float("inf"), real))
    return tirx.Select(is_nan, most, tirx.Select(bits < 0, -size, size))


def _scan(call: Any, x: te.Tensor) -> te.Tensor:
    dtype, is_sum, exclusive = str(call.ty.dtype), op_name(call) == "cumsum", call.attrs.exclusive
    if call.attrs.axis is None:
        x = topi.reshape(x, [topi.utils.prod(x.shape)])
    axis, wide = int(call.attrs.axis or 0) % x.ndim, _WIDER.get(dtype, dtype)
    others = [extent for d, extent in enumerate(x.shape) if d != axis]

    def steps(given: Any, results: Any) -> tirx.Stmt:
        with (
            IRBuilder() as builder,
            T.parallel(0, topi.utils.prod([tirx.const(1, "int64"), *others])) as row,
        ):
            at = [row // topi.utils.prod(others[d + 1 :]) % n for d, n in enumerate(others)]
            total = T.alloc_buffer([1], wide)
            T.buffer_store(total, tirx.const(int(not is_sum), wide), [0])
            with T.serial(0, x.shape[axis]) as step:
                at.insert(axis, step)
                if exclusive:
                    T.buffer_store(results[0], total[0].astype(dtype), at)
                term = given[0][tuple(at)].astype(dtype).astype(wide)
                T.buffer_store(total, total[0] + term if is_sum else total[0] * term, [0])
                if not exclusive:
                    T.buffer_store(results[0], total[0].astype(dtype), at)
        return builder.get()

    return te.extern([x.shape], [x], steps, name=op_name(call), dtype=dtype)
