"""Grouped keys in `nn.attention`, which TVM's lowering would give to the wrong heads."""

from typing import Any

from tvm import ir, relax

from schedlib.analysis.ir import op_name, static
from schedlib.graph.rewriter import Graph, shape_of, with_arguments

_HEADS = 2  # in [batch, length, heads, depth]


def share_grouped_keys(graph: Graph, call: Any) -> ir.Expr | None:
    if op_name(call) not in ("nn.attention", "nn.attention_bias"):
        return None
    query, key, value, *bias = call.args
    heads, own = (static(shape[_HEADS]) if (shape := shape_of(x)) else None for x in (query, key))
    if not heads or not own or heads == own:
        return None
    shared = [graph.emit(relax.op.repeat(x, heads // own, _HEADS)) for x in (key, value)]
    return with_arguments(call, [query, *shared, *bias])
