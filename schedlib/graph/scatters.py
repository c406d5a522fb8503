"""`scatter_elements` on CPUs, lowered here because TOPI's form works on flat offsets.

Those go astray where the indices are narrower than the data, and hide one that is out of range.
"""

from contextlib import ExitStack
from typing import Any

from tvm import ir, te, tirx
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as T

from schedlib.analysis.ir import op_name
from schedlib.graph.rewriter import Graph, shape_of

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


def _loops(nest: ExitStack, buffer: Any, is_parallel: bool) -> list[ir.Expr]:
    return [
        nest.enter_context((T.parallel if is_parallel and not d else T.serial)(0, extent))
        for d, extent in enumerate(buffer.ty.shape)
    ]
