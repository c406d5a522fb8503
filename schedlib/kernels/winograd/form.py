"""A 3×3 convolution as matrix products of transformed tiles. `transforms.py` has the formulas."""

import math
from functools import partial

from tvm import tirx

from schedlib.analysis.affine import Affine
from schedlib.analysis.edits import constant_like, with_stage
from schedlib.analysis.ir import ceil_div, static
from schedlib.analysis.reductions import product_types
from schedlib.analysis.stages import Stage, read_stages
from schedlib.canonical import respell
from schedlib.graph.form import Context, Form, Level, Rewrite, convertible
from schedlib.kernels.winograd.match import Winograd, fits_in_blocks, in_tiles
from schedlib.kernels.winograd.transforms import LARGE, SMALL, Transform
from schedlib.target.cpu import FLOAT_BYTES, Cpu, cpu_of

_MARGIN = 0.9
_OF_PEAK = 0.75  # what a register tile reaches in a model
_TRANSFORM_CYCLES = 5  # for each vector of V or M, while they stay in L2


def _rewrite(transform: Transform, func: tirx.PrimFunc, context: Context) -> Rewrite | None:
    """For a float32 convolution whose weights are constant. The result takes them transformed."""
    fixed, cpu = convertible(func, context.constants), cpu_of(context.target)
    for position, stage in enumerate(read_stages(func)):
        if product_types(stage) != ("float32",) * 3 or len(stage.reads) != 2:
            continue
        image, weights, output = buffers = [a.buffer for a in stage.reads + stage.writes]
        if weights not in fixed or not _is_plain_3x3(stage):
            continue
        ins, shape = int(image.ty.shape[3]), [*map(int, output.ty.shape)]
        sizes = [
            constant_like(image.ty.shape[0], n) for n in transform.weights_shape(ins, shape[3])
        ]
        if shape[3] % transform.columns == 0:
            inner = in_tiles(image.ty.shape, sizes, output.ty.shape)
            tiled = with_stage(func, position, inner, buffers)
            if transform is LARGE:  # Stage by stage, it is slower than what it replaces.
                spelled = respell(tiled)
                Winograd.of(read_stages(spelled), set(spelled.params))
            pays = _pays(transform, ins, shape, cpu)
            return Rewrite(tiled, pays, {fixed[weights]: transform.weights})
    return None


WINOGRAD = Form("Winograd", "Winograd's form", Level.FUNCTION, partial(_rewrite, SMALL), "conv")
WINOGRAD_4 = Form(
    "Winograd 4",
    "Winograd's form with 4×4 tiles",
    Level.FUNCTION,
    partial(_rewrite, LARGE),
    "conv",
    precisions=("high", "bfloat16"),
    roughness=32,
)


def cycles_by_vectors(stage: Stage, cpu: Cpu) -> float:
    """For one core, of a float32 product in the best of these forms or in none."""
    direct = stage.guessed_iterations / (cpu.chip.fma_ports * cpu.lanes())
    if len(stage.reads) != 2 or not _is_plain_3x3(stage):
        return direct / _OF_PEAK
    ins, shape = stage.reduced[-1].size, [*map(int, stage.writes[0].buffer.ty.shape)]
    return min(direct, *(_cycles(each, ins, shape, cpu) for each in (SMALL, LARGE))) / _OF_PEAK


def _pays(transform: Transform, ins: int, shape: list[int], cpu: Cpu) -> bool:
    rivals = [_cycles(other, ins, shape, cpu) for other in (None, SMALL) if other is not transform]
    return _cycles(transform, ins, shape, cpu) < _MARGIN * min(rivals)


def _cycles(transform: Transform | None, ins: int, shape: list[int], cpu: Cpu) -> float:
    """Fewer multiplies must repay larger weights, and two more passes. None is the direct sum."""
    chip, (*pixels, outs) = cpu.chip, shape
    memory = chip.memory_bandwidth * min(chip.cores_to_fill_memory / cpu.cores, 1)

    def products(rows: int, matrices: int) -> float:
        """Weights are prefetched, so the slower of arithmetic and memory sets the pace."""
        arithmetic = rows / (chip.fma_ports * cpu.lanes())
        return matrices * ins * outs * max(arithmetic, FLOAT_BYTES / memory)

    if transform is None:
        return products(math.prod(pixels), 9)
    tiles = transform.count_tiles(shape)
    transformed = transform.places * tiles * (ins + outs) * FLOAT_BYTES
    is_cached = transformed <= chip.l3_bytes / 2
    passes = 2 * transformed / (chip.cache_bandwidth if is_cached else memory)
    if transform is LARGE or fits_in_blocks(shape, ins, cpu):
        vectors = transform.places * tiles * (ceil_div(ins, cpu.lanes()) + outs / cpu.lanes())
        passes = _TRANSFORM_CYCLES * (
            vectors if transform is LARGE else transformed / cpu.vector_bytes
        )
    return products(tiles, transform.places) + passes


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
