"""Operators on boxes."""

from typing import Any

from tvm import relax, te, tirx
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as T

from schedlib.frontends.extents import expression
from schedlib.frontends.onnx.converters.arithmetic import in_float32
from schedlib.frontends.onnx.node import Node, converts


def _overlap(boxes: Any, image: Any, first: Any, second: Any, is_centred: bool) -> Any:
    """Intersection over union."""

    def span(box: Any, side: int) -> tuple[Any, Any]:
        a, b = boxes[image, box, side], boxes[image, box, side + 2]
        return (a - b / 2, a + b / 2) if is_centred else (te.min(a, b), te.max(a, b))

    shared, areas = 1.0, [1.0, 1.0]
    for side in (0, 1):
        (a, b), (c, d) = span(first, side), span(second, side)
        shared *= te.max(te.min(b, d) - te.max(a, c), 0.0)
        areas = [areas[0] * (b - a), areas[1] * (d - c)]
    return shared / (areas[0] + areas[1] - shared)


def _select(inputs: Any, outputs: Any, is_centred: bool, has_floor: bool) -> tirx.Stmt:
    """Take the best box that is left, and strike out those that it covers."""
    (boxes, scores, most, overlap, floor), (rows, count) = inputs, outputs
    images, classes, total = scores.ty.shape
    none = tirx.const(-1, "int64")
    with IRBuilder() as builder, T.serial(0, 1):
        T.buffer_store(count, tirx.const(0, "int64"), [0])
        is_left, best = T.alloc_buffer([total], "int8"), T.alloc_buffer([1], "int64")
        with T.serial(0, images) as n, T.serial(0, classes) as c:
            with T.serial(0, total) as i:
                passes = scores[n, c, i] > floor[0] if has_floor else tirx.const(True)
                T.buffer_store(is_left, passes.astype("int8"), [i])
            T.buffer_store(best, tirx.const(0, "int64"), [0])
            with T.serial(0, te.min(most[0], total)), T.If(best[0] >= 0), T.Then():
                T.buffer_store(best, none, [0])
                with T.serial(0, total) as i, T.If(is_left[i] > 0), T.Then():
                    wins = tirx.Or(best[0] < 0, scores[n, c, i] > scores[n, c, te.max(best[0], 0)])
                    T.buffer_store(best, tirx.Select(wins, i.astype("int64"), best[0]), [0])
                with T.If(best[0] >= 0), T.Then():
                    for column, value in enumerate((n, c, best[0])):
                        T.buffer_store(rows, value.astype("int64"), [count[0], column])
                    T.buffer_store(count, count[0] + 1, [0])
                    with T.serial(0, total) as i:
                        is_covered = _overlap(boxes, n, best[0], i, is_centred) > overlap[0]
                        with T.If(tirx.Or(i == best[0], is_covered)), T.Then():
                            T.buffer_store(is_left, tirx.const(0, "int8"), [i])
    return builder.get()


@converts("NonMaxSuppression")
def _non_max_suppression(node: Node) -> Any:
    """TVM's takes limits that arrive at run time for zero, and drops scores below 0."""
    is_centred, (images, _, total) = node.choice("center_point_box", 0, 1), node.shape(1)
    for extent, wanted in zip(node.shape(0), (images, total, 4), strict=True):
        node.extents.assume_equal(extent, wanted)
    limits = [
        node.reshape(node[position] if node.has(position) else node.number(0, dtype), [1])
        for position, dtype in ((2, "int64"), (3, "float32"), (4, "float32"))
    ]

    def kernel(*inputs: te.Tensor) -> Any:
        n, c, k = inputs[1].shape
        return te.extern(
            [[n * c * k, expression(3)], [expression(1)]],
            inputs,
            lambda given, results: _select(given, results, is_centred, node.has(4)),
            name="selected",
            dtype=["int64"] * 2,
        )

    operands = map(node.builder.emit, [node.reshape(node[0], [images, total, 4]), node[1], *limits])
    attributes = {"tirx.is_scheduled": True}
    found = node.builder.emit_te(
        kernel, *operands, primfunc_name_hint="nms", primfunc_attrs=attributes
    )
    node.extents.define([count := node.extents.symbol("selected")], relax.TupleGetItem(found, 1))
    return node.compute([count, 3], lambda index, rows: rows(*index), relax.TupleGetItem(found, 0))


@converts("RoiAlign")
@in_float32
def _roi_align(node: Node) -> Any:
    node.choice("mode", "avg")  # Runtimes disagree on what "max" takes the maximum of.
    return node.stock()
