"""Running in a product's own loops an epilogue that follows a reshape, as each of GPT-2's does.

The elementwise function is first computed in the product's shape, and the two are then merged.
"""

from collections.abc import Callable
from typing import Any

from tvm import ir, relax, te, tirx

from schedlib.analysis.edits import constant_like, rewrite, substitute
from schedlib.analysis.ir import dtype_of, op_name, same, static, variables
from schedlib.analysis.reductions import is_contraction
from schedlib.analysis.stages import Stage
from schedlib.base.terminal import without_idle_warnings
from schedlib.graph.form import Context, Form, Level, Rewrite
from schedlib.graph.regions import Step, Steps, merged
from schedlib.graph.reshapes import axis_groups
from schedlib.graph.rewriter import Graph, rewrite_graph, shape_of


def _past_reshapes(mod: ir.IRModule, _: Context) -> Rewrite | None:
    found: dict[ir.Var, tuple[Step, list[ir.Expr]]] = {}
    for steps in all_steps(mod):
        for step in steps.by_var.values():
            shapes = (_shape_of_product(steps, step, operand) for operand in step.operands)
            if (shape := next(filter(None, shapes), None)) and _keeps_its_places(mod, step, shape):
                found[step.var] = step, shape
    moved: set[ir.Var] = set()

    def ahead_of_reshape(graph: Graph, call: Any) -> ir.Expr | None:
        if graph.binding not in found:
            return None
        (step, shape), old = found[graph.binding], shape_of(call)
        operands = [
            graph.emit(_in_shape(graph, x, shape)) if same(shape_of(x), old) else x
            for x in call.args[1].fields
        ]
        func, kept = mod[call.args[0]], _kept_axes(old, shape)
        again = graph.builder.call_te(
            lambda extents, *tensors: _computed_in(extents, func, step.stages, kept, tensors),
            shape,
            *operands,
            primfunc_name_hint=call.args[0].name_hint.removeprefix("fused_"),
        )
        moved.add(result := graph.emit(again))
        return relax.op.reshape(result, old)

    def follows(step: Step, product: Stage) -> bool:
        """Another form may have left one that needs no reshape."""
        shape, own = shape_of(step.var), product.writes[0].buffer.ty.shape
        is_alike = shape is not None and [*map(static, shape)] == [*map(static, own)]
        return step.var in moved or (is_alike and _keeps_its_places(changed, step, shape or []))

    with without_idle_warnings():
        changed = rewrite_graph(mod, ahead_of_reshape) if found else mod
    joined = with_products_joined(changed, follows)
    return None if joined is None else Rewrite(joined)


PAST_RESHAPES = Form("past reshapes", "epilogues past reshapes", Level.CALLS, _past_reshapes)


def all_steps(mod: ir.IRModule) -> list[Steps]:
    return [Steps(mod, f) for f in mod.functions.values() if isinstance(f, relax.Function)]


def lone_product(steps: Steps, value: ir.Expr) -> tuple[Step, Stage] | None:
    """The call that makes a value for one reader alone, if it is a product with an epilogue."""
    maker = steps.producer(value)
    if not maker or steps.is_shared(maker) or not isinstance(value.ty, relax.TensorType):
        return None
    reductions = [stage for stage in maker.stages if stage.is_reduction]
    if len(reductions) != 1 or not is_contraction(product := reductions[0]):
        return None
    is_in_place = same(
        product.writes[0].buffer.ty.shape, maker.stages[-1].writes[0].buffer.ty.shape
    )
    return (maker, product) if is_in_place else None


