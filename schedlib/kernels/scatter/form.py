"""A scatter that works out its places and its values as it goes.

The front ends spell `index_add` on flat arrays, with a place for each element that is looked up in
a table of offsets. That hides the rows. So does an index that is first broadcast along them.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
from tvm import ir, relax, te, tirx

from schedlib.analysis.dataflow import is_one_store
from schedlib.analysis.edits import computed_in_place, move_accesses, substitute
from schedlib.analysis.effects import may_trap
from schedlib.analysis.ir import dtype_of, find, is_scheduled, same, variables
from schedlib.analysis.polynomials import Polynomial, offset_of
from schedlib.graph.form import Context, Form, Level, Rewrite
from schedlib.graph.regions import open_stages, with_calls_replaced
from schedlib.graph.rewriter import Graph, constant, shape_of
from schedlib.graph.scatters import KINDS, along_axis, from_front, scatter_loops


def _rewrite(mod: ir.IRModule, _: Context) -> Rewrite | None:
    changed = with_calls_replaced(mod, _read_scatter, _direct)
    return None if changed is None or same(changed, mod) else Rewrite(changed)


DIRECT_SCATTERS = Form("scatters", "the form with direct scatters", Level.CALLS, _rewrite)


@dataclass(frozen=True)
class _Computed:
    """A tensor, as a function of (buffers for `operands`, indices)."""

    operands: list[ir.Expr]
    shape: list[ir.Expr]
    element: Callable[[list[Any], list[Any]], ir.Expr]

    @classmethod
    def stored(cls, value: ir.Expr) -> "_Computed":
        return cls([value], shape_of(value) or [], lambda buffers, at: buffers[0][tuple(at)])


def _read_scatter(func: Any) -> tuple[int, str] | None:
    """(axis, kind), if it is what `prepare` makes of `scatter_elements`."""
    if not isinstance(func, tirx.PrimFunc) or is_scheduled(func) or "global_symbol" in func.attrs:
        return None
    buffers = [*filter(tirx.is_buffer_var, func.params)]
    if len(buffers) != 4 or len({len(buffer.ty.shape) for buffer in buffers}) != 1:
        return None
    if "int" not in dtype_of(buffers[1]) or dtype_of(buffers[2]) != dtype_of(buffers[3]):
        return None
    body = getattr(getattr(func.body, "block", None), "body", None)
    if not isinstance(body, tirx.For) or dtype_of(buffers[0]) != dtype_of(buffers[3]):
        return None
    choices = product(range(len(buffers[0].ty.shape)), KINDS)
    return next(
        (choice for choice in choices if same(body.body, along_axis(buffers, *choice).body)), None
    )


def _direct(graph: Graph, call: ir.Call, scatter: tuple[int, str]) -> ir.Expr | None:
    (data, indices, updates, *_), (axis, kind) = call.args[1].fields, scatter
    flattened = graph.producer(indices, "reshape", sole_user=True)
    places = _computed(graph, flattened.args[0] if flattened else indices)
    if places is None:
        return None
    if not flattened:

        def place(buffers: list[Any], at: list[Any]) -> list[Any]:
            index = places.element(buffers[:-1], at)
            return [*at[:axis], from_front(index, buffers[-1].ty.shape[axis]), *at[axis + 1 :]]

        return _scatter(graph, data, places, place, _values(graph, updates, None), kind)

    table = places.operands[0]
    if data.ty.ndim != 1 or not _holds_offsets(graph, table) or not _looks_up(places):
        return None
    if _volume(shape_of(table)) != _volume(shape_of(data)) or _volume(places.shape) != _volume(
        shape_of(updates)
    ):
        return None

    def looked_up(buffers: list[Any], at: list[Any]) -> list[Any]:
        return list(places.element([buffers[-1], *buffers[:-1]], at).indices)

    rows = graph.emit(graph.reshape(data, shape_of(table) or []))
    lookup = _Computed(places.operands[1:], places.shape, places.element)
    result = _scatter(graph, rows, lookup, looked_up, _values(graph, updates, places.shape), kind)
    return relax.op.reshape(graph.emit(result), shape_of(data))


def _scatter(
    graph: Graph, data: ir.Expr, places: _Computed, place: Any, values: _Computed, kind: str
) -> ir.Expr:
    """`place` takes the buffers of the places' operands, and then the data's."""
    count = len(places.operands)

    def steps(given: Any, results: Any) -> tirx.Stmt:
        start, own, others = given[0], given[1 : 1 + count], given[1 + count :]

        def entry(at: list[Any]) -> tuple[list[Any], ir.Expr]:
            return place([*own, start], at), values.element(others, at)

        return scatter_loops(start, results[0], extents[0], entry, kind)

    def scatter(shape: list[Any], *operands: te.Tensor) -> te.Tensor:
        extents.append(shape)
        return te.extern([operands[0].shape], operands, steps, "scatter", str(data.ty.dtype))

    extents: list[Any] = []
    operands = [data, *places.operands, *values.operands]
    return graph.builder.call_te(
        scatter, places.shape, *operands, primfunc_name_hint="direct_scatter"
    )


def _values(graph: Graph, updates: ir.Expr, shape: list[ir.Expr] | None) -> _Computed:
    """With `shape`, they have been flattened from that."""
    flattened = graph.producer(updates, "reshape", sole_user=True) if shape else None
    if flattened and same(shape_of(flattened.args[0]), shape):
        updates = flattened.args[0]
    elif shape:
        return _Computed.stored(graph.emit(graph.reshape(updates, shape)))
    return _computed(graph, updates) or _Computed.stored(updates)


def _computed(graph: Graph, value: ir.Expr) -> _Computed | None:
    """The result of a call of cheap elementwise stages, which nothing else reads."""
    call = graph.producer(value, "call_tir", sole_user=True)
    if call is None or not isinstance(call.args[1], ir.Tuple) or shape_of(value) is None:
        return None
    func, operands = graph.mod[call.args[0]], list(call.args[1].fields)
    stages = open_stages(func)
    is_cheap = all(is_one_store(s) and not s.is_reduction and not s.is_costly for s in stages)
    if not 0 < len(stages) <= 4 or not is_cheap or not all(map(tirx.is_buffer_var, func.params)):
        return None
    *params, output = func.params
    stores = {stage.block.body.buffer: stage.block.body for stage in stages}
    sizes = {n for param in params for n in param.ty.shape if isinstance(n, ir.Var)}
    known = {*params, *stores, *sizes, *variables([store.indices for store in stores.values()])}
    is_closed = variables([*stores.values()]) <= known
    if len(params) != len(operands) or not is_closed or may_trap([*stores.values()]):
        return None

    def element(buffers: list[Any], at: list[Any]) -> ir.Expr:
        pairs = [
            zip(p.ty.shape, b.ty.shape, strict=True) for p, b in zip(params, buffers, strict=True)
        ]
        names = {n: m.astype(dtype_of(n)) for pair in pairs for n, m in pair if n in sizes}
        moves = {p: lambda *at, b=b: (b, list(at)) for p, b in zip(params, buffers, strict=True)}
        value = computed_in_place(output[tuple(at)], stores.values())
        return substitute(move_accesses(value, moves), names)

    return _Computed(operands, shape_of(value) or [], element)


def _looks_up(places: _Computed) -> bool:
    """Whether each place is just an element of the first operand."""
    buffers = [tirx.decl_buffer(shape_of(x), str(x.ty.dtype)) for x in places.operands]
    place = places.element(buffers, [ir.Var("i", "int64") for _ in places.shape])
    is_load = isinstance(place, ir.TensorLoad) and place.source.same_as(buffers[0])
    return is_load and buffers[0] not in variables(place.indices)


def _holds_offsets(graph: Graph, table: ir.Expr) -> bool:
    if (array := constant(table)) is not None:
        return np.array_equal(array.ravel(), np.arange(array.size))
    call = graph.producer(table, "call_tir")
    stages = open_stages(graph.mod[call.args[0]]) if call else []
    if len(stages) != 1 or not is_one_store(stages[0]) or find(stages[0].block.body, ir.TensorLoad):
        return False
    store = stages[0].block.body
    return Polynomial.of(store.value) == offset_of(store.buffer[tuple(store.indices)])


def _volume(shape: Any) -> Polynomial:
    return math.prod(map(Polynomial.of, shape), start=Polynomial.of(1))
