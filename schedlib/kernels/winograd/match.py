"""How Winograd's form is spelled in stages, and recognizing a function that is so spelled."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tvm_ffi
from tvm import ir, te, tirx

from schedlib.analysis.edits import rewrite, substitute
from schedlib.analysis.effects import has_hidden_accesses, may_trap
from schedlib.analysis.elements import Elements
from schedlib.analysis.ir import ceil_div, dtype_of, find, same, static
from schedlib.analysis.stages import Stage, read_stages
from schedlib.base.errors import DoesNotFit
from schedlib.kernels.winograd.transforms import SMALL, TRANSFORMS, Transform
from schedlib.target.cpu import FLOAT_BYTES, Cpu

FEWEST_TILES = 18  # in a block, to repay reading all the weights for it


@dataclass(frozen=True)
class Winograd:
    """A whole function: the three stages, with only elementwise ones before and after."""

    transform: Transform
    shape: list[int]  # of the output, channels last
    ins: int
    place: list[ir.Var]  # in the padded image or in the output
    pixel: ir.Expr  # of the padded image
    weights: ir.Var  # transformed
    sum: ir.Var
    output: tirx.BufferStore
    panel: int = 0  # channels that lie side by side, if the weights have been packed

    @classmethod
    def of(cls, stages: Sequence[Stage], params: set[ir.Var]) -> "Winograd":
        products = [position for position, stage in enumerate(stages) if stage.is_reduction]
        own = list(stages[products[0] - 1 : products[0] + 2]) if products else []
        outputs = [buffer for stage in stages for buffer in stage.outputs & params]
        if not len(products) == len(outputs) == 1 or len(own) != 3 or not _is_spelled_so(own):
            raise DoesNotFit("it is not one convolution in Winograd's form")
        image, weights = own[0].reads[0].buffer, own[1].reads[1].buffer
        sums, elements = own[2].writes[0].buffer, Elements([s for s in stages if s not in own])
        pixel_at = [elements.index("i", extent) for extent in image.ty.shape]
        place = [elements.index("i", extent) for extent in sums.ty.shape]
        at = [i * 0 if static(n) == 1 else i for i, n in zip(place, sums.ty.shape, strict=True)]
        if not same(outputs[0].ty.shape, sums.ty.shape) or weights not in params:
            raise DoesNotFit("its epilogue moves its results")
        pixel = elements.value(tirx.BufferLoad(image, pixel_at))
        result, name = elements.value(tirx.BufferLoad(outputs[0], at)), ir.Var("sum", "float32")
        inner = {buffer for stage in own for buffer in stage.outputs}
        for load in find(result, ir.TensorLoad):
            if load.source in inner and not same(load, tirx.BufferLoad(sums, at)):
                raise DoesNotFit("its epilogue moves its results")
        if may_trap([pixel, result]) or has_hidden_accesses([pixel, result]):
            raise DoesNotFit("a vector cannot evaluate its prologue or its epilogue")
        result = rewrite(result, ir.TensorLoad, lambda x: name if x.source in inner else x)
        pixel = substitute(pixel, dict(zip(pixel_at, place, strict=True)))
        shape, store = [int(n) for n in sums.ty.shape], tirx.BufferStore(outputs[0], result, at)
        transform = TRANSFORMS[int(weights.ty.shape[0])]
        return cls(transform, shape, int(image.ty.shape[3]), place, pixel, weights, name, store)

    @property
    def tiles(self) -> int:
        return self.transform.count_tiles(self.shape)

    def weight(self, a: Any, b: Any, k: Any, first: Any, offset: Any = 0) -> ir.TensorLoad:
        """Of the channel `first + offset`, where `first` begins a register tile."""
        if self.panel:
            return self.weights[first // self.panel, a, b, k, offset]
        return self.weights[self.transform.weight_at(a, b, k, first + offset)]


def weights_fit_in_l2(transform: Transform, ins: int, outs: int, cpu: Cpu) -> bool:
    return transform.places * ins * outs * FLOAT_BYTES <= cpu.chip.l2_bytes


def fits_in_blocks(shape: list[int], ins: int, cpu: Cpu) -> bool:
    """Every block reads all the weights. Large ones are better shared out among the threads."""
    outs, tiles = shape[3], SMALL.count_tiles(shape)
    is_small = weights_fit_in_l2(SMALL, ins, outs, cpu)
    # For many threads, two more parallel loops would cost more than a short pass over few weights.
    is_tiny = cpu.cores > 2 and weights_fit_in_l2(SMALL, ins, 4 * outs, cpu)
    fewest = FEWEST_TILES // 2 if is_tiny else FEWEST_TILES
    return is_small and outs % cpu.lanes() == 0 and tiles >= fewest * cpu.cores


def _is_spelled_so(stages: list[Stage]) -> bool:
    if not stages[0].reads or len(stages[1].reads) != 2:
        return False
    buffers = [stages[0].reads[0].buffer, stages[1].reads[1].buffer, stages[2].writes[0].buffer]
    shapes = [list(buffer.ty.shape) for buffer in buffers]
    is_plain = all(None not in map(static, shape) for shape in shapes)
    is_plain = is_plain and len(shapes[0]) == len(shapes[2]) == 4 <= len(shapes[1])
    if not is_plain or {*map(dtype_of, buffers)} != {"float32"}:
        return False
    transform = TRANSFORMS.get(int(shapes[1][0]))
    sizes = int(shapes[0][3]), int(shapes[2][3])
    if not transform or [*map(int, shapes[1])] != transform.weights_shape(*sizes):
        return False
    wanted = read_stages(in_tiles(*shapes))
    bodies = ([stage.block.body for stage in each] for each in (stages, wanted))
    return bool(tvm_ffi.structural_equal(*bodies, map_free_vars=True))


def in_tiles(*shapes: Sequence[ir.Expr]) -> tirx.PrimFunc:
    """From the shapes of the padded image, the transformed weights and the output."""
    image, u = (te.placeholder(shape, "float32") for shape in shapes[:2])
    return te.create_prim_func([image, u, _convolve(image, u, shapes[2])])


def _convolve(image: te.Tensor, u: te.Tensor, shape: Sequence[ir.Expr]) -> te.Tensor:
    (_, height, width, outs), side, ins = shape, u.shape[0], image.shape[3]
    transform = TRANSFORMS[int(side)]
    size = transform.tile
    down, across = ceil_div(height, size), ceil_div(width, size)
    tiles = shape[0] * down * across

    def v_at(t: ir.Expr, a: ir.Expr, b: ir.Expr, c: ir.Expr) -> ir.Expr:
        n, top, left = t // (down * across), t // across % down * size, t % across * size

        def d(i: ir.Expr, j: ir.Expr) -> ir.Expr:
            # What lies past an edge counts only in outputs that do not exist.
            return image[n, te.min(top + i, height + 1), te.min(left + j, width + 1), c]

        return transform.v_at(a, lambda i: transform.v_at(b, lambda j: d(i, j)))

    def m_at(t: ir.Expr, a: ir.Expr, b: ir.Expr, o: ir.Expr) -> ir.Expr:
        return te.sum(v[t, a, b, k] * u[transform.weight_at(a, b, k, o)], k)

    def y_at(n: ir.Expr, h: ir.Expr, w: ir.Expr, o: ir.Expr) -> ir.Expr:
        t = (n * down + h // size) * across + w // size
        return transform.y_at(h % size, lambda a: transform.y_at(w % size, lambda b: m[t, a, b, o]))

    k = te.reduce_axis((0, ins), "k")
    v = te.compute((tiles, side, side, ins), v_at, "winograd_v")
    m = te.compute((tiles, side, side, outs), m_at, "winograd_m")
    return te.compute(shape, y_at, "winograd_y")
