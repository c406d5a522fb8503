"""Convolutions and pools."""

from typing import Any

from tvm import relax, te, tirx
from tvm.relax import op

from schedlib.base.errors import SchedlibError
from schedlib.frontends.extents import Extent, expression, flat_index, is_fixed, product
from schedlib.frontends.onnx.converters.arithmetic import in_float32, retyped
from schedlib.frontends.onnx.node import Node, converts
from schedlib.frontends.operators import pools
from schedlib.frontends.operators.pools import Window


def _given(node: Node, extents: list[Extent], sizes: Any) -> list[Window]:
    rank = len(extents)
    pads = node.get("pads", [0] * 2 * rank)
    steps = (node.get(name, [1] * rank) for name in ("strides", "dilations"))
    columns = [extents, list(sizes), *steps, pads[:rank], pads[rank:]]
    if any(len(column) != rank for column in columns) or not is_fixed(columns[1]):
        raise SchedlibError(f"its window must have a fixed size along each of {rank} axes")
    ceil_modes = [bool(node.get("ceil_mode"))] * rank
    return [Window(*axis) for axis in zip(*columns, ceil_modes, strict=True)]


def _padding_mode(node: Node) -> str:
    return str(node.choice("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"))


def windows_of(node: Node, extents: list[Extent], sizes: Any) -> list[Window]:
    mode, windows = _padding_mode(node), _given(node, extents, sizes)
    for axis, w in enumerate(windows if mode != "NOTSET" else []):
        total = tirx.max(expression(w.span - 1 - (w.extent - 1) % w.stride), expression(0))
        total = 0 if mode == "VALID" else node.extents.simplify(total)
        windows[axis] = w.padded(total, more_before=mode == "SAME_LOWER")
    return windows


@converts("Conv")
def _convolution(node: Node) -> Any:
    shape, kernel = node.shape(), node.shape(1)
    windows = windows_of(node, node.shape()[2:], kernel[2:])
    for w in windows:
        node.extents.assume_at_most(w.span, w.before + w.extent + w.after)
    channels = node.extents.common([shape[1], kernel[1] * node.get("group", 1)])
    data = node(retyped(node, 0, [shape[0], channels, *shape[2:]]))
    if is_fixed(shape):
        return node.stock(data, node[1], node[2])
    if not is_fixed(pads := pools.pads(windows)):
        rank = len(windows)
        data, pads = node.apply("Pad", data, [0, 0, *pads[:rank], 0, 0, *pads[rank:]]), (0,) * rank
    return node.stock(data, node[1], node[2], auto_pad=None, pads=pads)


@converts("ConvTranspose")
def _transposed_convolution(node: Node) -> Any:
    windows, mode = _given(node, node.shape()[2:], node.shape(1)[2:]), _padding_mode(node)
    rank = len(windows)
    extra = list(node.get("output_padding", [0] * rank))
    if wanted := node.get("output_shape"):
        for axis, (w, extent) in enumerate(zip(windows, wanted[-rank:], strict=True)):
            total = w.stride * (w.extent - 1) + w.span + extra[axis] - extent
            if not isinstance(total, int):
                raise SchedlibError("output_shape needs an image of a fixed size")
            windows[axis] = w.padded(max(total, 0), more_before=mode != "SAME_UPPER")
            extra[axis] -= min(total, 0)
    if any(more >= w.stride for more, w in zip(extra, windows, strict=True)):
        raise SchedlibError("an output padding of a whole stride or more is not supported")
    changes = {"auto_pad": None, "pads": pools.pads(windows)} if wanted else {}
    return node.stock(output_padding=tuple(extra), **changes)


@converts("MaxPool")
def _max_pool(node: Node) -> Any:
    windows, by_columns = (
        windows_of(node, node.shape()[2:], node.get("kernel_shape")),
        node.get("storage_order", 0),
    )
    largest = pools.max_pool(node, node[0], windows)
    if not node.wants(1):
        return largest

    def in_column_order(index: list[Any], rows: Any, extents: list[Any]) -> Any:
        at = [rows(*index) // product(extents[d + 1 :]) % e for d, e in enumerate(extents)]
        return flat_index([rows(*index) // product(extents), *at[::-1]], [1, *extents[::-1]])

    first = pools.places_of_maxima(node, node[0], windows, largest)
    if by_columns:
        first = node.compute(node.shape_of(first), in_column_order, first, node.shape()[2:])
    return [largest, first]


@converts("AveragePool")
@in_float32
def _average_pool(node: Node) -> Any:
    windows = windows_of(node, node.shape()[2:], node.get("kernel_shape"))
    return pools.average_pool(node, node[0], windows, bool(node.get("count_include_pad")))


@converts("LpPool")
@in_float32
def _lp_pool(node: Node) -> Any:
    return pools.lp_pool(
        node,
        node[0],
        windows_of(node, node.shape()[2:], node.get("kernel_shape")),
        node.get("p", 2),
    )


@converts("MaxUnpool")
def _max_unpool(node: Node) -> Any:
    """As in ONNX Runtime and PyTorch, the indices count in the shape that is asked for."""
    windows = _given(node, node.shape()[2:], node.get("kernel_shape"))
    shape = [(w.extent - 1) * w.stride + w.span - w.before - w.after for w in windows]
    shape = node.fixed("output_shape", 2) or [*node.shape()[:2], *shape]
    zeros = node.builder.emit(op.zeros(relax.ShapeExpr(shape), node.dtype()))
    flat = (node.apply("Reshape", value, [-1]) for value in (zeros, node[1], node[0]))
    return node.reshape(op.scatter_elements(*flat, axis=0), shape)


@converts("Col2Im")
def _columns_to_image(node: Node) -> Any:
    extents, sizes = node.fixed("image_shape", 1), node.fixed("block_shape", 2)
    windows, (batch, rows, columns) = _given(node, extents, sizes), node.shape()
    places = [w.places for w in windows]
    node.extents.assume_equal(columns, product(places))

    def element(index: list[Any], x: Any) -> Any:
        taps = [te.reduce_axis((0, expression(size)), "tap") for size in sizes]
        at, tests = [], []
        for w, i, tap, count in zip(windows, index[2:], taps, places, strict=True):
            start = i + w.before - tap * w.dilation
            at.append(start // w.stride)
            tests += [start >= 0, start % w.stride == 0, at[-1] < count]
        value = x(index[0], flat_index([index[1], *taps], [1, *sizes]), flat_index(at, places))
        return te.sum(tirx.if_then_else(tirx.all(*tests), value, tirx.const(0, x.dtype)), taps)

    return node.compute([batch, rows // product(sizes), *extents], element, node[0])


@converts("LRN")
@in_float32
def _local_response_norm(node: Node) -> Any:
    size = node.get("size")

    def squares(index: list[Any], x: Any) -> Any:
        tap = te.reduce_axis((0, expression(size)), "tap")
        channel = index[1] + tap - (size - 1) // 2
        value = x(index[0], channel, *index[2:])
        is_inside = tirx.all(channel >= 0, channel < x.shape[1])
        return te.sum(tirx.if_then_else(is_inside, value * value, tirx.const(0, x.dtype)), tap)

    if size % 2 and len(node.shape()) in (3, 4):
        return node.stock()
    scale, bias = node.number(node.get("alpha", 1e-4) / size), node.number(node.get("bias", 1))
    sums = node.compute(node.shape(), squares, node[0])
    return node[0] / op.power(bias + scale * sums, node.number(node.get("beta", 0.75)))


converts("GlobalLpPool GridSample")(in_float32(Node.stock))
