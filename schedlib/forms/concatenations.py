"""Letting the functions that make a concatenation's parts write them in place.

This comes after the schedules and moves only their stores, so every record and form still holds.
"""

import math
from functools import cache
from typing import Any

from tvm import ir, relax, s_tir, te, tirx

from schedlib.analysis.affine import Affine
from schedlib.analysis.edits import with_buffer_moved
from schedlib.analysis.ir import dtype_of, is_only_indexed, op_name, static
from schedlib.analysis.pieces import pieces_of
from schedlib.graph.form import Context, Form, Level, Rewrite
from schedlib.graph.regions import open_stages
from schedlib.graph.rewriter import Graph, rewrite_graph

_WIDEST_VECTOR = 16  # A part must be whole vectors, or else its own may run from row to row.


def _rewrite(mod: ir.IRModule, context: Context) -> Rewrite | None:
    originals = context.originals
    joins = {name: found for name, func in originals.items() if (found := _parts(func))}

    @cache
    def copier(name: str, position: int) -> tirx.PrimFunc:
        part = originals[name].params[position]
        x = te.placeholder(part.ty.shape, dtype_of(part))
        copy = te.create_prim_func([x, te.compute(x.shape, lambda *at: x(*at))])
        return context.finish(copy.without_attr("global_symbol"))

    def in_place(graph: Graph, call: Any) -> ir.Expr | None:
        if op_name(call) != "call_tir" or (name := call.args[0].name_hint) not in joins:
            return None
        (axis, parts), operands = joins[name], list(call.args[1].fields)
        makers = [graph.producer(operands[p], "call_tir", sole_user=True) for p, _ in parts]
        makers = [m if m and m.args[0].name_hint in originals else None for m in makers]
        makers = [
            m if m and _can_move(mod[m.args[0]], originals[m.args[0].name_hint]) else None
            for m in makers
        ]
        if not any(makers):
            return None
        whole = None
        for (position, start), maker in zip(parts, makers, strict=True):
            func = mod[maker.args[0]] if maker else copier(name, position)
            inputs = list(maker.args[1].fields) if maker else [operands[position]]
            moved = _writing_into(func, originals[name].params[-1], axis, start)
            own = maker.args[0].name_hint if maker else name
            callee = graph.builder.add_func(moved, f"{own}_in_place")
            if whole is None:
                whole = relax.call_tir(callee, inputs, call.ty)
            else:
                whole = relax.call_tir_inplace(
                    callee, [*inputs, graph.emit(whole)], len(inputs), call.ty
                )
        return whole

    changed = rewrite_graph(mod, in_place) if joins else mod
    return Rewrite(changed) if len(changed.functions) > len(mod.functions) else None


IN_PLACE = Form("in place", "the form that concatenates in place", Level.FINISHED, _rewrite)


def _parts(func: tirx.PrimFunc) -> tuple[int, list[tuple[int, int]]] | None:
    """If it only concatenates, at static shapes: the axis, and each part's (operand, start)."""
    stages = open_stages(func)
    if len(stages) != 1 or len(stages[0].conditioned_axes) != 1 or stages[0].is_reduction:
        return None
    (stage,), (axis,) = stages, stages[0].conditioned_axes
    store, shape = stage.block.body, [static(n) or 0 for n in stage.writes[0].buffer.ty.shape]
    if not isinstance(store, tirx.BufferStore) or not all(shape) or axis not in stage.spatial:
        return None
    (along,), parts = stage.writes[0].dimensions(axis), []
    for piece in pieces_of(store.value, axis.var, axis.size):
        load, own = piece.node, [*shape[:along], piece.end - piece.start, *shape[along + 1 :]]
        if not isinstance(load, ir.TensorLoad) or [*map(static, load.source.ty.shape)] != own:
            return None
        wanted = [i - piece.start * (d == along) for d, i in enumerate(store.indices)]
        pairs = zip(load.indices, wanted, own, strict=True)
        if math.prod(own[along:]) % _WIDEST_VECTOR or any(
            n > 1 and Affine.of(a) != Affine.of(b) for a, b, n in pairs
        ):
            return None
        parts.append(([*map(load.source.same_as, func.params)].index(True), piece.start))
    return (along, parts) if parts else None


def _can_move(func: tirx.PrimFunc, original: tirx.PrimFunc) -> bool:
    """It may touch its output only by index, and must have no other."""
    return is_only_indexed(func.body, func.params[-1]) and bool(open_stages(original))


def _writing_into(func: tirx.PrimFunc, whole: ir.Var, axis: int, start: int) -> tirx.PrimFunc:
    wide = tirx.decl_buffer(whole.ty.shape, dtype_of(whole), "whole", layout=None)

    def shifted(at: list[Any]) -> list[Any]:
        return [*at[:axis], at[axis] + start, *at[axis + 1 :]]

    return s_tir.renew_defs(with_buffer_moved(func, func.params[-1], wide, shifted))
