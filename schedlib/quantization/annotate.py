"""Deciding what becomes an integer, and putting a simulated quantize wherever bits are dropped."""

import math
from itertools import count
from typing import Any

import numpy as np
from tvm import ir, relax

from schedlib.analysis.edits import substitute
from schedlib.analysis.ir import op_name
from schedlib.base.errors import SchedlibError, warn
from schedlib.graph import rewriter, simplify
from schedlib.graph.folding import CONVOLUTIONS
from schedlib.graph.lifting import raise_bounds
from schedlib.quantization.config import QConfig
from schedlib.quantization.naming import Names
from schedlib.quantization.simulated import (
    AVERAGES,
    BOUNDS,
    MOVES,
    Site,
    operands_of,
    simulate,
    site_of,
)

_MASK_RANGE = 1e4  # The mildest mask in use adds 0 or −10,000.


def annotate(mod: ir.IRModule, config: QConfig) -> ir.IRModule:
    mod = rewriter.rewrite_graph(simplify(mod), raise_bounds)
    mod = relax.transform.CanonicalizeBindings()(mod)
    annotator = _Annotator(config, mod["main"])
    mod = rewriter.rewrite_graph(mod, annotator.visit, only="main")
    annotator.names.check_all_matched()
    if not annotator.wide:
        warn(
            "Nothing was quantized: the module has no convolution or matmul that the config allows."
        )
    return relax.transform.DeadCodeElimination()(relax.transform.CanonicalizeBindings()(mod))


class _Annotator:
    def __init__(self, config: QConfig, main: relax.Function):
        self._config, self._sites = config, count()
        self._main, self.names = main, Names(main, config)
        self.wide: set[ir.Var] = set()  # integers of the accumulator's type
        self._narrow: set[ir.Var] = set()  # integers of the input's type
        self._never_negative: set[ir.Var] = set()
        self._narrowed: dict[ir.Var, ir.Var] = {}
        self._site_of: dict[ir.Var, int] = {}

    def visit(self, graph: rewriter.Graph, call: Any) -> ir.Expr | None:
        name = op_name(call)
        if not name or site_of(graph, call):
            return None
        if name in (*CONVOLUTIONS, "matmul"):
            return self._layer(graph, call, name)
        values = [x for x in operands_of(call) if not rewriter.is_constant(x)]
        are_integers = bool(values) and all(map(self._is_integer, values))
        follows_integers = are_integers and self._config.enables(name) and not _adds_a_mask(call)
        if name not in {*MOVES, *AVERAGES, *BOUNDS, "add", "multiply", "concat"}:
            return None
        if not follows_integers or (name in BOUNDS and len(values) > 1):
            result = graph.emit(call)
        else:
            # These end a fused kernel, so their inputs are stored; a product must fit its type.
            ends_kernel = self._config.store_lowbit_output and name in {*MOVES, *AVERAGES, "concat"}
            narrow = ends_kernel or "max_pool" in name or (name == "multiply" and len(values) > 1)
            changed = {x: self._narrowed_version(graph, x) for x in values if narrow}
            result = graph.emit(rewriter.with_arguments(call, substitute(call.args, changed)))
            stays_narrow = name in MOVES and changed.get(values[0], values[0]) in self._narrow
            (self._narrow if stays_narrow else self.wide).add(result)
            if stays_narrow:
                self._site_of[result] = self._site_of[changed.get(values[0], values[0])]
        if _keeps_sign(call, name, all(x in self._never_negative for x in values)):
            self._never_negative.add(result)
        return self._shared(graph, result)

    def _layer(self, graph: rewriter.Graph, call: ir.Call, name: str) -> ir.Expr | None:
        config, (data, weights) = self._config, call.args
        kind = "dense" if name == "matmul" else "conv"
        if not rewriter.is_constant(weights):
            check_bound(graph, self._main, weights, kind)
            return None
        layer, dtype = self.names.next(kind, weights), str(call.ty.dtype)
        is_float = "float" in str(data.ty.dtype) and rewriter.shape_of(data) is not None
        if layer.is_skipped or not is_float or not config.enables(name) or weights.ty.ndim < 2:
            return None
        shape = [int(extent) for extent in rewriter.shape_of(weights) or []]
        axis = len(shape) - 1 if kind == "dense" else call.attrs.kernel_layout.index("O")
        depth = shape[-2] if kind == "dense" else math.prod(shape) // shape[axis]
        input_bits = config.nbit_input - (not self._is_unsigned(data))
        largest_sum = depth * (2**input_bits - 1) * (2 ** (config.nbit_weight - 1) - 1)
        if largest_sum >= 2 ** (config.nbit_activation - 1):
            warn(
                f"{layer.name} sums {depth} products, which could overflow its "
                f"{config.nbit_activation}-bit accumulator. It stays in float."
            )
            return None
        if is_half := "float16" in str(data.ty.dtype):  # Neither its sums nor its scales fit that.
            data, weights = self._in_float32(graph, data), self._in_float32(graph, weights)
            call = rewriter.with_arguments(call, [data, weights], out_dtype="float32")
        data = self._narrowed_version(graph, data)
        site = Site(
            next(self._sites),
            "weight",
            config.nbit_weight,
            config.dtype_weight,
            config.rounding,
            axis if config.per_channel else None,
            layer.name,
            self._site_of[data],
        )
        scale = np.full([shape[axis]] if config.per_channel else [], self._first_scale(site))
        weights = graph.emit(simulate(graph, weights, site, scale))
        result = graph.emit(rewriter.with_arguments(call, [data, weights]))
        self.wide.add(result)
        return relax.op.astype(result, dtype) if is_half else self._shared(graph, result)

    def _in_float32(self, graph: rewriter.Graph, value: ir.Expr) -> ir.Expr:
        if (array := rewriter.constant(value)) is not None:
            return rewriter.as_constant(np.asarray(array, "float32"))
        result = graph.emit(relax.op.astype(value, "float32"))
        if value in self._never_negative:
            self._never_negative.add(result)
        return result

    def _shared(self, graph: rewriter.Graph, value: ir.Var) -> ir.Expr:
        """A tensor with several readers is stored, so it is narrowed once, for them all."""
        readers = graph.readers()
        stored = self._config.store_lowbit_output and value in self.wide and len(readers) > 1
        feeds_a_layer = set(readers) & {*CONVOLUTIONS, "matmul"}
        return self._narrowed_version(graph, value) if stored and feeds_a_layer else value

    def _narrowed_version(self, graph: rewriter.Graph, value: ir.Var) -> ir.Var:
        if value not in self._narrow and value not in self._narrowed:
            config = self._config
            dtype = "u" * self._is_unsigned(value) + config.dtype_input
            kind: Any = "activation" if value in self.wide else "input"
            site = Site(next(self._sites), kind, config.nbit_input, dtype, config.rounding)
            result = graph.emit(simulate(graph, value, site, np.asarray(self._first_scale(site))))
            self._narrowed[value], self._site_of[result] = result, site.index
            self._narrow.add(result)
            if value in self._never_negative:
                self._never_negative.add(result)
        return self._narrowed.get(value, value)

    def _first_scale(self, site: Site) -> float:
        return self._config.global_scale / (site.high + 1)

    def _is_unsigned(self, value: ir.Expr) -> bool:
        return self._config.use_unsigned and value in self._never_negative

    def _is_integer(self, value: ir.Expr) -> bool:
        return value in self.wide or value in self._narrow


