"""The modes that need no data: "dynamic", which scales each token as it comes, and "weights"."""

from typing import Any

import numpy as np
from tvm import ir, relax, te

from schedlib.analysis.ir import op_name
from schedlib.base.errors import SchedlibError, warn
from schedlib.graph import simplify
from schedlib.graph.grouped import TINY, GroupedWeights, grouped_matmul
from schedlib.graph.integers.values import cast, nearest_byte
from schedlib.graph.rewriter import (
    Graph,
    as_constant,
    constant,
    is_constant,
    rewrite_graph,
    shape_of,
)
from schedlib.quantization.annotate import check_bound
from schedlib.quantization.config import QConfig
from schedlib.quantization.histogram import decibels
from schedlib.quantization.layers import Layer, with_layers
from schedlib.quantization.naming import Names

op = relax.op


def quantize_without_data(mod: ir.IRModule, config: QConfig) -> ir.IRModule:
    mod = simplify(mod)
    rewriter = _Rewriter(config, mod["main"])
    mod = rewrite_graph(mod, rewriter.visit, only="main")
    rewriter.names.check_all_matched()
    if not rewriter.layers:
        warn("Nothing was quantized: the module has no matmul or embedding that the config allows.")
    # Layers that share an input round it once.
    mod = relax.transform.EliminateCommonSubexpr(call_only=False)(mod)
    return with_layers(relax.transform.DeadCodeElimination()(mod), rewriter.layers)


class _Rewriter:
    def __init__(self, config: QConfig, main: relax.Function):
        self._config, self._main, self.names = config, main, Names(main, config)
        self.layers: list[Layer] = []

    def visit(self, graph: Graph, call: Any) -> ir.Expr | None:
        name = op_name(call)
        if name not in ("matmul", "take") or "float" not in str(call.ty.dtype):
            return None
        kind, weights = ("dense", call.args[1]) if name == "matmul" else ("embedding", call.args[0])
        if not is_constant(weights) and kind == "dense":
            check_bound(graph, self._main, weights, kind)
        if not is_constant(weights) or weights.ty.ndim != 2 or shape_of(call) is None:
            return None
        if kind == "embedding" and (call.attrs.axis is None or call.attrs.axis % 2):
            return None
        layer, matrix = self.names.next(kind, weights), np.asarray(constant(weights), "float32")
        if layer.is_skipped or not self._config.enables(name) or not matrix.size:
            return None
        if not np.isfinite(matrix).all():
            if kind == "embedding":
                return None  # It may be a table of masks.
            raise SchedlibError(f"The weights of {layer.name} hold NaN or infinity.")
        if kind == "embedding":
            result = self._embedding(graph, call, layer.name, matrix)
        else:
            product = self._dynamic if self._config.mode == "dynamic" else self._grouped
            result = product(graph, cast(graph, call.args[0], "float32"), layer.name, matrix)
        return None if result is None else cast(graph, graph.emit(result), str(call.ty.dtype))

    def _embedding(self, graph: Graph, call: ir.Call, name: str, table: np.ndarray) -> ir.Expr:
        """Always in 8 bits, with a scale for each row."""
        parts = self._symmetric(name, table, axis=1, bits=8)
        whole, scales = (op.take(as_constant(x), call.args[1], 0, call.attrs.mode) for x in parts)
        return op.astype(whole, "float32") * scales

    def _dynamic(self, graph: Graph, x: ir.Expr, name: str, matrix: np.ndarray) -> ir.Expr | None:
        """x = whole·step + origin, so the origin adds a multiple of each column's sum."""
        config = self._config
        if len(matrix) * 255 * 127 >= 2**31:
            warn(f"{name} sums {len(matrix)} products, which could overflow. It stays in float.")
            return None
        axis = 0 if config.per_channel else None
        weights, scales = self._symmetric(name, matrix, axis, config.nbit_weight)
        dtype = "uint8" if config.use_unsigned else "int8"
        rounded = graph.builder.emit_te(_round_tokens, x, dtype, primfunc_name_hint="round_tokens")
        whole, step, origin = (graph.emit(rounded[i]) for i in range(3))
        sums = op.astype(op.matmul(whole, as_constant(weights), out_dtype="int32"), "float32")
        totals = as_constant(weights.sum(0, dtype="float32"))
        return (sums * step + origin * totals) * as_constant(scales.ravel())

    def _grouped(self, graph: Graph, x: ir.Expr, name: str, matrix: np.ndarray) -> ir.Expr:
        config = self._config
        group, top = config.group_size, 2**config.nbit_weight - 1
        padded = np.pad(matrix, [(0, -len(matrix) % group), (0, 0)])
        groups = padded.reshape(-1, group, matrix.shape[1])
        low, high = groups.min(1, initial=0), groups.max(1, initial=0)
        scales = np.maximum((high - low) / top, np.float32(TINY))
        zeros = np.round(-low / scales)
        codes = np.clip(np.round(groups / scales[:, None]) + zeros[:, None], 0, top)
        codes = np.asarray(codes, "uint8").reshape(padded.shape)[: len(matrix)]
        weights = GroupedWeights(codes, scales, zeros.astype("uint8"), 4 if top < 16 else 8, group)
        self._note(name, matrix, weights.dequantized(), scales)
        return grouped_matmul(graph.builder, x, weights, config.round_inputs)

    def _symmetric(
        self, name: str, matrix: np.ndarray, axis: int | None, bits: int
    ) -> tuple[np.ndarray, np.ndarray]:
        largest = np.abs(matrix).max(axis, keepdims=True)
        scales = np.maximum(largest / (2 ** (bits - 1) - 1), np.float32(TINY))
        whole = np.round(matrix / scales).astype("int8")
        self._note(name, matrix, whole * scales, scales)
        return whole, scales

    def _note(self, name: str, matrix: np.ndarray, rounded: np.ndarray, scales: np.ndarray) -> None:
        signal, noise = (np.square(x).sum(dtype="float64") for x in (matrix, rounded - matrix))
        self.layers.append(Layer(name, None, None, float(scales.max()), decibels(signal, noise)))


def _round_tokens(x: te.Tensor, dtype: str) -> list[te.Tensor]:
    """Each row over its own range: its bytes, their step, and the value of a zero byte."""
    shape, least = [*x.shape[:-1], te.const(1, x.shape[-1].ty.dtype)], int(np.iinfo(dtype).min)

    def extreme(reducer: Any) -> te.Tensor:
        k = te.reduce_axis((0, x.shape[-1]), "k")
        return te.compute(shape, lambda *i: reducer(x(*i[:-1], k), k), "extreme")

    low, high = extreme(te.min), extreme(te.max)
    step = te.compute(shape, lambda *i: (high(*i) - low(*i)) / 255, "step")
    origin = te.compute(shape, lambda *i: low(*i) - step(*i) * least, "origin")

    def rounded(*i: ir.Var) -> ir.Expr:
        row = (*i[:-1], 0)
        return nearest_byte((x(*i) - low(*row)) * (1 / (step(*row) + TINY)), least, dtype)

    return [te.compute(x.shape, rounded, "rounded"), step, origin]
