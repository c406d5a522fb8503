"""Convolutions and pools."""

from dataclasses import dataclass
from typing import Any

from tvm import relax, te, tirx

from schedlib.base.errors import SchedlibError
from schedlib.frontends.onnx.extents import Extent, expression, is_fixed, product
from schedlib.frontends.onnx.node import Node
from schedlib.frontends.onnx.operators.arithmetic import in_float32, retyped

op = relax.op


@dataclass(frozen=True)
class Window:
    """How a window moves along one axis."""

    extent: Extent
    size: int
    stride: int
    dilation: int
    before: Extent = 0
    after: Extent = 0

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def padded(self, total: Extent, more_before: bool) -> "Window":
        parts = [total // 2, total - total // 2][:: -1 if more_before else 1]
        return Window(self.extent, self.size, self.stride, self.dilation, *parts)

    def places(self, ceil_mode: bool = False) -> Extent:
        """Even with `ceil_mode`, none starts in the padding at the end."""
        room = self.before + self.extent + self.after - self.span
        if not ceil_mode:
            return room // self.stride + 1
        last = tirx.min(expression(room + self.stride), expression(self.before + self.extent))
        return (last - 1) // self.stride + 1

    def source(self, place: Any, tap: Any) -> Any:
        return place * self.stride + tap * self.dilation


def _given(node: Node, extents: list[Extent], sizes: Any) -> list[Window]:
    rank = len(extents)
    pads = node.get("pads", [0] * 2 * rank)
    steps = (node.get(name, [1] * rank) for name in ("strides", "dilations"))
    columns = [extents, list(sizes), *steps, pads[:rank], pads[rank:]]
    if any(len(column) != rank for column in columns) or not is_fixed(columns[1]):
        raise SchedlibError(f"its window must have a fixed size along each of {rank} axes")
    return [Window(*axis) for axis in zip(*columns, strict=True)]


def _padding_mode(node: Node) -> str:
    return str(node.choice("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"))


def _windows(node: Node, sizes: Any) -> list[Window]:
    mode, windows = _padding_mode(node), _given(node, node.shape()[2:], sizes)
    for axis, w in enumerate(windows if mode != "NOTSET" else []):
        total = tirx.max(expression(w.span - 1 - (w.extent - 1) % w.stride), expression(0))
        total = 0 if mode == "VALID" else node.extents.simplify(total)
        windows[axis] = w.padded(total, more_before=mode == "SAME_LOWER")
    return windows


def _pads(windows: list[Window]) -> tuple[Extent, ...]:
    return (*(w.before for w in windows), *(w.after for w in windows))


def _convolution(node: Node) -> Any:
    shape, kernel = node.shape(), node.shape(1)
    windows = _windows(node, kernel[2:])
    for w in windows:
        node.extents.assume_at_most(w.span, w.before + w.extent + w.after)
    channels = node.extents.common([shape[1], kernel[1] * node.get("group", 1)])
    data = node.builder.normalize(retyped(node, 0, [shape[0], channels, *shape[2:]]))
    if is_fixed(shape):
        return node.stock(data, node[1], node[2])
    if not is_fixed(pads := _pads(windows)):
        rank = len(windows)
        data, pads = node.apply("Pad", data, [0, 0, *pads[:rank], 0, 0, *pads[rank:]]), (0,) * rank
    return node.stock(data, node[1], node[2], auto_pad=None, pads=pads)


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
    changes = {"auto_pad": None, "pads": _pads(windows)} if wanted else {}
    return node.stock(output_padding=tuple(extra), **changes)


def _over_windows(
    node: Node, windows: list[Window], reducer: Any, term: Any, *operands: Any
) -> Any:
    """`term` takes the output's index, the input's, and the operands, starting with the input."""
    places = [node.extents.simplify(w.places(node.get("ceil_mode", 0))) for w in windows]

    def element(index: list[Any], before: list[Any], *tensors: Any) -> Any:
        taps = [te.reduce_axis((0, expression(w.size)), "tap") for w in windows]
        along = zip(windows, index[2:], taps, before, strict=True)
        at = [w.source(place, tap) - start for w, place, tap, start in along]
        return reducer(term(index, [*index[:2], *at], *tensors), taps)

    before = [w.before for w in windows]
    return node.compute([*node.shape()[:2], *places], element, before, node[0], *operands)


def _inside(x: Any, at: list[Any], value: Any, otherwise: Any) -> Any:
    tests = (test for i, n in zip(at[2:], x.shape[2:], strict=True) for test in (i >= 0, i < n))
    return tirx.if_then_else(tirx.all(*tests), value, otherwise)


def _is_plain(node: Node, windows: list[Window]) -> bool:
    """Whether TVM's pools have the right windows."""
    is_ceiled = node.get("ceil_mode", 0) and not is_fixed(node.shape()[2:])
    return len(windows) <= 3 and is_fixed(_pads(windows)) and not is_ceiled


def _max_pool(node: Node) -> Any:
    windows, dtype = _windows(node, node.get("kernel_shape")), node.dtype()
    by_columns = node.get("storage_order", 0)
    if _is_plain(node, windows):
        largest = node.stock(auto_pad=None, pads=_pads(windows))
    else:
        least = tirx.min_value(dtype)
        largest = _over_windows(
            node, windows, te.max, lambda _, at, x: _inside(x, at, x(*at), least)
        )
    if not node.wants(1):
        return largest

    def position(index: list[Any], at: list[Any], x: Any, top: Any) -> Any:
        never = tirx.max_value("int64")
        return _inside(x, at, tirx.Select(x(*at) < top(*index), never, _flat(at, x.shape)), never)

    def in_column_order(index: list[Any], rows: Any, extents: list[Any]) -> Any:
        at = [rows(*index) // product(extents[d + 1 :]) % e for d, e in enumerate(extents)]
        return _flat([rows(*index) // product(extents), *at[::-1]], [1, *extents[::-1]])

    first = _over_windows(node, windows, te.min, position, largest := node.builder.emit(largest))
    if by_columns:
        first = node.compute(node.shape_of(first), in_column_order, first, node.shape()[2:])
    return [largest, first]


def _flat(index: list[Any], shape: Any) -> Any:
    return sum(i * product(list(shape)[d + 1 :]) for d, i in enumerate(index))


def _window_sums(node: Node, windows: list[Window], term: Any) -> Any:
    zero = tirx.const(0, node.dtype())
    return _over_windows(node, windows, te.sum, lambda _, at, x: _inside(x, at, term(x(*at)), zero))


def _counts_wrongly(node: Node, windows: list[Window]) -> bool:
    """TVM miscounts the taps of a dilated window that leaves the image."""
    return any(w.dilation > 1 and (w.before or w.after or node.get("ceil_mode")) for w in windows)


def _average_pool(node: Node) -> Any:
    windows, counts_pads = _windows(node, node.get("kernel_shape")), node.get("count_include_pad")
    if _is_plain(node, windows) and not _counts_wrongly(node, windows):
        return node.stock(auto_pad=None, pads=_pads(windows))

    if counts_pads and node.get("ceil_mode") and any(w.dilation > 1 for w in windows):
        raise SchedlibError("runtimes disagree on dilations with ceil_mode and count_include_pad")

    def mean(index: list[Any], sums: Any, starts: list[Any], ends: list[Any]) -> Any:
        count = 1
        for w, place, start, end in zip(windows, index[2:], starts, ends, strict=True):
            taps = (w.source(place, tap) for tap in range(w.size))
            count *= sum(tirx.all(at >= start, at < end).astype("int64") for at in taps)
        return sums(*index) / tirx.max(count, expression(1)).astype(node.dtype())

    sums = _window_sums(node, windows, lambda x: x)
    starts = [0 if counts_pads else w.before for w in windows]
    ends = [w.before + w.extent + (w.after if counts_pads else 0) for w in windows]
    return node.compute(node.shape_of(sums), mean, sums, starts, ends)


def _lp_pool(node: Node) -> Any:
    """TVM's scales a mean, whose divisor is less where a window hangs over the end."""
    windows, p = _windows(node, node.get("kernel_shape")), node.get("p", 2)
    ends = ((w.places(node.get("ceil_mode", 0)), w.places()) for w in windows)
    if _is_plain(node, windows) and all(node.extents.equal(*pair) for pair in ends):
        return node.stock(auto_pad=None, pads=_pads(windows))
    power = tirx.const(p, node.dtype())
    sums = _window_sums(node, windows, lambda x: tirx.power(tirx.abs(x), power))
    return op.power(sums, node.number(1 / p))


def _max_unpool(node: Node) -> Any:
    """As in ONNX Runtime and PyTorch, the indices count in the shape that is asked for."""
    windows = _given(node, node.shape()[2:], node.get("kernel_shape"))
    shape = [(w.extent - 1) * w.stride + w.span - w.before - w.after for w in windows]
    shape = node.fixed("output_shape", 2) or [*node.shape()[:2], *shape]
    zeros = node.builder.emit(op.zeros(relax.ShapeExpr(shape), node.dtype()))
    flat = (node.apply("Reshape", value, [-1]) for value in (zeros, node[1], node[0]))
    return node.reshape(op.scatter_elements(*flat, axis=0), shape)


def _columns_to_image(node: Node) -> Any:
    extents, sizes = node.fixed("image_shape", 1), node.fixed("block_shape", 2)
    windows, (batch, rows, columns) = _given(node, extents, sizes), node.shape()
    places = [w.places() for w in windows]
    node.extents.assume_equal(columns, product(places))

    def element(index: list[Any], x: Any) -> Any:
        taps = [te.reduce_axis((0, expression(size)), "tap") for size in sizes]
        at, tests = [], []
        for w, i, tap, count in zip(windows, index[2:], taps, places, strict=True):
            start = i + w.before - tap * w.dilation
            at.append(start // w.stride)
            tests += [start >= 0, start % w.stride == 0, at[-1] < count]
        value = x(index[0], _flat([index[1], *taps], [1, *sizes]), _flat(at, places))
        return te.sum(tirx.if_then_else(tirx.all(*tests), value, tirx.const(0, x.dtype)), taps)

    return node.compute([batch, rows // product(sizes), *extents], element, node[0])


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


CONVERTERS = {
    "AveragePool": _average_pool,
    "Col2Im": _columns_to_image,
    "Conv": _convolution,
    "ConvTranspose": _transposed_convolution,
    "LRN": in_float32(_local_response_norm),
    "LpPool": _lp_pool,
    "MaxPool": _max_pool,
    "MaxUnpool": _max_unpool,
}
