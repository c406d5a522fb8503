"""Branches, loops, and sequences."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any

import numpy as np
from tvm import relax

from schedlib.base.errors import SchedlibError
from schedlib.frontends.control import bound, repeat
from schedlib.frontends.onnx.decisions import Undecided
from schedlib.frontends.onnx.node import Node, as_tensor, converts, known_tensor
from schedlib.frontends.operators.indexing import equal_sizes, part, spans
from schedlib.graph.rewriter import constant

_MOST_UNROLLED = 64  # steps, each of which is compiled as a part of the graph


@converts("If")
def _if(node: Node) -> Any:
    importer, decisions = node.importer, node.importer.decisions
    names = {True: "then_branch", False: "else_branch"}
    node.attributes.read.update(names.values())
    condition = bound(node, [node[0]])[0] if node.is_from_data(0) else (node.known(0) or [])[0]
    if (known := decisions.known(condition)) is not None:
        return importer.subgraph(node, names[known])
    importer.bind_reads([node.proto])
    ways = decisions.both_ways(condition, lambda way: importer.subgraph(node, names[way]))
    if ways.have_other_ranks:
        raise Undecided(condition)
    if ways.assume_nothing and importer.is_in_main_graph:
        # Both run, and the condition picks. Work dirs know the functions that this fuses into.
        results = ([as_tensor(node, x) for x in importer.subgraph(node, n)] for n in names.values())
        bodies = [relax.SeqExpr([], x[0] if len(x) == 1 else relax.Tuple(x)) for x in results]
        return node.builder.emit(relax.If(node[0], *bodies))
    return decisions.joined(ways)


def _is_few(count: Any) -> bool:
    return isinstance(count, int) and 0 < count <= _MOST_UNROLLED


def _repeated(
    node: Node,
    starts: Any,
    states: list[Any],
    operands: list[Any],
    step: Callable[[Any, list[Any], list[Any]], tuple[Any, list[Any], list[Any]]],
) -> list[Any]:
    """A loop that is not unrolled. `step` is given `operands` anew, as its body sees them."""
    importer = node.importer
    outer = importer.bind_reads([node.proto])
    captured = [*operands, *outer.values()]

    def whole_step(count: Any, states: list[Any], given: list[Any]) -> Any:
        with importer.in_step(node, count, dict(zip(outer, given[len(operands) :], strict=True))):
            goes_on, states, items = step(count, states, given[: len(operands)])
            return goes_on, *([node(as_tensor(node, x)) for x in each] for each in (states, items))

    states, captured = (
        bound(node, [as_tensor(node, x) for x in each]) for each in (states, captured)
    )
    return repeat(node, node(as_tensor(node, starts)), states, captured, whole_step)


def _stacked(node: Node, values: Any, axis: int = 0) -> Any:
    return node.apply("Concat", *(node.apply("Unsqueeze", x, [axis]) for x in values), axis=axis)


@converts("Scan")
def _scan(node: Node) -> Any:
    if node.opset < 9:
        raise SchedlibError("it is supported from opset 9")
    count = node.get("num_scan_inputs")
    first = len(node.values) - count
    state = node.values[:first]
    rows: list[list[Any]] = []
    axes = node.get("scan_input_axes", [0] * count)
    backward = node.get("scan_input_directions", [0] * count)
    length = node.extents.common([node.shape(first + i)[axes[i]] for i in range(count)])

    def step(place: Any, last: Any, state: list[Any], inputs: list[Any]) -> list[Any]:
        places = [node.apply("Sub", last, place) if back else place for back in backward]
        items = [node.apply("Gather", inputs[i], places[i], axis=axes[i]) for i in range(count)]
        return list(node.importer.subgraph(node, "body", [*state, *items]))

    def open_step(place: Any, state: list[Any], operands: list[Any]) -> Any:
        results = step(place, operands[0], state, operands[1:])
        return node.apply("Less", place, operands[0]), results[:first], results[first:]

    last, stacks = (
        known_tensor([node.extents.simplify(length - 1)], [], "int64"),
        len(node.wanted) - first,
    )
    places = node.get("scan_output_axes", [0] * stacks)
    reverses = node.get("scan_output_directions", [0] * stacks)
    if _is_few(length):
        for place in range(length):
            results = step(node.number(place, "int64"), last, state, node.values[first:])
            state, rows = results[:first], [*rows, results[first:]]
        columns = zip(zip(*rows, strict=True), places, reverses, strict=True)
        return state + [_stacked(node, c[:: -1 if back else 1], axis) for c, axis, back in columns]
    starts = node.apply("GreaterOrEqual", last, np.array(0))
    results = _repeated(node, starts, state, [last, *node.values[first:]], open_step)
    return [*results[:first], *map(_turned, results[first:], places, reverses)]


def _turned(stack: Any, axis: int, is_reversed: int) -> Any:
    order = list(range(1, stack.ty.ndim))
    order.insert(axis % stack.ty.ndim, 0)
    return relax.op.permute_dims(relax.op.flip(stack, 0) if is_reversed else stack, order)


@converts("Loop")
def _loop(node: Node) -> Any:
    count = node.known(0) if node.has(0) else None
    if count and _is_few(count[0]) and (results := _unrolled(node, count[0])) is not None:
        return results
    true, states = node.number(True, "bool"), len(node.values) - 2
    most = node.reshape(node[0], []) if node.has(0) else node.number(np.iinfo("int64").max, "int64")

    def step(count: Any, state: list[Any], operands: list[Any]) -> Any:
        goes_on, *results = node.importer.subgraph(node, "body", [count, true, *state])
        has_more = node.apply("Less", count + node.number(1, "int64"), operands[0])
        goes_on = node.apply("And", has_more, goes_on) if node.has(1) else has_more
        return goes_on, results[:states], results[states:]

    starts = node.apply("Greater", most, np.array(0))
    starts = node.apply("And", starts, node.values[1]) if node.has(1) else starts
    return _repeated(node, starts, node.values[2:], [most], step)


def _unrolled(node: Node, count: int) -> list[Any] | None:
    """None if it may stop early. Nothing then reads the steps that it has emitted."""
    state = node.values[2:]
    rows: list[list[Any]] = []
    goes_on = node.values[1] if node.has(1) else node.number(True, "bool")
    for step in range(count):
        if node.has(1) and not constant(goes_on):
            return None
        inputs = [node.number(step, "int64"), goes_on, *state]
        goes_on, *results = node.importer.subgraph(node, "body", inputs)
        state, rows = results[: len(state)], [*rows, results[len(state) :]]
    return state + [_stacked(node, column) for column in zip(*rows, strict=True)]


@converts("SequenceInsert")
def _sequence_insert(node: Node) -> Any:
    items = list(node[0].fields)
    position = node.fixed("position", 2, [len(items)])[0]
    if abs(position) > len(items):
        raise SchedlibError(f"position {position} is out of range for {len(items)} tensors")
    items.insert(position, node[1])
    return relax.Tuple(items)


@converts("SplitToSequence")
def _split_to_sequence(node: Node) -> Any:
    axis, sizes = node.axis(node.get("axis", 0)), node.fixed("split", 1, [1])
    if not isinstance(extent := node.shape()[axis], int):
        raise SchedlibError("the axis that it splits must have a fixed size")
    if not node.has(1) or (not node.shape(1) and extent % sizes[0] == 0 and extent > sizes[0]):
        return node.stock()
    node.get("keepdims")  # It has no effect where sizes are given.
    if not node.shape(1):
        sizes = equal_sizes(extent, sizes[0])
    node.extents.assume_equal(sum(sizes), extent)
    if len(sizes) > 1 and all(sizes):
        return relax.op.split(node[0], list(accumulate(sizes))[:-1], axis)
    return relax.Tuple([part(node, node[0], axis, *span) for span in spans(sizes)])


@converts("OptionalHasElement")
def _optional_has_element(node: Node) -> Any:
    return node.stock() if node.values else node.number(False, "bool")
