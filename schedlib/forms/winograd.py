"""Winograd's F(2×2, 3×3): a 3×3 convolution as 16 matrix products, with 4/9 of the multiplies.

Along one axis, four inputs d and three weights g give two outputs y:

    v = (d₀ − d₂,  d₁ + d₂,            d₁ − d₂,            d₁ − d₃)
    u = (g₀,       (g₀ + g₁ + g₂) / 2, (g₁ − g₀ − g₂) / 2, g₂)
    m = Σ v·u over the channels
    y = (m₀ + m₁ + m₂,  m₁ − m₂ − m₃)

No output touches an input outside its own window, and no constant is larger than 1, so this is as
accurate as the direct sum. Larger tiles save more multiplies, and have neither property.
"""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np
from tvm import ir, te, tirx
from tvm.target import Target

from schedlib.analysis.affine import Affine
from schedlib.analysis.edits import with_stage
from schedlib.analysis.ir import find, static
from schedlib.analysis.reductions import product_types
from schedlib.analysis.stages import Access, Stage, read_stages
from schedlib.base.errors import DoesNotFit
from schedlib.forms.form import Form, Rewrite
from schedlib.target.cpu import Cpu, cpu_of
from schedlib.target.resolve import is_cpu

_WEIGHTS_TO_U = np.array([[2, 0, 0], [1, 1, 1], [-1, 1, -1], [0, 0, 2]]) / 2
_FLOAT_BYTES = 4
_MARGIN = 0.9


@dataclass(frozen=True)
class Convolution:
    """output[n, h, w, o] += image[n, h + r, w + s, c] · weights[r, s, c, o], in float32."""

    func: tirx.PrimFunc
    position: int  # among the function's stages
    image: ir.Var
    weights: ir.Var
    output: ir.Var


def _rewrite(func: tirx.PrimFunc, constants: Collection[int], target: Target) -> Rewrite | None:
    if not is_cpu(target) or not (conv := _find_convolution(func, constants)):
        return None
    position = [conv.weights.same_as(param) for param in func.params].index(True)
    return Rewrite(_in_tiles(conv), _pays(conv, cpu_of(target)), {position: _transform_weights})


WINOGRAD = Form("Winograd", "Winograd's form", "conv", _rewrite)


