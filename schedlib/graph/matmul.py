"""Folding the transposes around a matmul into its indices, as attention needs."""

from typing import Any

from tvm import ir, te

from schedlib.analysis.ir import op_name, static
from schedlib.graph.rewriter import Graph, axes_of, shape_of


def fold_output_transpose(graph: Graph, call: Any) -> ir.Expr | None:
    if op_name(call) != "permute_dims":
        return None
    matmul = graph.producer(call.args[0], "matmul", sole_user=True)
    return _folded(graph, matmul, axes_of(call)) if matmul else None


def fold_input_transposes(graph: Graph, call: Any) -> ir.Expr | None:
    if op_name(call) != "matmul" or not any(graph.producer(x, "permute_dims") for x in call.args):
        return None
    return _folded(graph, call, list(range(call.ty.ndim)))


def _folded(graph: Graph, matmul: ir.Call, output_axes: list[int]) -> ir.Expr | None:
    shape, shapes = shape_of(matmul), [shape_of(operand) for operand in matmul.args]
    if shape is None or any(s is None or len(s) < 2 for s in shapes):
        return None
    dtype = str(matmul.ty.dtype)
    sources, orders = [], []
    for operand in matmul.args:
        permute = graph.producer(operand, "permute_dims")
        sources.append(permute.args[0] if permute else operand)
        orders.append(axes_of(permute) if permute else list(range(operand.ty.ndim)))

    def product(left: te.Tensor, right: te.Tensor, extents: list[ir.Expr]) -> te.Tensor:
        k = te.reduce_axis((0, left.shape[orders[0][-1]]), "k")

        def read(tensor: te.Tensor, order: list[int], index: list[Any]) -> ir.Expr:
            index = index[-len(order) :]
            stored = [index[order.index(d)] for d in range(len(order))]
            pairs = zip(stored, tensor.shape, strict=True)
            at = [0 if static(extent) == 1 and i is not k else i for i, extent in pairs]
            return tensor(*at).astype(dtype)

        def element(*stored: ir.Var) -> ir.Expr:
            *batch, i, j = (stored[output_axes.index(d)] for d in range(len(stored)))
            term = read(left, orders[0], [*batch, i, k]) * read(right, orders[1], [*batch, k, j])
            return te.sum(term, k)

        return te.compute([extents[axis] for axis in output_axes], element, "matmul")

    return graph.builder.call_te(product, *sources, shape, primfunc_name_hint="matmul")