def with_products_joined(
    mod: ir.IRModule, wanted: Callable[[Step, Stage], bool]
) -> ir.IRModule | None:
    """Each `wanted` call as one function with the product that it reads."""
    regions: dict[ir.Var, list[Step]] = {}
    for steps in all_steps(mod):
        for step in steps.by_var.values():
            products = filter(None, (lone_product(steps, x) for x in step.operands))
            if step.stages and (found := next(products, None)) and wanted(step, found[1]):
                regions[step.var] = [found[0], step]

    def call_merged(graph: Graph, call: Any) -> ir.Expr | None:
        if graph.binding not in regions:
            return None
        func, operands = merged(mod, region := regions[graph.binding])
        names = [step.value.args[0].name_hint.removeprefix("fused_") for step in region]
        callee = graph.builder.add_func(func, "_".join(["fused", *names]))
        return relax.call_tir(callee, operands, call.ty)

    return rewrite_graph(mod, call_merged) if regions else None


def _shape_of_product(steps: Steps, reader: Step, operand: ir.Expr) -> list[ir.Expr] | None:
    """If an operand of the reader's own shape is a reshape of a product, and nothing else is."""
    reshape = steps.producer(operand)
    if not reshape or op_name(reshape.value) != "reshape" or steps.is_shared(reshape):
        return None
    is_whole = reader.stages and same(shape_of(operand), shape_of(reader.var))
    (source,) = reshape.operands
    return shape_of(source) if is_whole and lone_product(steps, source) else None


def _in_shape(graph: Graph, value: ir.Expr, shape: list[ir.Expr]) -> ir.Expr:
    inner = graph.producer(value, "reshape")
    is_undone = inner and same(shape_of(inner.args[0]), shape)
    return inner.args[0] if is_undone else graph.reshape(value, shape)


def _kept_axes(old: Any, new: Any) -> dict[int, int]:
    return {a[0]: b[0] for a, b in axis_groups(old, new) if len(a) == len(b) == 1}


def _keeps_its_places(mod: ir.IRModule, step: Step, shape: list[ir.Expr]) -> bool:
    """Whether it is elementwise, and uses the axes that a reshape changes only as its own place."""
    func, kept = mod[step.value.args[0]], _kept_axes(shape_of(step.var), shape)
    own = func.params[-1].ty.shape
    if (
        not all(map(tirx.is_buffer_var, func.params))
        or func.params[-1] not in step.stages[-1].outputs
    ):
        return False
    pairs = zip(func.params, step.operands, strict=False)
    if any(same(p.ty.shape, own) != same(shape_of(x), shape_of(step.var)) for p, x in pairs):
        return False
    for stage in step.stages:
        store, write = stage.block.body, stage.writes[0]
        if stage.is_reduction or not isinstance(store, tirx.BufferStore):
            return False
        whole = [read for read in stage.reads if same(read.buffer.ty.shape, own)]
        if not same(write.buffer.ty.shape, own) or not all(
            same(r.indices, write.indices) for r in whole
        ):
            return False
        rest = [read.indices for read in stage.reads if read not in whole]
        arithmetic = rewrite(store.value, ir.TensorLoad, lambda load: constant_like(load, 1))
        allowed = variables([write.indices[d] for d in kept])
        if not variables([rest, arithmetic]) <= allowed:
            return False
    return True


def _computed_in(
    shape: Any, func: tirx.PrimFunc, stages: list[Stage], kept: dict[int, int], operands: Any
) -> te.Tensor:
    """What a function that keeps its places computes, in another shape."""
    tensors, own = dict(zip(func.params, operands, strict=False)), func.params[-1].ty.shape

    def computed(store: tirx.BufferStore) -> te.Tensor:
        def element(*at: ir.Var) -> ir.Expr:
            def moved(load: ir.TensorLoad) -> ir.Expr:
                is_whole = same(load.source.ty.shape, own)
                return tensors[load.source](*(at if is_whole else load.indices))

            place = {
                var: at[kept[d]].astype(dtype_of(var)) if d in kept else constant_like(var, 0)
                for d, var in enumerate(store.indices)
                if static(var) is None
            }
            return substitute(rewrite(store.value, ir.TensorLoad, moved), place)

        return te.compute(shape, element, store.buffer.name)

    for stage in stages:
        tensors[stage.writes[0].buffer] = computed(stage.block.body)
    return tensors[func.params[-1]]
