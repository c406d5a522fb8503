"""`scatter_elements`, lowered here for CPUs and wrapped for GPUs. TOPI's works on flat offsets.

Those go astray where the indices are narrower than the data, and hide one that is out of range.
"""

from contextlib import ExitStack
from typing import Any

from tvm import ir, te, tirx
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as T

from schedlib.analysis.ir import op_name, same
from schedlib.graph.rewriter import Graph, shape_of, with_arguments

_COMBINERS = {"add": tirx.Add, "mul": tirx.Mul, "min": tirx.Min, "max": tirx.Max}
_FOR_TRUTHS = {"add": tirx.Or, "mul": tirx.And, "min": tirx.And, "max": tirx.Or}


def lower_scatters(graph: Graph, call: Any) -> ir.Expr | None:
    if op_name(call) != "scatter_elements" or not all(map(shape_of, call.args)):
        return None
    if (kind := str(call.attrs.reduction)) not in ("update", *_COMBINERS):
        return None
    axis = int(call.attrs.axis) % call.ty.ndim
    combine = (_FOR_TRUTHS if str(call.ty.dtype) == "bool" else _COMBINERS).get(kind)

    def steps(given: Any, results: Any) -> tirx.Stmt:
        (data, indices, updates), (result,) = given, results
        with IRBuilder() as builder, T.serial(0, 1):
            with ExitStack() as nest:
                at = _loops(nest, data, is_parallel=True)
                T.buffer_store(result, data[tuple(at)], at)
            with ExitStack() as nest:
                at = _loops(nest, indices, is_parallel=axis > 0)
                index, value = indices[tuple(at)].astype("int64"), updates[tuple(at)]
                at[axis] = tirx.Select(index < 0, index + data.ty.shape[axis], index)
                T.buffer_store(result, combine(result[tuple(at)], value) if combine else value, at)
        return builder.get()

    def scatter(*operands: te.Tensor) -> te.Tensor:
        return te.extern([operands[0].shape], operands, steps, "scatter", str(call.ty.dtype))

    return graph.builder.call_te(scatter, *call.args, primfunc_name_hint="scatter_elements")


def wrap_scatters(graph: Graph, call: Any) -> ir.Expr | None:
    """A GPU keeps TOPI's kernel, which gets only the corner of the data that the indices cover."""
    if op_name(call) != "scatter_elements" or not all(map(shape_of, call.args)):
        return None
    data, indices, updates = call.args
    axis = int(call.attrs.axis) % call.ty.ndim
    pairs = enumerate(zip(shape_of(data) or [], shape_of(indices) or [], strict=True))
    if not (narrower := [d for d, pair in pairs if d not in (0, axis) and not same(*pair)]):
        return None

    def corner(x: te.Tensor, places: te.Tensor) -> te.Tensor:
        shape = [(places if d in narrower else x).shape[d] for d in range(x.ndim)]
        return te.compute(shape, lambda *at: x(*at), "corner")

    def pasted(x: te.Tensor, part: te.Tensor) -> te.Tensor:
        def element(*at: Any) -> Any:
            is_inside = tirx.all(*(at[d] < part.shape[d] for d in narrower))
            return tirx.if_then_else(is_inside, part(*at), x(*at))

        return te.compute(x.shape, element, "pasted")

    part = graph.builder.emit_te(corner, data, indices)
    scattered = graph.emit(with_arguments(call, [part, indices, updates]))
    return graph.builder.call_te(pasted, data, scattered)


def _loops(nest: ExitStack, buffer: Any, is_parallel: bool) -> list[ir.Expr]:
    return [
        nest.enter_context((T.parallel if is_parallel and not d else T.serial)(0, extent))
        for d, extent in enumerate(buffer.ty.shape)
    ]
