"""Leaving a tensor as it lies, where the graph would transpose it only to transpose it back.

A transpose's result is offered to its readers in its source's layout. Reshapes and elementwise
functions, such as a resize, pass the offer on. A function whose vectors run along the offered
layout takes it, and what made the other layout is then dead. If none does, nothing changes.
"""

from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from tvm import ir, relax, s_tir, tirx, topi

from schedlib.analysis.affine import Affine
from schedlib.analysis.contraction import innermost_axis
from schedlib.analysis.dataflow import inline_stages
from schedlib.analysis.edits import with_buffer_moved
from schedlib.analysis.ir import dtype_of, op_name, prim_funcs, same, static
from schedlib.analysis.reductions import slides
from schedlib.analysis.stages import Access, Axis, Stage, guessed_volume, read_stages
from schedlib.canonical.cover import with_provable_cover
from schedlib.graph.form import Context, Form, Level, Rewrite
from schedlib.graph.regions import is_plain_call, open_stages
from schedlib.graph.reshapes import axis_groups
from schedlib.graph.rewriter import Graph, rewrite_graph, shape_of

Order = tuple[int, ...]  # a tensor's axes, as they lie in memory


@dataclass(frozen=True)
class Offer:
    tensor: ir.Expr
    order: Order


def _rewrite(mod: ir.IRModule, _: Context) -> Rewrite | None:
    functions = prim_funcs(mod)
    stages = {name: own for name, func in functions.items() if (own := open_stages(func))}
    turning = {name for name, own in stages.items() if _may_turn(own)}
    callee_of = cache(lambda name: Callee(functions[name]))
    offers: dict[ir.Expr, Offer] = {}
    is_changed = False

    def visit(graph: Graph, call: Any) -> ir.Expr | None:
        nonlocal is_changed
        result, offer = None, None
        if op_name(call) not in ("reshape", "call_tir") or (shape := shape_of(call)) is None:
            return None
        if op_name(call) == "reshape" and call.args[0] in offers:
            offer = _reshaped(graph, offers[call.args[0]], shape_of(call.args[0]), shape)
        elif is_plain_call(call) and (name := call.args[0].name_hint) in stages:
            given = {i: offers[x] for i, x in enumerate(call.args[1].fields) if x in offers}
            if (given or name in turning) and functions[name].params[-1] in stages[name][
                -1
            ].outputs:
                result, offer = _called(graph, call, callee_of(name), given)
        if offer and _is_in_order(offer.order, shape):
            result = graph.emit(graph.reshape(offer.tensor, shape))
        elif offer and isinstance(graph.binding, relax.DataflowVar):
            offers[graph.binding] = offer
        is_changed |= result is not None
        return result

    changed = rewrite_graph(mod, visit) if turning else mod
    return Rewrite(changed) if is_changed else None


LAYOUTS = Form("layouts", "the layouts that its tensors lie in", Level.CALLS, _rewrite)


class Callee:
    """A function of one output, as its schedule will read it."""

    def __init__(self, func: tirx.PrimFunc):
        sch = s_tir.Schedule(with_provable_cover(func))
        blocks = sch.get_child_blocks(sch.get_sblock(func.body.block.name_hint))
        inline_stages(sch, dict(zip(read_stages(func), blocks, strict=True)), set(func.params))
        self.func = sch.mod["main"].without_attr("global_symbol")
        self.stages = read_stages(self.func)
        self.last = self.stages[-1]
        self.variant = cache(self._variant)

    def transposition(self) -> tuple[int, Order] | None:
        """If that is all that it does: the operand, and the output's axis for each of its axes."""
        stage, value = self.last, getattr(self.last.block.body, "value", None)
        if len(self.stages) > 1 or not isinstance(value, ir.TensorLoad) or stage.is_reduction:
            return None
        (read, *others), (write,) = stage.reads, stage.writes
        if others or not read.is_plain or read.axes != write.axes:
            return None
        pairs = {read.dimensions(axis)[0]: write.dimensions(axis)[0] for axis in write.axes}
        old, new = read.buffer.ty.shape, write.buffer.ty.shape
        if len(old) != len(new) or not all(same(old[a], new[b]) for a, b in pairs.items()):
            return None
        units = iter(sorted(set(range(len(new))) - set(pairs.values())))
        order = tuple(pairs[d] if d in pairs else next(units) for d in range(len(old)))
        is_whole = all(static(old[d]) == 1 for d in range(len(old)) if d not in pairs)
        return (self._position(read), order) if is_whole else None

    def leading_axis(self, offers: dict[int, Offer]) -> Axis | None:
        """Along which its largest input is contiguous, unless the output is too."""
        stage = self.last
        if stage.is_reduction or not stage.spatial or not stage.reads:
            return None
        read = max(stage.reads, key=lambda r: (guessed_volume(r.axes), self._position(r) in offers))
        order = offer.order if (offer := offers.get(self._position(read))) else None
        axes = [axis for axis in stage.spatial if _runs_along(read, order, axis)]
        return None if not axes or innermost_axis(stage.writes[0]) in axes else axes[0]

    def suited(self, offers: dict[int, Offer], along: Axis | None) -> dict[int, Offer]:
        """Those that every stage would read in vectors, if the last one's ran `along` an axis."""

        def suits(stage: Stage, read: Access, order: Order) -> bool:
            if stage.reduced:
                axis = stage.reduced[-1]
                return not slides(stage, read) and _runs_along(read, order, axis)
            own = along if along and stage is self.last else None
            return bool(stage.spatial) and _runs_along(
                read, order, own or innermost_axis(stage.writes[0])
            )

        reads = [(stage, read) for stage in self.stages for read in stage.reads]
        return {
            position: offer
            for position, offer in offers.items()
            if all(suits(s, r, offer.order) for s, r in reads if self._position(r) == position)
        }

    def _variant(self, orders: tuple[tuple[int, Order], ...]) -> tirx.PrimFunc:
        func = self.func
        for position, order in orders:
            func = with_axes_moved(func, func.params[position], order)
        return s_tir.renew_defs(func)

    def _position(self, read: Access) -> int:
        return next((i for i, p in enumerate(self.func.params) if p.same_as(read.buffer)), -1)


