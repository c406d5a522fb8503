"""Winograd's F(2×2, 3×3): a 3×3 convolution as 16 matrix products, with 4/9 of the multiplies.

`match.py` has the formulas.

No output touches an input outside its own window, and no constant is larger than 1, so this is as
accurate as the direct sum. Larger tiles save more multiplies, and have neither property.
"""

import math

import numpy as np
from tvm import ir, tirx

from schedlib.analysis.affine import Affine
from schedlib.analysis.edits import constant_like, with_stage
from schedlib.analysis.ir import static
from schedlib.analysis.reductions import product_types
from schedlib.analysis.stages import Stage, read_stages
from schedlib.graph.form import Context, Form, Level, Rewrite, convertible
from schedlib.kernels.winograd.match import count_tiles, fits_in_blocks, in_tiles
from schedlib.target.cpu import FLOAT_BYTES, Cpu, cpu_of

_WEIGHTS_TO_U = np.array([[2, 0, 0], [1, 1, 1], [-1, 1, -1], [0, 0, 2]]) / 2
_MARGIN = 0.9
_TRANSFORM_CYCLES = 5  # for each vector of V or M, while they stay in L2


def _rewrite(func: tirx.PrimFunc, context: Context) -> Rewrite | None:
    """For a float32 convolution whose weights are constant. The result takes them transformed."""
    fixed = convertible(func, context.constants)
    for position, stage in enumerate(read_stages(func)):
        if product_types(stage) != ("float32",) * 3 or len(stage.reads) != 2:
            continue
        image, weights, output = buffers = [a.buffer for a in stage.reads + stage.writes]
        if weights in fixed and _is_plain_3x3(stage):
            four = constant_like(image.ty.shape[0], 4)
            inner = in_tiles(image.ty.shape, [four, four, *weights.ty.shape[2:]], output.ty.shape)
            tiled = with_stage(func, position, inner, buffers)
            pays = _pays(image, output, cpu_of(context.target))
            return Rewrite(tiled, pays, {fixed[weights]: _transform_weights})
    return None


WINOGRAD = Form("Winograd", "Winograd's form", Level.FUNCTION, _rewrite, "conv")


def _pays(image: ir.Var, output: ir.Var, cpu: Cpu) -> bool:
    """Whether the fewer multiplies repay the larger weights, and two more passes over memory."""
    chip, ins = cpu.chip, int(image.ty.shape[3])
    *pixels, outs = map(int, output.ty.shape)
    memory = chip.memory_bandwidth * min(chip.cores_to_fill_memory / cpu.cores, 1)

    def products(rows: int, matrices: int) -> float:
        """Weights are prefetched, so the slower of arithmetic and memory sets the pace."""
        arithmetic = rows / (chip.fma_ports * cpu.lanes())
        return matrices * ins * outs * max(arithmetic, FLOAT_BYTES / memory)

    tiles = count_tiles(pixels)
    transformed = 16 * tiles * (ins + outs) * FLOAT_BYTES
    is_cached = transformed <= chip.l3_bytes / 2
    passes = 2 * transformed / (chip.cache_bandwidth if is_cached else memory)
    if fits_in_blocks([*pixels, outs], ins, cpu):
        passes = _TRANSFORM_CYCLES * transformed / cpu.vector_bytes
    return products(tiles, 16) + passes < _MARGIN * products(math.prod(pixels), 9)


def _transform_weights(weights: np.ndarray) -> np.ndarray:
    """[3, 3, in, out] to [4, 4, in, out]."""
    u = np.kron(_WEIGHTS_TO_U, _WEIGHTS_TO_U) @ weights.reshape(9, -1)
    return u.astype(weights.dtype).reshape(4, 4, *weights.shape[2:])


def _is_plain_3x3(stage: Stage) -> bool:
    """output[n, h, w, o] += image[n, h + r, w + s, c] · weights[r, s, c, o]"""
    (image, weights), (output,) = stage.reads, stage.writes
    shapes = [[static(n) for n in access.buffer.ty.shape] for access in (image, weights, output)]
    if any(len(shape) != 4 or None in shape for shape in shapes):
        return False
    if not weights.is_plain or not stage.is_static:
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
