"""Fourier transforms and random numbers."""

from typing import Any

import onnx
from tvm import tirx
from tvm.relax import op

from schedlib.base.errors import SchedlibError
from schedlib.frontends.emitter import dims
from schedlib.frontends.extents import Extent, expression
from schedlib.frontends.onnx.converters.types import checked_type
from schedlib.frontends.onnx.node import Node, converts
from schedlib.frontends.operators import noise, spectra
from schedlib.frontends.operators.indexing import part


def _size(node: Node, name: str, position: int) -> Extent:
    sizes = node.sizes(name, position)
    node.extents.assume_at_most(1, sizes[0])
    return (node.extents.named(sizes) if node.is_from_data(position) else sizes)[0]


def _signal(node: Node, rank: int) -> Any:
    """Some exporters leave out the last axis of a real one."""
    shape = node.shape() + [1] * (rank - len(node.shape()))
    if not isinstance(shape[-1], int) or shape[-1] > 2:
        raise SchedlibError(f"its last axis must have 1 or 2 parts, not {shape[-1]}")
    return node.widened(node.reshape(node[0], shape))


@converts("STFT")
def _short_time(node: Node) -> Any:
    if not (node.has(2) or node.has(3)):
        raise SchedlibError("it needs a window or a frame_length")
    lengths = node.shape(2) if node.has(2) else []
    lengths += [_size(node, "frame_length", 3)] if node.has(3) else []
    length, window = node.extents.common(lengths), node.widened(node[2]) if node.has(2) else None
    framed = spectra.frames(node, _signal(node, 3), length, _size(node, "frame_step", 1), window)
    bins = node.extents.simplify(length // 2 + 1) if node.get("onesided", 1) else length
    return node.cast(spectra.fourier(node, framed, length, bins), node.dtype())


@converts("DFT")
def _transform(node: Node) -> Any:
    rank, simplify = len(node.shape()), node.extents.simplify
    axis = node.axis(node.fixed("axis", 2, [-2 if node.opset >= 20 else 1])[0])
    is_inverse, is_half = node.get("inverse", 0), node.get("onesided", 0)
    order = [*(d for d in range(rank - 1) if d != axis), axis, rank - 1]
    x, given = node(op.permute_dims(_signal(node, rank), order)), node.shape()[axis]
    length = simplify(2 * (given - 1)) if is_inverse and is_half else given
    length = _size(node, "dft_length", 1) if node.has(1) else length
    half = simplify(length // 2 + 1)
    used = simplify(
        tirx.min(expression(given), expression(half if is_inverse and is_half else length))
    )
    x = x if node.extents.equal(used, given) else part(node, x, rank - 2, 0, used)
    if is_inverse and is_half:
        y = node(op.expand_dims(spectra.real_signal(node, x, length), -1))
    else:
        y = spectra.fourier(node, x, length, half if is_half else length, 1 if is_inverse else -1)
    if is_inverse:
        y = node.compute(dims(y), lambda at, y, n: y(*at) / n[0].astype(y.dtype), y, [length])
    return node.cast(op.permute_dims(y, [order.index(d) for d in range(rank)]), node.dtype())


@converts("RandomNormal RandomNormalLike RandomUniform RandomUniformLike")
def _random(node: Node) -> Any:
    is_like = node.name.endswith("like")
    shape = node.shape() if is_like else list(node.get("shape"))
    is_typed = "dtype" in node.attributes or not is_like
    dtype = checked_type(node.get("dtype", onnx.TensorProto.FLOAT)) if is_typed else node.dtype()
    if "float" not in dtype:
        raise SchedlibError(f"it gives floats, not {dtype}")
    node.get("seed")  # The caller's decides.
    seed = node.importer.next_seed(node)
    if "normal" in node.name:
        start, scale, draw = node.get("mean", 0.0), node.get("scale", 1.0), noise.normal
    else:
        start, draw = node.get("low", 0.0), noise.uniform
        scale = node.get("high", 1.0) - start
    return draw(node, seed, shape, dtype) * node.number(scale, dtype) + node.number(start, dtype)