def _called(
    graph: Graph, call: Any, callee: Callee, offers: dict[int, Offer]
) -> tuple[ir.Expr | None, Offer | None]:
    """A better way to get a call's result, and that result in another layout."""
    operands, shape = list(call.args[1].fields), shape_of(call) or []
    plain = tuple(range(len(shape)))
    if moved := callee.transposition():
        source = offers.get(moved[0], Offer(operands[moved[0]], plain))
        offer = Offer(source.tensor, tuple(moved[1][d] for d in source.order))
        return _in_order(graph, offer) if offers else None, offer

    def on(chosen: dict[int, Offer], order: Order) -> ir.Expr:
        orders = [(position, offer.order) for position, offer in chosen.items()]
        func = callee.variant((*orders, (len(operands), order)))
        turned = graph.builder.add_func(func, f"{call.args[0].name_hint}_turned")
        given = [chosen[i].tensor if i in chosen else x for i, x in enumerate(operands)]
        return relax.call_tir(
            turned, given, relax.TensorType([shape[d] for d in order], call.ty.dtype)
        )

    if along := callee.leading_axis(offers):
        (last,) = callee.last.writes[0].dimensions(along)
        order = (*(d for d in plain if d != last), last)
        offer = Offer(graph.emit(on(callee.suited(offers, along), order)), order)
        # Nothing heavy is computed twice, once for each layout.
        is_heavy = any(stage.is_reduction for stage in callee.stages)
        return _in_order(graph, offer) if is_heavy else None, offer
    return on(chosen, plain) if (chosen := callee.suited(offers, None)) else None, None


def _reshaped(graph: Graph, offer: Offer, old: Any, new: Any) -> Offer | None:
    """Only axes that lie together can be merged."""
    stored = [d for d in offer.order if static(old[d]) != 1]
    groups = axis_groups(old, new)
    if not all(a and b and stored[stored.index(a[0]) :][: len(a)] == a for a, b in groups):
        return None
    order = [d for _, b in sorted(groups, key=lambda g: stored.index(g[0][0])) for d in b]
    order = [d for d in range(len(new)) if d not in order] + order
    return Offer(graph.emit(graph.reshape(offer.tensor, [new[d] for d in order])), tuple(order))


def with_axes_moved(func: tirx.PrimFunc, old: ir.Var, order: Order) -> tirx.PrimFunc:
    new = tirx.decl_buffer(_permuted(order, old.ty.shape), dtype_of(old), old.name, layout=None)
    return with_buffer_moved(func, old, new, partial(_permuted, order))


def _permuted(order: Order, at: list[Any]) -> list[Any]:
    return [at[d] for d in order]


def _in_order(graph: Graph, offer: Offer) -> ir.Expr:
    back = [offer.order.index(d) for d in range(len(offer.order))]
    return graph.builder.call_te(topi.transpose, offer.tensor, back)


def _is_in_order(order: Order, shape: Any) -> bool:
    moving = [d for d in order if static(shape[d]) != 1]
    return moving == sorted(moving)


def _runs_along(read: Access, order: Order | None, axis: Axis) -> bool:
    shape = read.buffer.ty.shape
    moving = [d for d in order or range(len(shape)) if static(shape[d]) != 1]
    return bool(moving) and Affine.of(read.indices[moving[-1]]).coefficient(axis.var) == 1


def _may_turn(stages: list[Stage]) -> bool:
    """Whether an elementwise stage reads its axes in another order than it writes them."""
    for stage in stages:
        for read in [] if stage.is_reduction else stage.reads:
            axes = sorted(read.axes, key=stage.writes[0].dimensions)
            places = [read.dimensions(axis)[-1] for axis in axes]
            if places != sorted(places):
                return True
    return False
