"""Rewriting a simulated graph to integers.

Every operator's result is left in float, as data × scale, with its integer form remembered. An
operator that can use the integer form does so, and the conversions that nothing reads are dropped.
"""

import math
from functools import reduce
from typing import Any

import numpy as np
from tvm import ir, relax, te

from schedlib.analysis.ir import op_name, same, static
from schedlib.analysis.stages import guess
from schedlib.graph.folding import CONVOLUTIONS
from schedlib.graph.rewriter import (
    Graph,
    as_constant,
    constant,
    is_constant,
    rewrite_graph,
    shape_of,
    with_arguments,
)
from schedlib.quantization.config import QConfig
from schedlib.quantization.fixed_point import Scaled, cast, clamp, integers, rescale
from schedlib.quantization.simulated import (
    AVERAGES,
    BOUNDS,
    MOVES,
    Site,
    along,
    operands_of,
    site_of,
)

_STEPS = 2**20  # that the data's range must keep, where a constant makes its scale coarser


def realize(mod: ir.IRModule, config: QConfig) -> ir.IRModule:
    mod = rewrite_graph(mod, _Realizer(config).visit, only="main")
    return relax.transform.DeadCodeElimination()(relax.transform.CanonicalizeBindings()(mod))


class _Realizer:
    _graph: Graph

    def __init__(self, config: QConfig):
        self._config, self._wide = config, config.dtype_activation
        self._room = 2.0 ** (config.nbit_activation - 2)  # half the range, for rounding to spare
        self._known: dict[ir.Var, Scaled] = {}
        self._weights: set[ir.Var] = set()

    def visit(self, graph: Graph, call: Any) -> ir.Expr | None:
        if not op_name(call):
            return None
        self._graph = graph
        site = site_of(graph, call)
        result = self._quantize(site, *call.args[1].fields) if site else self._operator(call)
        if result is None:
            return None
        dtype = str(call.ty.dtype)
        data, scale = cast(graph, result.data, dtype), integers(result.scale, dtype)
        real = graph.emit(relax.op.multiply(data, scale))
        self._known[real] = result
        if site and site.kind == "weight":
            self._weights.add(real)
        return real

    def _quantize(self, site: Site, value: ir.Expr, scales: ir.Expr) -> Scaled:
        graph, stored = self._graph, along(constant(scales), site.axis, value.ty.ndim)
        scale, bound = np.asarray(stored, "float64"), np.asarray(float(site.high))
        if (weights := constant(value)) is not None:
            return Scaled(as_constant(site.steps(weights, stored).astype(site.dtype)), scale, bound)
        if known := self._known.get(value):
            data = rescale(graph, known, scale, site.rounding, self._config.round_for_shift)
            data = clamp(graph, data, site.low, site.high)
            return Scaled(cast(graph, data, site.dtype), scale, bound)

        def quantize(x: te.Tensor) -> te.Tensor:
            step = te.const(float(scale), x.dtype)
            return te.compute(x.shape, lambda *i: site.steps_in_te(x(*i), step).astype(site.dtype))

        return Scaled(graph.emit(graph.builder.call_te(quantize, value)), scale, bound)

    def _operator(self, call: ir.Call) -> Scaled | None:
        name, operands = op_name(call), operands_of(call)
        values = [x for x in operands if not is_constant(x)]
        are_known = values and all(x in self._known for x in values)
        if not are_known or not self._config.enables(name):
            return None
        first = self._known[values[0]]
        if name in (*CONVOLUTIONS, "matmul"):
            return self._product(call) if call.args[1] in self._weights else None
        if name in ("add", "concat"):
            return self._joined(call, operands)
        if name == "multiply":
            return self._multiplied(operands)
        if name in BOUNDS and len(values) == 1 and values[0].ty.ndim == call.ty.ndim:
            return self._bounded(call, first)
        if name in MOVES:
            first = first if first.scale.size == 1 else self._finest(first, headroom=1)
            data = self._graph.emit(with_arguments(call, [first.data, *call.args[1:]]))
            return Scaled(data, first.scale.reshape(()), first.bound.max())
        return self._averaged(call, first) if name in AVERAGES else None

    def _product(self, call: ir.Call) -> Scaled:
        data, weights = (self._known[operand] for operand in call.args)
        total = with_arguments(call, [data.data, weights.data], out_dtype=self._wide)
        magnitudes, rank = np.abs(np.asarray(constant(weights.data), "float64")), call.ty.ndim
        if op_name(call) == "matmul":
            axis, sums = rank - 1, magnitudes.sum(-2).reshape(-1, magnitudes.shape[-1]).max(0)
        else:
            outputs = call.attrs.kernel_layout.index("O")
            axis = call.attrs.out_layout.index("C")
            sums = np.moveaxis(magnitudes, outputs, 0).reshape(magnitudes.shape[outputs], -1).sum(1)
        scale = along(weights.scale.ravel(), axis, rank) if weights.scale.ndim else weights.scale
        bound = data.bound * along(sums, axis, rank)
        return Scaled(self._graph.emit(total), data.scale * scale, bound)

    def _joined(self, call: ir.Call, operands: list[ir.Expr]) -> Scaled | None:
        """Add or concatenate, at the finest of the operands' scales at which nothing overflows."""
        known = [self._known[x] for x in operands if not is_constant(x)]
        constants = [np.asarray(constant(x), "float64") for x in operands if is_constant(x)]
        if not all(np.isfinite(values).all() for values in constants):
            return None
        is_add = op_name(call) == "add"
        scales, reaches = [x.scale for x in known], [x.reach for x in known]
        # A constant with a value for each element would otherwise give each element a scale.
        sizes = {x.size for x in scales}
        reaches += [np.abs(c) if c.size in sizes else np.abs(c).max() for c in constants]
        if is_add:
            finest, reach = reduce(np.minimum, scales), reduce(np.add, reaches)
        else:
            finest, reach = min(map(np.min, scales)), max(map(np.max, reaches))
        doublings = np.ceil(np.log2(np.maximum(reach / finest / self._room, 1)))
        scale = np.asarray(finest * 2**doublings)
        own_reach = max(map(np.max, reaches[: len(known)]))
        is_coarse = [(scale > finest) & (scale * _STEPS > own_reach + np.abs(c)) for c in constants]
        if is_add and any(map(np.any, is_coarse)):
            return None  # A huge constant, such as a mask, would leave the data no digits.
        if not is_add and scale > finest and scale * _STEPS > own_reach:
            return None
        scale = np.asarray(finest) if (scale == finest).all() else scale

        def converted(operand: ir.Expr) -> ir.Expr:
            if (values := constant(operand)) is not None:
                return as_constant(np.round(values / scale).astype(self._wide))
            return cast(self._graph, rescale(self._graph, self._known[operand], scale), self._wide)

        inputs = [converted(operand) for operand in operands]
        result = relax.op.add(*inputs) if is_add else relax.op.concat(inputs, call.attrs.axis)
        return Scaled(self._graph.emit(result), scale, np.asarray(reach / scale + len(inputs)))

    def _multiplied(self, operands: list[ir.Expr]) -> Scaled | None:
        left, right = sorted(operands, key=is_constant)
        x = self._known[left]
        if (factors := constant(right)) is None:
            y = self._known[right]
        elif np.isfinite(factors).all():  # A constant's magnitude goes into the scale, exactly.
            signs = as_constant(np.asarray(np.sign(factors), self._wide))
            magnitudes = np.where(factors == 0, 1, np.abs(np.asarray(factors, "float64")))
            y = Scaled(signs, magnitudes, np.ones(()))
        else:
            return None
        if np.max(x.bound * y.bound) >= 2 * self._room:
            return None
        product = relax.op.multiply(*(cast(self._graph, z.data, self._wide) for z in (x, y)))
        return Scaled(self._graph.emit(product), x.scale * y.scale, x.bound * y.bound)

    def _bounded(self, call: ir.Call, x: Scaled) -> Scaled | None:
        name = op_name(call)
        if name == "clip":
            bounds = [getattr(bound, "value", None) for bound in call.args[1:]]
            if None in bounds:
                return None
        elif name == "nn.relu":
            bounds = [0.0, None]
        else:
            (given,) = (np.asarray(constant(a), "float64") for a in call.args if is_constant(a))
            bounds = [given, None] if name == "maximum" else [None, given]
        low, high = (None if bound is None else bound / x.scale for bound in bounds)
        # A bound on the far side of all the data would lift it out of its type.
        is_above = low is not None and np.any(low > x.bound)
        if is_above or (high is not None and np.any(high < -x.bound)):
            return None
        keeps_type = high is None or np.all(high >= 0)
        data = x.data if keeps_type else cast(self._graph, x.data, self._wide)
        return Scaled(clamp(self._graph, data, low, high), x.scale, x.bound)

    def _averaged(self, call: ir.Call, x: Scaled) -> Scaled | None:
        """The integer division truncates, so the sum is first given as fine a scale as fits."""
        before, after = shape_of(call.args[0]), shape_of(call)
        if before is None or after is None or not all(hasattr(n, "value") for n in before[1:]):
            return None
        if static(before[0]) is None and not (after and same(before[0], after[0])):
            return None  # No scale is safe for a sum of unknown length.
        if hasattr(call.attrs, "pool_size"):
            window = math.prod(map(int, call.attrs.pool_size))
        else:  # An adaptive pool's windows are uneven, by up to 2 along each of 3 axes.
            window = 8 * math.prod(map(guess, before)) // math.prod(map(guess, after))
        x = self._finest(x, headroom=window)
        return Scaled(self._graph.emit(with_arguments(call, [x.data])), x.scale, x.bound)

    def _finest(self, x: Scaled, headroom: float) -> Scaled:
        """One scale for the whole tensor, in the wide type, with room to add `headroom` values."""
        coarsest, reach = x.scale.max(), max(x.reach.max(), x.scale.max())
        doublings = np.ceil(np.log2(reach * headroom / self._room / coarsest))
        scale = np.asarray(coarsest * 2**doublings)
        data = cast(self._graph, rescale(self._graph, x, scale), self._wide)
        return Scaled(data, scale, np.asarray(reach / scale + 1))
