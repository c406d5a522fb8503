"""A micro-kernel and some forms, written as a newcomer would add them."""

from dataclasses import replace
from functools import partial

import numpy as np
from tvm import ir, relax, te, tirx

from schedlib.analysis.edits import rewrite
from schedlib.analysis.ir import find
from schedlib.analysis.reductions import product_types
from schedlib.analysis.stages import read_stages
from schedlib.graph.form import Form, Level, Rewrite
from schedlib.graph.regions import Steps, merged
from schedlib.graph.rewriter import rewrite_graph
from schedlib.intrinsics.micro_kernels.kernel import MicroKernel


def on_any_cpu(cpu):
    return True


def add_pairs(sums, strip, panel):
    """Each int32 lane takes two neighbouring products of int16."""
    lanes = sums.ty.dtype.lanes
    products = strip.astype(f"int32x{2 * lanes}") * panel.astype(f"int32x{2 * lanes}")
    even, odd = (tirx.Shuffle([products], list(range(i, 2 * lanes, 2))) for i in (0, 1))
    return sums + (even + odd)


def subtract_pairs(sums, strip, panel):
    return sums - add_pairs(sums - sums, strip, panel)


PAIRS = MicroKernel("pairs", (("int16", "int16", "int32"),), on_any_cpu, add_pairs, 2, cost=1)


def plain_product(func):
    """(rows, depth, columns), if the function begins with a float32 [M, K]·[K, N]."""
    stage = read_stages(func)[0]
    if product_types(stage) != ("float32",) * 3 or len(stage.axes) != 3:
        return None
    i, j, k = stage.axes
    strides = [read.stride(axis) for read, axis in zip(stage.reads, (k, j))]
    return (i.size, k.size, j.size) if strides == [1, 1] else None


def with_weights_transposed(func, context):
    if (
        1 not in context.constants
        or len(read_stages(func)) != 1
        or not (sizes := plain_product(func))
    ):
        return None
    m, depth, n = sizes
    a, b, k = te.placeholder((m, depth)), te.placeholder((n, depth)), te.reduce_axis((0, depth))
    c = te.compute((m, n), lambda i, j: te.sum(a[i, k] * b[j, k], k))
    new = te.create_prim_func([a, b, c]).without_attr("global_symbol")
    return Rewrite(new, pays=True, converters={1: lambda weights: np.ascontiguousarray(weights.T)})


TRANSPOSED = Form(
    "transposed", "the transposed form", Level.FUNCTION, with_weights_transposed, "dense"
)


def as_one_function(mod, context, spoil=lambda func: func):
    """A product, and the product before it."""
    steps = Steps(mod, mod["main"])

    def merge(graph, call):
        last = steps.by_var.get(graph.binding)
        if not (last and last.stages and (first := steps.producer(last.operands[0]))):
            return None
        func, operands = merged(mod, [first, last])
        return relax.call_tir(graph.builder.add_func(spoil(func), "both"), operands, call.ty)

    changed = rewrite_graph(mod, merge)
    return Rewrite(changed) if "both" in changed else None


MERGED = Form("merged", "one function", Level.CALLS, as_one_function)


def a_little_too_large(func):
    def scaled(product):
        return tirx.Mul(product.a * 1.001, product.b) if find(product, ir.TensorLoad) else product

    return func.with_body(rewrite(func.body, tirx.Mul, scaled))


# Its function is a sound one, which any schedule gets right. It is only not what it replaces.
WRONGLY_MERGED = replace(MERGED, rewrite=partial(as_one_function, spoil=a_little_too_large))


def with_factors_swapped(func, context):
    def swap(product):
        return tirx.Mul(product.b, product.a) if find(product, ir.TensorLoad) else product

    return Rewrite(func.with_body(rewrite(func.body, tirx.Mul, swap)), pays=True)


SWAPPED = Form("swapped", "the swapped form", Level.FUNCTION, with_factors_swapped, "dense")
