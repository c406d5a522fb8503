"""Moving the range of outlier channels from a layer's input into its weights.

This is SmoothQuant (Xiao et al., arXiv 2211.10438): x·W = (x / s)·(s·W), with
s = max|x|^α / max|W|^(1 − α) for each input channel.
"""

from collections import defaultdict
from typing import Any

import numpy as np
from tvm import ir, relax

from schedlib.analysis.ir import op_name
from schedlib.graph import simplify
from schedlib.graph.rewriter import (
    Graph,
    as_constant,
    constant,
    is_constant,
    rewrite_graph,
    with_arguments,
)
from schedlib.quantization.probe import Watch, watched


def smooth(mod: ir.IRModule, calibration: Any, strength: float) -> ir.IRModule:
    """Layers that share an input share its factors, so that it is still quantized only once."""
    mod = simplify(mod)
    weights: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(()))
    inputs = weights.copy()
    numbers: dict[ir.Expr, int] = {}

    def look(graph: Graph, call: Any, watch: Watch) -> None:
        if _is_layer(call):
            number = numbers.setdefault(call.args[0], len(numbers))
            largest = np.abs(np.asarray(constant(call.args[1]), "float32")).max(1)
            weights[number] = np.maximum(weights[number], largest)
            watch(number, call.args[0])

    for tensors in watched(mod, look, calibration):
        for number, values in tensors.items():
            rows = np.asarray(values, "float32").reshape(-1, values.shape[-1])
            inputs[number] = np.maximum(inputs[number], np.abs(rows).max(0, initial=0))
    numbers.clear()
    divided: dict[ir.Expr, ir.Expr] = {}

    def move(graph: Graph, call: Any) -> ir.Expr | None:
        if not _is_layer(call):
            return None
        data, matrix = call.args[0], call.args[1].value.numpy()
        x, w = (ranges[numbers.setdefault(data, len(numbers))] for ranges in (inputs, weights))
        is_used = (x > 0) & (w > 0)
        factors = np.where(is_used, x, 1) ** strength / np.where(is_used, w, 1) ** (1 - strength)
        if data not in divided or not isinstance(data, relax.DataflowVar):
            inverse = as_constant((1 / factors).astype(matrix.dtype))
            divided[data] = graph.emit(relax.op.multiply(data, inverse))
        scaled = as_constant((matrix * factors[:, None]).astype(matrix.dtype))
        return with_arguments(call, [divided[data], scaled])

    return rewrite_graph(mod, move, only="main")


def _is_layer(call: Any) -> bool:
    if op_name(call) != "matmul" or "float" not in str(call.ty.dtype):
        return False
    return is_constant(call.args[1]) and call.args[1].ty.ndim == 2