def check_bound(graph: rewriter.Graph, main: relax.Function, weights: ir.Expr, kind: str) -> None:
    while moved := graph.producer(weights, "permute_dims", "reshape"):
        weights = moved.args[0]
    declared_inputs = set(main.params[: int(main.attrs.get("num_input", 0))])
    is_data = kind == "dense" and (weights in declared_inputs or weights.ty.ndim > 2)
    if weights in set(main.params) and not is_data:
        raise SchedlibError(
            f"The weights {weights.name!r} are an input of the model. "
            "Bind them first, with relax.transform.BindParams."
        )


def _adds_a_mask(call: ir.Call) -> bool:
    """No scale for a few bits serves both its huge values and the data beside them."""
    sizes = [np.abs(np.asarray(x, "float64")) for x in _constants_of(call)]
    is_joined = op_name(call) in ("add", "concat")
    return is_joined and any(x.size and x.max() >= _MASK_RANGE * max(x.min(), 1) for x in sizes)


def _constants_of(call: ir.Call) -> list[np.ndarray]:
    return [array for x in operands_of(call) if (array := rewriter.constant(x)) is not None]


def _keeps_sign(call: ir.Call, name: str, inputs_never_negative: bool) -> bool:
    """Whether a call's result is never negative."""
    if name == "clip":
        return getattr(call.args[1], "value", -1) >= 0
    constants = _constants_of(call)
    constants_never_negative = all(array.min(initial=0) >= 0 for array in constants)
    if name == "nn.relu" or (name == "maximum" and constants and constants_never_negative):
        return True
    return inputs_never_negative and constants_never_negative
