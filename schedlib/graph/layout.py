"""Keeping channels innermost between convolutions.

Each convolution is wrapped in transposes, to channels-last and back. The one on the way out then
sinks past every operator that does not mind, until it meets the next one's and they cancel.
With channels last, every convolution reads and writes whole vectors, and a 1×1 is a plain dense.
"""

from typing import Any

from tvm import ir, relax

from schedlib.analysis.ir import op_name, same
from schedlib.graph.folding import CONVOLUTIONS
from schedlib.graph.lifting import Again, lifted_elementwise
from schedlib.graph.rewriter import Graph, axes_of, shape_of, with_arguments

_ELEMENTWISE = frozenset(
    """abs add astype ceil clip divide erf exp floor maximum minimum multiply negative power round
    rsqrt sigmoid sqrt square subtract tanh where greater less right_shift left_shift
    nn.gelu nn.gelu_tanh nn.leakyrelu nn.relu nn.silu nn.softplus""".split()  # noqa: SIM905
)
_POOLS = frozenset(f"nn.{kind}_pool{n}d" for kind in ("max", "avg", "adaptive_avg") for n in "123")
_REDUCTIONS = frozenset(("sum", "mean", "max", "min"))


def channels_last(graph: Graph, call: Any) -> ir.Expr | None:
    name = op_name(call)
    if not name or shape_of(call) is None:
        return None
    if name in CONVOLUTIONS:
        return _convolution(graph, call)
    if name == "permute_dims":
        return graph.permute(call.args[0], axes_of(call))
    operands = list(call.args)
    if name in _ELEMENTWISE:
        return _past_elementwise(graph, call, operands, lambda xs: with_arguments(call, xs))
    if _is_concat(call):
        axis = _back(max(call.ty.ndim, 2))[call.attrs.axis]
        return _past_elementwise(
            graph, call, operands[0].fields, lambda xs: relax.op.concat(xs, axis)
        )
    if name == "call_tir" and (again := lifted_elementwise(graph, call)):
        return _past_elementwise(graph, call, operands[1].fields, again)
    if not operands or not graph.producer(operands[0], "permute_dims"):
        return None
    if name == "reshape":
        return _past_reshape(graph, call)
    if not _is_channels_last(graph, operands[0]):
        return None
    if (
        name in _POOLS
        and call.attrs.layout == call.attrs.out_layout
        and call.attrs.layout[1] == "C"
    ):
        layout = _moved(call.attrs.layout)
        return _wrapped(graph, call, layout=layout, out_layout=layout)
    if name in _REDUCTIONS and call.attrs.keepdims and call.attrs.axis is not None:
        back = _back(call.ty.ndim)
        return _wrapped(graph, call, axis=[back[int(axis)] for axis in call.attrs.axis])
    return None


def _convolution(graph: Graph, call: ir.Call) -> ir.Expr | None:
    layout, kernel = call.attrs.data_layout, call.attrs.kernel_layout
    if not (layout.isupper() and kernel.isupper() and layout[:2] == "NC"):
        return None
    if call.attrs.out_layout != layout:
        return None
    wanted = layout[2:] + "IO"
    weights = graph.emit(graph.permute(call.args[1], [kernel.index(axis) for axis in wanted]))
    moved = _moved(layout)
    return _wrapped(graph, call, weights, data_layout=moved, out_layout=moved, kernel_layout=wanted)


def _wrapped(graph: Graph, call: ir.Call, *others: ir.Expr, **changes: Any) -> ir.Expr:
    rank = call.ty.ndim
    data = graph.emit(graph.permute(call.args[0], _forth(rank)))
    result = graph.emit(with_arguments(call, [data, *others], **changes))
    return relax.op.permute_dims(result, _back(rank))


def _past_elementwise(
    graph: Graph, call: ir.Call, operands: list[ir.Expr], again: Again
) -> ir.Expr | None:
    rank = call.ty.ndim
    if not any(_is_channels_last(graph, x) and x.ty.ndim == rank for x in operands):
        return None
    if any(isinstance(x.ty, relax.TensorType) and shape_of(x) is None for x in operands):
        return None

    def moved(operand: ir.Expr) -> ir.Expr:
        if not (shape := shape_of(operand)):  # a scalar
            return operand
        if len(shape) < rank:
            operand = graph.emit(graph.reshape(operand, [1] * (rank - len(shape)) + shape))
        return graph.emit(graph.permute(operand, _forth(rank)))

    result = again([moved(operand) for operand in operands])
    return relax.op.permute_dims(graph.emit(result), _back(rank))


def _past_reshape(graph: Graph, call: ir.Call) -> ir.Expr | None:
    """A reshape of the channels alone, as in a channel shuffle, leaves the image where it is."""
    permute = graph.producer(call.args[0], "permute_dims")
    axes, old, new = axes_of(permute), shape_of(call.args[0]), shape_of(call)
    if old is None or new is None or axes[0] != 0:
        return None
    image = axes[-1]  # its rank, if it lies just after the batch in the source
    if not 0 < image < min(len(old), len(new)) - 1 or axes[-image:] != list(range(1, image + 1)):
        return None
    kept = [(old[d], new[d]) for d in (0, *range(-image, 0))]
    if not all(same(a, b) for a, b in kept):
        return None
    source = graph.emit(graph.permute(permute.args[0], [0, *axes[-image:], *axes[1:-image]]))
    result = graph.emit(graph.reshape(source, [new[0], *new[-image:], *new[1:-image]]))
    return relax.op.permute_dims(result, [0, *range(image + 1, len(new)), *range(1, image + 1)])


def _is_channels_last(graph: Graph, value: ir.Expr) -> bool:
    permute = graph.producer(value, "permute_dims")
    return bool(permute) and value.ty.ndim > 2 and axes_of(permute) == _back(value.ty.ndim)


def _is_concat(call: ir.Call) -> bool:
    if op_name(call) != "concat":
        return False
    return isinstance(call.args[0], ir.Tuple) and call.attrs.axis is not None


def _forth(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def _back(rank: int) -> list[int]:
    return [0, rank - 1, *range(1, rank - 1)]


def _moved(layout: str) -> str:
    return "".join(layout[axis] for axis in _forth(len(layout)))
