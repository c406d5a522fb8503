"""`scatter_elements`, lowered here for CPUs and wrapped for GPUs. TOPI's works on flat offsets.

Those go astray where the indices are narrower than the data, and hide one that is out of range.
"""

from contextlib import ExitStack
from typing import Any

from tvm import ir, te, tirx
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as T

from schedlib.analysis.ir import dtype_of, op_name, same
from schedlib.graph.rewriter import Graph, shape_of, with_arguments

_COMBINERS = {"add": tirx.Add, "mul": tirx.Mul, "min": tirx.Min, "max": tirx.Max}
_FOR_TRUTHS = {"add": tirx.Or, "mul": tirx.And, "min": tirx.And, "max": tirx.Or}
KINDS = ("update", *_COMBINERS)


def lower_scatters(graph: Graph, call: Any) -> ir.Expr | None:
    if op_name(call) != "scatter_elements" or not all(map(shape_of, call.args)):
        return None
    if (kind := str(call.attrs.reduction)) not in KINDS:
        return None
    axis = int(call.attrs.axis) % call.ty.ndim

    def steps(given: Any, results: Any) -> tirx.Stmt:
        return along_axis([*given, *results], axis, kind)

    def scatter(*operands: te.Tensor) -> te.Tensor:
        return te.extern([operands[0].shape], operands, steps, "scatter", str(call.ty.dtype))

    return graph.builder.call_te(scatter, *call.args, primfunc_name_hint="scatter_elements")


def along_axis(buffers: list[Any], axis: int, kind: str) -> Any:
    """The loops of `scatter_elements`."""
    data, indices, updates, result = buffers

    def entry(at: list[Any]) -> tuple[list[Any], ir.Expr]:
        index = from_front(indices[tuple(at)], data.ty.shape[axis])
        return [*at[:axis], index, *at[axis + 1 :]], updates[tuple(at)]

    return scatter_loops(data, result, indices.ty.shape, entry, kind, is_parallel=axis > 0)


def scatter_loops(
    data: Any, result: Any, shape: Any, entry: Any, kind: str, is_parallel: bool = False
) -> tirx.Stmt:
    """`result` is `data`, combined with the (place, value) of each `entry` of a shape in turn."""
    combine = (_FOR_TRUTHS if dtype_of(result) == "bool" else _COMBINERS).get(kind)
    with IRBuilder() as builder, T.serial(0, 1):
        with ExitStack() as nest:
            at = _loops(nest, data.ty.shape, is_parallel=True)
            T.buffer_store(result, data[tuple(at)], at)
        with ExitStack() as nest:
            at, value = entry(_loops(nest, shape, is_parallel))
            T.buffer_store(result, combine(result[tuple(at)], value) if combine else value, at)
    return builder.get()


def from_front(index: ir.Expr, extent: ir.Expr) -> ir.Expr:
    index = index.astype("int64")
    return tirx.Select(index < 0, index + extent, index)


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


def _loops(nest: ExitStack, shape: Any, is_parallel: bool) -> list[ir.Expr]:
    return [
        nest.enter_context((T.parallel if is_parallel and not d else T.serial)(0, extent))
        for d, extent in enumerate(shape)
    ]
