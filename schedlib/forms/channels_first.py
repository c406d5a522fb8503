"""Convolutions that read or write channels first, where a transpose would cost as much as they do.

An image's few channels fill no vector, so its padded copy stays in planes. A shallow sum transposes
its result a band at a time, while that is in the cache.
"""

import math
from functools import cache
from typing import Any

from tvm import ir, relax, s_tir, tirx

from schedlib.analysis.ir import static
from schedlib.analysis.reductions import product_types, slides
from schedlib.analysis.stages import Stage
from schedlib.forms.epilogues import all_steps, with_products_joined
from schedlib.forms.layouts import Callee, Order, with_axes_moved
from schedlib.graph.form import Context, Form, Level, Rewrite
from schedlib.graph.regions import Step
from schedlib.graph.rewriter import Graph, rewrite_graph

_FEW_CHANNELS = range(2, 5)
# Beside a deeper sum a transpose counts for little, and Winograd's form may want the function.
_SHALLOW = 160
_WINOGRAD_WINDOW = 3


def _rewrite(mod: ir.IRModule, _: Context) -> Rewrite | None:
    read = _reading_planes(mod)
    mod = read or mod
    transposition = cache(lambda name: _transposition(mod, name))

    def pays(step: Step, product: Stage) -> bool:
        return (
            _is_one_move(step) and _is_shallow(product) and bool(transposition(step.value.args[0]))
        )

    changed = with_products_joined(mod, pays) or read
    return None if changed is None else Rewrite(changed)


CHANNELS_FIRST = Form("channels first", "channels first at its ends", Level.CALLS, _rewrite)


def _is_one_move(step: Step) -> bool:
    return len(step.stages) == 1 and len(step.stages[0].reads) == 1


def _transposition(mod: ir.IRModule, name: ir.GlobalVar) -> tuple[int, Order] | None:
    return Callee(mod[name]).transposition()


def _reading_planes(mod: ir.IRModule) -> ir.IRModule | None:
    found: dict[ir.Var, tuple[tirx.PrimFunc, list[ir.Expr]]] = {}
    for steps in all_steps(mod):
        for step in steps.by_var.values():
            if not (buffers := _image_of(step.stages)):
                continue
            func, operands = mod[step.value.args[0]], [*step.operands]
            place = [*map(buffers[-1].same_as, func.params), True].index(True)
            source = steps.producer(operands[place]) if place < len(operands) else None
            if (
                source
                and _is_one_move(source)
                and (moved := _transposition(mod, source.value.args[0]))
            ):
                for buffer in buffers:
                    func = with_axes_moved(func, buffer, moved[1])
                operands[place] = source.operands[moved[0]]
                found[step.var] = s_tir.renew_defs(func), operands

    def on_planes(graph: Graph, call: Any) -> ir.Expr | None:
        if graph.binding not in found:
            return None
        func, operands = found[graph.binding]
        callee = graph.builder.add_func(func, f"{call.args[0].name_hint}_on_planes")
        return relax.call_tir(callee, operands, call.ty)

    return rewrite_graph(mod, on_planes) if found else None


def _image_of(stages: list[Stage]) -> list[ir.Var]:
    """Of a float32 convolution of few channels: its padded copy, if it has one, and its input."""
    sums = [stage for stage in stages if stage.is_reduction]
    if len(sums) != 1 or product_types(conv := sums[0]) != ("float32",) * 3:
        return []
    image = conv.reads[0]
    if not slides(conv, image) or static(image.buffer.ty.shape[-1]) not in _FEW_CHANNELS:
        return []
    if not any(image.indices[-1].same_as(axis.var) for axis in conv.reduced):
        return []
    padding = next((stage for stage in stages if image.buffer in stage.outputs), None)
    if padding is None:
        return [image.buffer]
    is_copy = len(padding.reads) == 1 and len(padding.reads[0].indices) == len(image.indices)
    return [image.buffer, padding.reads[0].buffer] if is_copy else []


def _is_shallow(product: Stage) -> bool:
    """A convolution, whose channels are last in its result."""
    if not all(axis.is_static for axis in product.reduced):
        return False
    sizes = [axis.size for axis in product.reduced]
    image, summed = product.reads[0], [axis for axis in product.axes if axis.is_reduction]
    is_unstrided = all(image.stride(a) in map(image.stride, summed) for a in product.spatial[-3:-1])
    may_be_winograd = sizes[:-1] == [_WINOGRAD_WINDOW] * 2 and is_unstrided and product.is_static
    is_conv = slides(product, image) or len(summed) > max(len(sizes), 1)
    return is_conv and not may_be_winograd and math.prod(sizes) <= _SHALLOW
