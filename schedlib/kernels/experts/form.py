"""A product that reads its weights where they lie, and not from a copy made for each row."""

from typing import Any

from tvm import ir, relax, tirx

from schedlib.analysis.dataflow import is_one_store
from schedlib.analysis.edits import computed_in_place
from schedlib.analysis.ir import find, statements
from schedlib.analysis.nests import read_nest
from schedlib.analysis.reductions import is_contraction
from schedlib.base.errors import DoesNotFit
from schedlib.graph.form import Context, Form, Level, Rewrite
from schedlib.graph.regions import Step, Steps, merged
from schedlib.graph.rewriter import Graph, rewrite_graph
from schedlib.kernels.experts.match import Routed


def _rewrite(mod: ir.IRModule, _: Context) -> Rewrite | None:
    found: dict[ir.Var, tuple[tirx.PrimFunc, list[ir.Expr]]] = {}
    for func in mod.functions.values():
        steps = Steps(mod, func) if isinstance(func, relax.Function) else None
        for step in steps.by_var.values() if steps else ():
            if steps and (gather := _gather_for(steps, step)):
                both = merged(mod, [gather, step])
                found |= {step.var: both} if _is_routed(both[0]) else {}

    def call_merged(graph: Graph, call: Any) -> ir.Expr | None:
        if graph.binding not in found:
            return None
        func, operands = found[graph.binding]
        return relax.call_tir(graph.builder.add_func(func, "routed_product"), operands, call.ty)

    return Rewrite(rewrite_graph(mod, call_merged)) if found else None


ROUTED = Form("routed", "the form with routed products", Level.CALLS, _rewrite)


def _gather_for(steps: Steps, product: Step) -> Step | None:
    """The step that gathers whole matrices, for a product alone."""
    if not isinstance(product.var.ty, relax.TensorType):
        return None
    for step in filter(None, map(steps.producer, product.operands)):
        if (
            len(step.stages) != 1
            or steps.is_shared(step)
            or not is_one_store(stage := step.stages[0])
        ):
            continue
        value = stage.block.body.value
        gathers = isinstance(value, ir.TensorLoad) and find(value.indices, ir.TensorLoad)
        if gathers and len(stage.spatial) >= 3 and any(map(is_contraction, product.stages)):
            return step
    return None


def _is_routed(func: tirx.PrimFunc) -> bool:
    gather, *rest = statements(func.body.block.body)
    try:
        Routed.of(read_nest(computed_in_place(rest[0], find(gather, tirx.BufferStore)), func))
    except DoesNotFit:
        return False
    return True
