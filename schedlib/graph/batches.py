"""Giving a kernel a batch of sequences of open length as one long sequence.

A product would otherwise end each sequence on a ragged tile. Reshapes are views, so this is free.
"""

from typing import Any

from tvm import ir, relax, tirx
from tvm.s_tir import renew_defs

from schedlib.analysis.edits import constant_like, rewrite, substitute
from schedlib.analysis.ir import same, variables
from schedlib.analysis.reductions import is_contraction
from schedlib.analysis.stages import Stage
from schedlib.base import ffi
from schedlib.graph.regions import open_stages, with_calls_replaced
from schedlib.graph.rewriter import Graph, shape_of


def join_batches(mod: ir.IRModule) -> ir.IRModule:
    single: dict[str, ir.GlobalVar] = {}

    def join(graph: Graph, call: ir.Call, which: set[int]) -> ir.Expr | None:
        if (shape := shape_of(call)) is None:
            return None

        def joined(extents: list[ir.Expr]) -> list[Any]:
            return [1, shape[0] * shape[1], *extents[2:]]

        operands = [
            graph.emit(graph.reshape(x, joined(shape_of(x) or []))) if position in which else x
            for position, x in enumerate(call.args[1].fields)
        ]
        result = relax.TensorType(joined(shape), call.ty.dtype)
        func = mod[name := call.args[0].name_hint]
        if name not in single:
            batch = func.params[-1].ty.shape[0]
            one = renew_defs(substitute(func, {batch: constant_like(batch, 1)}))
            single[name] = graph.builder.add_func(one, f"{name}_joined")
        # Only a reshape into a dataflow variable becomes a view.
        return graph.emit(
            relax.op.reshape(graph.emit(relax.call_tir(single[name], operands, result)), shape)
        )

    if (changed := with_calls_replaced(mod, _batched_parameters, join)) is None:
        return mod
    return _renamed(relax.transform.DeadCodeElimination()(changed), single)


def _renamed(mod: ir.IRModule, successors: dict[str, ir.GlobalVar]) -> ir.IRModule:
    """Each takes the name of the function that it has replaced, by which users select it."""
    heirs = {
        old.name_hint: ir.GlobalVar(name) for name, old in successors.items() if name not in mod
    }
    for name, variable in heirs.items():
        ffi.set_type(variable, mod[name].ty)
    functions = {
        heirs.get(variable.name_hint, variable): rewrite(
            func, ir.GlobalVar, lambda v: heirs.get(v.name_hint, v)
        )
        for variable, func in mod.functions_items()
    }
    return ir.IRModule(functions, mod.attrs, mod.global_infos)


def _batched_parameters(func: Any) -> set[int]:
    """Those that begin with the output's two open extents, if each such row is computed alone."""
    if not isinstance(func, tirx.PrimFunc) or not func.params:
        return set()
    if not all(map(tirx.is_buffer_var, func.params)):
        return set()
    rows = list(func.params[-1].ty.shape)[:2]
    if len(variables(rows)) != 2 or not all(isinstance(extent, ir.Var) for extent in rows):
        return set()
    if not any(map(is_contraction, stages := open_stages(func))):
        return set()
    batched = {
        buffer
        for buffer in (*func.params, *func.body.block.alloc_buffers)
        if same(list(buffer.ty.shape)[:2], rows)
    }
    if not all(_keeps_to_rows(stage, batched, rows) for stage in stages):
        return set()
    return {position for position, param in enumerate(func.params) if param in batched}


def _keeps_to_rows(stage: Stage, batched: set[ir.Var], extents: list[ir.Expr]) -> bool:
    """The row and its extents appear only as the first two indices of batched buffers."""
    store, row = stage.block.body, list(stage.writes[0].indices[:2])
    if not isinstance(store, tirx.BufferStore) or store.buffer not in batched:
        return False
    rest: list[Any] = [axis.extent for axis in stage.axes if axis.var not in variables(row)]
    rest.append(
        rewrite(
            [store.value, getattr(stage.block.init, "value", 0)],
            ir.TensorLoad,
            lambda x: constant_like(x, 1),
        )
    )
    for access in stage.reads + stage.writes:
        start = 2 * (access.buffer in batched)
        if not same(list(access.indices[:start]), row[:start]):
            return False
        rest += [*access.indices[start:], *list(access.buffer.ty.shape)[start:]]
    return variables(rest).isdisjoint(variables([row, extents]))
