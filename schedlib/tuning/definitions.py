"""A model's reference is lowered by TVM. Where that is inexact, this gives the definition instead.

Nothing here is shared with `prepare`, so that a fault in one of its rewrites cannot hide.
"""

import re
from typing import Any

import numpy as np
from tvm import ir, relax
from tvm.relax import op

from schedlib.analysis.ir import op_name
from schedlib.graph.rewriter import Graph, as_constant, field_names, shape_of, with_arguments

_NORMS = ("nn.layer_norm", "nn.rms_norm", "nn.group_norm", "nn.instance_norm")
_HALVES = ("float16", "bfloat16")
_ACCUMULATES = re.compile(
    r"matmul|(cum)?(sum|prod)|mean|variance|std|nn\.(conv|.*(avg_pool|softmax)).*"
)
_SORTS = ("sort", "argsort", "topk")


def by_definition(graph: Graph, call: Any) -> ir.Expr | None:
    name = op_name(call)
    if name in _NORMS and shape_of(call) is not None:
        return op.astype(_norm(graph, call), call.ty.dtype)
    if _ACCUMULATES.fullmatch(name) and str(call.ty.dtype) in _HALVES:
        fields = {"out_dtype", "dtype"}.intersection(field_names(call.attrs))
        operands = [graph.emit(op.astype(x, "float64")) for x in call.args]
        wide = with_arguments(call, operands, **dict.fromkeys(fields, "float64"))
        return op.astype(graph.emit(wide), call.ty.dtype)
    if name in _SORTS and str(call.args[0].ty.dtype) == "bfloat16":
        return _sorted_as_float32(graph, call)
    return None


def _norm(graph: Graph, call: Any) -> ir.Expr:
    """TVM's take E[x²] − E[x]² in float32, which cancels to nothing when the mean is large."""
    name, attrs, shape = op_name(call), call.attrs, shape_of(call) or []
    x, *affine = (graph.emit(op.astype(value, "float64")) for value in call.args)
    axes = scaled_axes = sorted(int(axis) % len(shape) for axis in attrs.axes)
    if name in ("nn.group_norm", "nn.instance_norm"):
        scaled_axes = [channel := attrs.channel_axis % len(shape)]
    if name == "nn.group_norm":
        groups = [attrs.num_groups, shape[channel] // attrs.num_groups]
        x = graph.emit(op.reshape(x, [*shape[:channel], *groups, *shape[channel + 1 :]]))
        axes = sorted({channel + 1, *(axis + (axis >= channel) for axis in axes)})
    if name != "nn.rms_norm":
        x = graph.emit(x - op.mean(x, axes, keepdims=True))
    power = op.mean(x * x, axes, keepdims=True) + as_constant(np.array(attrs.epsilon))
    result = op.reshape(x / op.sqrt(power), shape)
    along = [extent if axis in scaled_axes else 1 for axis, extent in enumerate(shape)]
    if name == "nn.rms_norm" or attrs.scale:
        result = result * op.reshape(affine[0], along)
    if name != "nn.rms_norm" and attrs.center:
        result = result + op.reshape(affine[1], along)
    return result


def _sorted_as_float32(graph: Graph, call: Any) -> ir.Expr:
    """TVM misreads bfloat16."""
    wide = graph.emit(with_arguments(call, [graph.emit(op.astype(call.args[0], "float32"))]))
    if isinstance(call.ty, relax.TupleType):
        return ir.Tuple([graph.emit(op.astype(wide[0], "bfloat16")), graph.emit(wide[1])])
    return op.astype(wide, call.ty.dtype)
