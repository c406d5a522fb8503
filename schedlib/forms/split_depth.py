"""A long sum of too few results for the threads, as partial sums that are then added up."""

import math
from functools import partial
from typing import Any

import numpy as np
from tvm import ir, te, tirx

from schedlib.analysis.contraction import Contraction
from schedlib.analysis.edits import constant_like, rewrite, substitute, with_stage
from schedlib.analysis.ir import ceil_div, dtype_of, find, static
from schedlib.analysis.reductions import is_contraction, sums_from_zero
from schedlib.analysis.stages import Axis, Stage, guessed_volume, read_stages
from schedlib.graph.form import Context, Form, Level, Rewrite, convertible
from schedlib.target.cpu import FLOAT_BYTES, Cpu, cpu_of

_ROWS_IN_A_TILE = 4
_SHORTEST_PART = 128  # steps, beside which adding up the parts costs little


def _rewrite(func: tirx.PrimFunc, context: Context) -> Rewrite | None:
    fixed, stages = convertible(func, context.constants), read_stages(func)
    sums = [stage for stage in stages if stage.is_reduction]
    if len(sums) != 1 or not _can_split(stage := sums[0]):
        return None
    depth = max(stage.reduced, key=lambda axis: axis.size)
    if (parts := _parts(stage, depth, cpu_of(context.target))) == 1:
        return None
    # A constant gets an axis for the parts, so that it can still be packed.
    cut = {
        read.buffer: place
        for read in stage.reads
        if read.buffer in fixed and (place := read.plain_dimension(depth)) is not None
        if static(read.buffer.ty.shape[place]) == depth.size
    }
    inputs = [*dict.fromkeys(read.buffer for read in stage.reads)]
    inner = _in_parts(stage, depth, parts, inputs, cut)
    converters = {fixed[b]: partial(_with_parts, axis=d, parts=parts) for b, d in cut.items()}
    changed = with_stage(func, stages.index(stage), inner, [*inputs, stage.writes[0].buffer])
    return Rewrite(changed, True, converters)


SPLIT_PRODUCT = Form("split product", "partial sums", Level.FUNCTION, _rewrite, "dense")
SPLIT_SUM = Form("split sum", "partial sums", Level.FUNCTION, _rewrite, "reduction")


def _can_split(stage: Stage) -> bool:
    is_plain = sums_from_zero(stage) and not stage.conditioned_axes and bool(stage.reduced)
    if not (is_plain and stage.is_static) or find([r.indices for r in stage.reads], ir.TensorLoad):
        return False
    return all(access.dtype in ("float32", "float64") for access in stage.reads + stage.writes)


def _parts(stage: Stage, depth: Axis, cpu: Cpu) -> int:
    """Enough for every thread to have a tile, while each is worth waking a thread for."""
    view, lanes = Contraction.of(stage), cpu.lanes()
    rows = guessed_volume(view.batch + view.outer_rows) * ceil_div(view.rows, _ROWS_IN_A_TILE)
    is_along_depth = all(operand.stride(stage.reduced[-1]) == 1 for operand in view.operands)
    tiles = rows * ceil_div(
        view.columns, lanes if is_contraction(stage) or not is_along_depth else 1
    )
    cycles = max(
        stage.guessed_iterations / lanes / cpu.chip.fma_ports,
        max(guessed_volume(read.axes) for read in stage.reads)
        * FLOAT_BYTES
        / cpu.chip.cache_bandwidth,
    )
    most = min(
        cpu.cores // tiles, depth.size // _SHORTEST_PART, math.floor(cycles / cpu.chip.wake_cycles)
    )
    return next(n for n in range(max(most, 1), 0, -1) if depth.size % n == 0)


def _with_parts(weights: np.ndarray, axis: int, parts: int) -> np.ndarray:
    return weights.reshape(*weights.shape[:axis], parts, -1, *weights.shape[axis + 1 :])


def _in_parts(
    stage: Stage, depth: Axis, parts: int, inputs: list[ir.Var], cut: dict[ir.Var, int]
) -> tirx.PrimFunc:
    store, shape = stage.block.body, list(stage.writes[0].buffer.ty.shape)
    count, length = (constant_like(depth.var, n) for n in (parts, depth.size // parts))

    def placeholder(buffer: ir.Var) -> te.Tensor:
        extents = list(buffer.ty.shape)
        if buffer in cut:
            extents[cut[buffer] : cut[buffer] + 1] = count, length
        return te.placeholder(extents, dtype_of(buffer))

    def partial_sum(part: Any, *at: Any) -> ir.Expr:
        summed = [axis for axis in stage.axes if axis.is_reduction]
        steps = {a.var: te.reduce_axis((0, length if a is depth else a.extent)) for a in summed}
        place = {v.var: constant_like(v.var, 0) for v in stage.block.iter_vars}
        place |= {i: own for i, own in zip(store.indices, at, strict=True) if i in place}
        place |= {var: step.var for var, step in steps.items()}
        place[depth.var] += part * length

        def loaded(load: ir.TensorLoad) -> ir.Expr:
            indices = list(load.indices)
            if load.source in cut:
                indices[cut[load.source] : cut[load.source] + 1] = part, steps[depth.var].var
            return tensors[load.source](*indices)

        term = substitute(rewrite(store.value.b, ir.TensorLoad, loaded), place)
        return te.sum(term, [*steps.values()])

    tensors = {buffer: placeholder(buffer) for buffer in inputs}
    partials = te.compute([count, *shape], lambda *at: partial_sum(*at), "partial_sums")
    part = te.reduce_axis((0, count), "part")
    total = te.compute(shape, lambda *at: te.sum(partials(part, *at), part), "total")
    return te.create_prim_func([*tensors.values(), total])
