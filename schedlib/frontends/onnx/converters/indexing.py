"""Gathers and scatters."""

from typing import Any

import onnx
from tvm import tirx

from schedlib.base.errors import SchedlibError
from schedlib.frontends.emitter import replaced
from schedlib.frontends.extents import expression, is_fixed
from schedlib.frontends.onnx.converters.arithmetic import retyped
from schedlib.frontends.onnx.node import Node, converts
from schedlib.frontends.operators.indexing import from_front, part, take


@converts("Gather")
def _gather(node: Node) -> Any:
    """TVM's converters pass an open extent through a tensor, which stops fusion."""
    shape, axis, rank = node.shape(), node.axis(node.get("axis", 0)), len(node.shape(1))
    if is_fixed(shape):
        return node.stock()
    if rank or (known := node.known(1)) is None:
        return take(node, node[0], node[1], axis)
    place = node.extents.simplify(from_front(expression(known[0]), shape[axis]))
    node.extents.assume_at_most(0, place)
    node.extents.assume_at_most(place + 1, shape[axis])
    return node.reshape(part(node, node[0], axis, place, 1), shape[:axis] + shape[axis + 1 :])


@converts("GatherElements")
def _gather_elements(node: Node) -> Any:
    axis = node.axis(node.get("axis", 0))
    for d, (extent, count) in enumerate(zip(node.shape(), node.shape(1), strict=True)):
        if d != axis:
            node.extents.assume_at_most(count, extent)
    if is_fixed(node.shape()):
        return node.stock()

    def element(index: list[Any], x: Any, indices: Any) -> Any:
        return x(*replaced(index, axis, from_front(indices(*index), x.shape[axis])))

    return node.compute(node.shape(1), element, node[0], node[1])


@converts("GatherND")
def _gather_nd(node: Node) -> Any:
    shape, (*outer, depth), batch = node.shape(), node.shape(1), node.get("batch_dims", 0)
    if not isinstance(depth, int):
        raise SchedlibError("the last axis of its indices must have a fixed size")
    if is_fixed(shape, outer) and node.dtype(1) == "int64":
        return node.stock()
    for extent, count in zip(shape[:batch], outer, strict=False):
        node.extents.assume_equal(extent, count)

    def element(index: list[Any], x: Any, indices: Any) -> Any:
        at = index[: len(outer)]
        places = (from_front(indices(*at, d), x.shape[batch + d]) for d in range(depth))
        return x(*index[:batch], *places, *index[len(outer) :])

    return node.compute([*outer, *shape[batch + depth :]], element, node[0], node[1])


@converts("ScatterND")
def _scatter_nd(node: Node) -> Any:
    """The counts of places and of updates may each come from data."""
    *outer, depth = node.shape(1)
    if not isinstance(depth, int):
        raise SchedlibError("the last axis of its indices must have a fixed size")
    if len(wanted := [*outer, *node.shape()[depth:]]) != len(node.shape(2)):
        raise SchedlibError(f"its updates must have the shape {wanted}")
    for own, extent in zip(node.shape(2), wanted, strict=True):
        node.extents.assume_equal(own, extent)
    return node.stock(node[0], node[1], retyped(node, 2, wanted))


@converts("Scatter")
def _scatter(node: Node) -> Any:
    if node.opset < 11:
        return node.stock()
    return node.apply("ScatterElements", *node.values, axis=node.get("axis", 0))


@converts("OneHot")
def _one_hot(node: Node) -> Any:
    shape = node.shape()
    node.values[1] = node.apply("Cast", node.values[1], to=onnx.TensorProto.INT64)
    depth = node.sizes("depth", 1)
    depth = node.extents.named(depth) if node.is_from_data(1) else depth
    shape.insert(axis := node.get("axis", -1) % (len(shape) + 1), depth[0])

    def element(index: list[Any], indices: Any, values: Any, depth: list[Any]) -> Any:
        hot = from_front(indices(*index[:axis], *index[axis + 1 :]), depth[0])
        return tirx.Select(tirx.EQ(hot, index[axis]), values(1), values(0))

    return node.compute(shape, element, node[0], node[2], depth)


@converts("ReverseSequence")
def _reverse_sequence(node: Node) -> Any:
    time, batch = node.get("time_axis", 0), node.get("batch_axis", 1)
    node.extents.assume_equal(node.shape()[batch], node.shape(1)[0])

    def element(index: list[Any], x: Any, lengths: Any) -> Any:
        step, length = index[time], lengths(index[batch]).astype("int64")
        return x(*replaced(index, time, tirx.Select(step < length, length - 1 - step, step)))

    return node.compute(node.shape(), element, node[0], node[1])


@converts("TensorScatter")
def _tensor_scatter(node: Node) -> Any:
    axis, mode = node.axis(node.get("axis", -2)), node.choice("mode", "linear", "circular")
    for d, (extent, count) in enumerate(zip(node.shape(), node.shape(1), strict=True)):
        (node.extents.assume_at_most if d == axis else node.extents.assume_equal)(count, extent)

    def element(index: list[Any], cache: Any, update: Any, *starts: Any) -> Any:
        step = index[axis] - (starts[0](index[0]) if starts else 0)
        step = step % cache.shape[axis] if mode == "circular" else step
        new = update(*replaced(index, axis, step))
        return tirx.if_then_else(tirx.all(step >= 0, step < update.shape[axis]), new, cache(*index))

    return node.compute(node.shape(), element, *filter(lambda x: x is not None, node.tensors()))