def _pays(conv: Convolution, cpu: Cpu) -> bool:
    """Whether the fewer multiplies repay the larger weights, and two more passes over memory."""
    chip, ins = cpu.chip, int(conv.image.ty.shape[3])
    *pixels, outs = map(int, conv.output.ty.shape)
    memory = chip.memory_bandwidth * min(chip.cores_to_fill_memory / cpu.cores, 1)

    def products(rows: int, matrices: int) -> float:
        """Weights are prefetched, so the slower of arithmetic and memory sets the pace."""
        arithmetic = rows / (chip.fma_ports * cpu.lanes(_FLOAT_BYTES))
        return matrices * ins * outs * max(arithmetic, _FLOAT_BYTES / memory)

    tiles = pixels[0] * ((pixels[1] + 1) // 2) * ((pixels[2] + 1) // 2)
    transformed = 16 * tiles * (ins + outs) * _FLOAT_BYTES
    is_cached = transformed <= chip.l3_bytes / 2
    passes = 2 * transformed / (chip.cache_bandwidth if is_cached else memory)
    return products(tiles, 16) + passes < _MARGIN * products(math.prod(pixels), 9)


def _find_convolution(func: tirx.PrimFunc, constants: Collection[int]) -> Convolution | None:
    """A function's 3×3 channels-last convolution of stride 1, if its weights are constant."""
    try:
        stages = read_stages(func)
    except DoesNotFit:
        return None
    loads = [load.source for load in find(func.body, ir.TensorLoad)]
    fixed = {p for i in constants if sum(map((p := func.params[i]).same_as, loads)) == 1}
    for position, stage in enumerate(stages):
        if product_types(stage) == ("float32",) * 3 and len(stage.reads) == 2:
            (image, weights), (output,) = stage.reads, stage.writes
            if weights.buffer in fixed and _is_plain_3x3(stage, image, weights, output):
                return Convolution(func, position, image.buffer, weights.buffer, output.buffer)
    return None


def _transform_weights(weights: np.ndarray) -> np.ndarray:
    """[3, 3, in, out] to [4, 4, in, out]."""
    u = np.kron(_WEIGHTS_TO_U, _WEIGHTS_TO_U) @ weights.reshape(9, -1)
    return u.astype(weights.dtype).reshape(4, 4, *weights.shape[2:])


def _in_tiles(conv: Convolution) -> tirx.PrimFunc:
    """The same function, taking transformed weights."""
    image = te.placeholder(conv.image.ty.shape, "float32")
    u = te.placeholder([tirx.const(4, image.shape[0].ty.dtype)] * 2 + [*conv.weights.ty.shape[2:]])
    inner = te.create_prim_func([image, u, _convolve(image, u, conv)])
    return with_stage(conv.func, conv.position, inner, [conv.image, conv.weights, conv.output])


def _convolve(image: te.Tensor, u: te.Tensor, conv: Convolution) -> te.Tensor:
    _, height, width, outs = shape = conv.output.ty.shape
    down, across, ins = (height + 1) // 2, (width + 1) // 2, image.shape[3]
    tiles, four = shape[0] * down * across, u.shape[0]

    def v_at(t: ir.Expr, a: ir.Expr, b: ir.Expr, c: ir.Expr) -> ir.Expr:
        n, top, left = t // (down * across), t // across % down * 2, t % across * 2

        def d(i: ir.Expr, j: ir.Expr) -> ir.Expr:
            # Past an odd edge, d₃ feeds only an output that does not exist.
            return image[n, te.min(top + i, height + 1), te.min(left + j, width + 1), c]

        return _to_v(a, lambda i: _to_v(b, lambda j: d(i, j)))

    def y_at(n: ir.Expr, h: ir.Expr, w: ir.Expr, o: ir.Expr) -> ir.Expr:
        t = (n * down + h // 2) * across + w // 2
        return _to_y(h % 2, lambda a: _to_y(w % 2, lambda b: m[t, a, b, o]))

    k = te.reduce_axis((0, ins), "k")
    v = te.compute((tiles, four, four, ins), v_at, "winograd_v")
    m = te.compute(
        (tiles, four, four, outs),
        lambda t, a, b, o: te.sum(v[t, a, b, k] * u[a, b, k, o], k),
        "winograd_m",
    )
    return te.compute(shape, y_at, "winograd_y")


def _to_v(i: ir.Expr, d: Callable[[ir.Expr], ir.Expr]) -> ir.Expr:
    return d(te.min(i, 1)) + _sign(i == 1) * d(te.max(i, 2))


def _to_y(i: ir.Expr, m: Callable[[ir.Expr], ir.Expr]) -> ir.Expr:
    return m(i) + _sign(i == 0) * (m(i + 1) + m(i + 2))


def _sign(is_positive: ir.Expr) -> ir.Expr:
    return tirx.Select(is_positive, tirx.const(1, "float32"), tirx.const(-1, "float32"))


def _is_plain_3x3(stage: Stage, image: Access, weights: Access, output: Access) -> bool:
    shapes = [[static(n) for n in access.buffer.ty.shape] for access in (image, weights, output)]
    if any(len(shape) != 4 or None in shape for shape in shapes):
        return False
    if not weights.is_plain or not all(axis.is_static for axis in stage.axes):
        return False
    (n, h, w, o), (r, s, c, weights_o) = output.indices, weights.indices
    sizes = {axis.var: axis.size for axis in stage.axes}
    covered = [[sizes.get(index, 1) for index in access.indices] for access in (weights, output)]
    if covered != shapes[1:] or shapes[1][:2] != [3, 3] or not o.same_as(weights_o):
        return False
    batch, height, width, _ = covered[1]
    return (
        {axis.var for axis in stage.reduced} == {r, s, c}
        and shapes[0] == [batch, height + 2, width + 2, shapes[1][2]]
        and [*map(Affine.of, image.indices)] == [*map(Affine.of, (n, h + r, w + s, c))]
    )
