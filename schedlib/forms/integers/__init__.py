"""Running a model that arrives quantized in integers.

Such a graph says `product((x − zx)·sx, (w − zw)·sw)`, in float or in int32. Here the product takes
the bytes as they are, and the rest becomes its epilogue:

    (Σ x·w − zx·Σ (w − zw) − zw·Σ x) · sx·sw

Every other operator keeps its float form, which fuses into the product before it.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from tvm import ir, relax, te, topi

from schedlib.analysis.ir import op_name, same
from schedlib.forms.integers.layers import Convolution, Matmul
from schedlib.graph import calls_in
from schedlib.graph.folding import CONVOLUTIONS
from schedlib.graph.form import Context, Form, Level, Rewrite
from schedlib.graph.integers import values as v
from schedlib.graph.integers.values import BYTES, Quantized, Value, type_of
from schedlib.graph.rewriter import (
    Graph,
    axes_of,
    is_constant,
    rewrite_graph,
    shape_of,
    with_arguments,
)
from schedlib.intrinsics.micro_kernels import best_input_type
from schedlib.target.cpu import cpu_of

_MOVES = (*v.RESHAPES, "permute_dims", *(f"nn.max_pool{n}d" for n in "123"))


def _rewrite(mod: ir.IRModule, context: Context) -> Rewrite | None:
    if {type_of(operand) for call in calls_in(mod) for operand in call.args}.isdisjoint(BYTES):
        return None
    rewriter = _Integers(best_input_type(cpu_of(context.target)))
    result = rewrite_graph(mod, rewriter.visit)
    return Rewrite(result) if rewriter.products else None


INTEGERS = Form("integers", "integers", Level.OPERATORS, _rewrite)


class _Integers:
    _graph: Graph

    def __init__(self, input_type: str | None):
        """`input_type` is the sign that the CPU multiplies best."""
        self._input_type, self.products = input_type, 0
        self._known: dict[ir.Expr, Quantized] = {}
        self._twins: dict[ir.Expr, ir.Expr] = {}  # for bytes, the same ones in the wanted sign

    def visit(self, graph: Graph, call: Any) -> ir.Expr | None:
        self._graph, name = graph, op_name(call)
        if not name or not call.args or shape_of(call) is None:
            return None
        if name == "quantize":
            return self._quantize(call)
        if name in (*CONVOLUTIONS, "matmul"):
            # Its variable stays, so that each product is checked before its errors can spread.
            sums = self._product(call)
            return None if sums is None else graph.builder.lookup_binding(sums)
        if name == "multiply" and call.ty.ndim == 0 and any(map(is_constant, call.args)):
            # A product of scales. As an operand, the constant lets all layers share a function.
            return graph.builder.call_te(topi.multiply, *call.args)
        if (known := self._read(call, name)) is None:
            return None
        result = graph.emit(call if known.scale is None else v.expression(self._as_float(known)))
        self._known[result] = known
        return result

    def _read(self, call: ir.Call, name: str) -> Quantized | None:
        graph, first = self._graph, call.args[0]
        if name == "dequantize":
            return self._dequantized(call)
        if name == "astype" and type_of(first) in BYTES and type_of(call) == "int32":
            return Quantized(v.value_of(graph, first), v.NO_OFFSET)
        if (known := self._known.get(first)) is None or type_of(known.data) not in BYTES:
            return None
        if name == "subtract" and known.scale is None and v.is_zero(known.zero):
            # A zero that is no byte could not fill a convolution's border.
            zero = self._known.get(call.args[1])
            is_byte = zero and v.is_zero(zero.zero) and type_of(zero.data) == type_of(known.data)
            if is_byte and same(shape_of(first), shape_of(call)):
                return replace(known, zero=v.value_of(graph, call.args[1]))
        return self._moved(call, name, known) if name in _MOVES else None

    def _dequantized(self, call: ir.Call) -> Quantized | None:
        data, *parameters = (v.value_of(self._graph, x) for x in call.args)
        types = (*BYTES, "int32") if v.is_known(data) else BYTES  # A bias is an int32.
        if type_of(data) not in types or {type_of(call), type_of(parameters[0])} != {"float32"}:
            return None
        along = [-1, *[1] * (call.ty.ndim - 1 - call.attrs.axis % max(call.ty.ndim, 1))]
        scale, zero = (
            v.reshaped(self._graph, x, [] if v.is_single(x) else along) for x in parameters
        )
        if type_of(zero) != type_of(data):
            return None
        known = Quantized(data, v.cast(self._graph, zero, "int32"), scale)
        return self._in_wanted_sign(known) if call.args[0] in self._twins else known

    def _moved(self, call: ir.Call, name: str, x: Quantized) -> Quantized | None:
        parts = [part for part in (x.data, x.zero, x.scale) if part is not None]
        if name == "permute_dims" and all(map(v.is_known, parts)):
            return Quantized(*(v.ranked(p, call.ty.ndim).transpose(axes_of(call)) for p in parts))
        if not x.is_per_tensor or any(map(v.rank_of, parts[1:])):
            return None
        if v.is_known(x.data):
            is_reshape = name in v.RESHAPES
            shape = [int(extent) for extent in shape_of(call) or []]
            return replace(x, data=x.data.reshape(shape)) if is_reshape else None
        if "pool" in name and not (v.is_known(x.scale) and x.scale > 0):
            return None
        return replace(x, data=self._graph.emit(with_arguments(call, [x.data, *call.args[1:]])))

    def _as_float(self, x: Quantized) -> Value:
        """Weights stay as operators, since a product that takes their bytes leaves these unused."""
        graph, data = self._graph, v.expression(x.data) if type_of(x.data) in BYTES else x.data
        whole = v.apply(graph, "subtract", v.cast(graph, data, "int32"), x.zero)
        return v.apply(graph, "multiply", v.cast(graph, whole, "float32"), x.scale)

    def _quantize(self, call: ir.Call) -> ir.Expr | None:
        graph, real, dtype = self._graph, call.args[0], type_of(call)
        given = [v.value_of(graph, x) for x in call.args[1:]]
        is_plain = dtype in BYTES and type_of(real) == type_of(given[0]) == "float32"
        if not is_plain or not all(map(v.is_single, given)) or type_of(given[1]) != dtype:
            return None
        scale, zero = (v.reshaped(graph, x, []) for x in given)

        def as_type(wanted: str) -> ir.Expr:
            moved = v.apply(graph, "add", v.cast(graph, zero, "int32"), v.offset(dtype, wanted))
            x = self._known.get(real)
            is_alike = x and v.are_equal(x.scale, scale) and v.are_equal(x.zero, moved)
            if x and is_alike and type_of(x.data) == wanted:
                return v.expression(x.data)

            def quantize(x: te.Tensor, s: te.Tensor, z: te.Tensor) -> te.Tensor:
                return te.compute(x.shape, lambda *i: v.nearest_byte(x(*i) / s(), z(), wanted), "q")

            return graph.emit(
                graph.builder.call_te(quantize, real, *map(v.expression, (scale, moved)))
            )

        result = as_type(dtype)
        if self._input_type not in (None, dtype) and isinstance(result, relax.DataflowVar):
            self._twins[result] = as_type(str(self._input_type))
        return result

    def _in_wanted_sign(self, x: Quantized) -> Quantized:
        graph, wanted = self._graph, self._input_type or type_of(x.data)
        if v.is_zero(offset := v.offset(type_of(x.data), wanted)):
            return x
        if (twin := self._twins.get(x.data)) is None:
            twin = v.cast(
                graph, v.apply(graph, "add", v.cast(graph, x.data, "int32"), offset), wanted
            )
        if isinstance(x.data, relax.DataflowVar):
            self._twins[x.data] = twin
        return Quantized(twin, v.apply(graph, "add", x.zero, offset), x.scale)

    def _product(self, call: ir.Call) -> ir.Expr | None:
        graph, (x, w) = self._graph, self._operands(call)
        if not (x and w and v.is_known(w.data) and v.is_known(w.zero)) or v.is_known(x.data):
            return None
        is_real = x.scale is not None and v.is_known(w.scale) and type_of(call) == "float32"
        is_whole = x.scale is None and w.scale is None and type_of(call) == "int32"
        layer = (Matmul if op_name(call) == "matmul" else Convolution)(graph, call)
        if not (is_real or is_whole) or type_of(w.data) not in BYTES or not layer.takes(x, w):
            return None
        centred = w.data - w.zero
        if is_real and 255 * layer.weight_sums(np.abs(centred)).max(initial=0) >= 2**31:
            return None  # Its float sum is right, and an int32 might overflow.
        x, w = self._in_wanted_sign(x), _as_int8(w, centred)
        sums = layer.product(x, w.data)
        if not v.is_zero(x.zero):
            excess = v.apply(
                graph, "multiply", x.zero, layer.by_channel(layer.weight_sums(centred))
            )
            sums = v.apply(graph, "subtract", sums, excess)
        if not v.is_zero(w.zero):
            excess = v.apply(
                graph, "multiply", layer.input_sums(x, w.data), layer.by_channel(w.zero)
            )
            sums = v.apply(graph, "subtract", sums, excess)
        self.products += 1
        if is_whole:
            return sums
        scale = v.apply(graph, "multiply", x.scale, layer.by_channel(w.scale))
        return v.apply(graph, "multiply", v.cast(graph, sums, "float32"), scale)

    def _operands(self, call: ir.Call) -> list[Quantized | None]:
        """A product that is in bytes already can gain only by another sign."""
        types = [type_of(operand) for operand in call.args]
        if set(types) <= set(BYTES) and self._input_type and types != [self._input_type, "int8"]:
            return [Quantized(v.value_of(self._graph, x), v.NO_OFFSET) for x in call.args]
        return [self._known.get(operand) for operand in call.args]


def _as_int8(w: Quantized, centred: np.ndarray) -> Quantized:
    """With no zero point, if that fits."""
    if (centred == (narrow := centred.astype("int8"))).all():
        return Quantized(narrow, v.NO_OFFSET, w.scale)
    offset = v.offset(type_of(w.data), "int8")
    return Quantized((w.data + offset).astype("int8"), np.asarray(w.zero + offset), w.scale)
