"""Branches, loops of a fixed length, and sequences."""

from itertools import accumulate
from typing import Any

import numpy as np
from tvm import relax

from schedlib.base.errors import SchedlibError
from schedlib.frontends.onnx.node import Node, as_tensor, converts
from schedlib.frontends.operators.indexing import equal_sizes, part, spans
from schedlib.graph.rewriter import constant

_MOST_STEPS = 64  # Each step is compiled as a part of the graph.


@converts("If")
def _if(node: Node) -> Any:
    branches = ["else_branch", "then_branch"]
    if (known := constant(node.values[0])) is not None:
        node.attributes.read.update(branches)
        return node.importer.subgraph(node, branches[bool(known)])
    if node.builder.current_block_is_dataflow():
        raise SchedlibError("a condition that depends on data is supported in the main graph only")
    bodies = []
    for branch in reversed(branches):
        results = [as_tensor(node, x) for x in node.importer.subgraph(node, branch)]
        bodies.append(relax.SeqExpr([], results[0] if len(results) == 1 else relax.Tuple(results)))
    return node.builder.emit(relax.If(node[0], *bodies))


def _steps(count: Any) -> range:
    if not isinstance(count, int) or not 0 < count <= _MOST_STEPS:
        raise SchedlibError(f"it must take a fixed number of steps, from 1 to {_MOST_STEPS}")
    return range(count)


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
    steps = _steps(node.extents.common([node.shape(first + i)[axes[i]] for i in range(count)]))
    for step in steps:
        places = [np.array(steps[-1 - step] if back else step) for back in backward]
        items = [
            node.apply("Gather", node.values[first + i], places[i], axis=axes[i])
            for i in range(count)
        ]
        results = node.importer.subgraph(node, "body", [*state, *items])
        state, rows = results[:first], [*rows, results[first:]]
    columns = list(zip(*rows, strict=True))
    axes = node.get("scan_output_axes", [0] * len(columns))
    backward = node.get("scan_output_directions", [0] * len(columns))
    return state + [
        _stacked(node, c[:: -1 if backward[i] else 1], axes[i]) for i, c in enumerate(columns)
    ]


@converts("Loop")
def _loop(node: Node) -> Any:
    state = node.values[2:]
    rows: list[list[Any]] = []
    goes_on = node.values[1] if node.has(1) else node.number(True, "bool")
    for step in _steps(node.fixed("M", 0, [None])[0]):
        if node.has(1) and not constant(goes_on):
            raise SchedlibError("its condition must be a constant that stays true")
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
