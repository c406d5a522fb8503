"""Sorts and running sums on CPUs, lowered here because TOPI's forms have faults.

Its sorts misread bfloat16, lack the small integers, and lose their order at a NaN. Its running
sums round at each step, and write one element of an empty axis. Neither can be scheduled.
"""

from typing import Any

from tvm import ir, te, tirx, topi
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as T

from schedlib.analysis.ir import bytes_of, op_name
from schedlib.graph.rewriter import Graph, shape_of

SEQUENCES = ("sort", "argsort", "topk", "cumsum", "cumprod")
_WIDER = {"float16": "float32", "bfloat16": "float32", "float32": "float64"}


def lower_sequences(graph: Graph, call: Any) -> ir.Expr | None:
    if (name := op_name(call)) not in SEQUENCES or shape_of(call.args[0]) is None:
        return None
    lower = _scan if name.startswith("cum") else _sort
    return graph.builder.call_te(lambda x: lower(call, x), call.args[0], primfunc_name_hint=name)


def _sort(call: Any, x: te.Tensor) -> Any:
    name, attrs = op_name(call), call.attrs
    keys, axis = te.compute(x.shape, lambda *at: _key(x(*at)), "keys"), attrs.axis % x.ndim
    dtype = "int64" if name == "sort" else str(attrs.dtype)
    if name == "topk":
        order = topi.topk(keys, attrs.k, axis, "indices", not attrs.largest, dtype)
    else:
        order = topi.argsort(keys, axis=axis, is_ascend=not attrs.descending, dtype=dtype)

    def element(*at: Any) -> Any:
        return x(*at[:axis], order(*at).astype("int64"), *at[axis + 1 :])

    values = te.compute(order.shape, element, "values")
    wanted = {"sort": "values", "argsort": "indices"}.get(name) or attrs.ret_type
    return {"values": values, "indices": order, "both": [values, order]}[wanted]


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
