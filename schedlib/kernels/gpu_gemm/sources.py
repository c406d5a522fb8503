"""How an operand lies in memory, which decides how many elements a thread can fetch at once."""

from dataclasses import dataclass

from tvm import ir, tirx

from schedlib.analysis.contraction import Contraction
from schedlib.analysis.edits import constant_like, substitute
from schedlib.analysis.effects import guarded_load
from schedlib.analysis.ir import analyzer_for, flat_offset, static, variables
from schedlib.analysis.stages import Access, Axis, Stage
from schedlib.schedules.program import Program
from schedlib.target.gpu import COPY_BYTES


@dataclass(frozen=True)
class Source:
    operand: Access
    side: int  # 0 for A, and 1 for B
    prologue: Stage | None  # A convolution's padding, or the like, is computed during the fetch.
    is_copy: bool  # Each element is one load, or zero.
    along_depth: bool  # Neighbours in memory are along the depth, and not along rows or columns.
    run: int  # Aligned runs of this many are neighbours, and are all loaded or all zero.


def sources_of(program: Program, gemm: Contraction) -> list[Source]:
    """In the order of the block's reads."""
    operands = {read.buffer: read for read in gemm.stage.reads}
    return [_source(program, gemm, operands[region.source]) for region in gemm.stage.block.reads]


def _source(program: Program, gemm: Contraction, operand: Access) -> Source:
    stage, side = gemm.stage, int(operand not in gemm.strips)
    value = tirx.BufferLoad(operand.buffer, operand.indices)
    prologue = program.prologue(stage, operand)
    prologue = None if prologue is None or prologue.is_costly else prologue
    copy = guarded_load(_through(prologue, operand) if prologue else value)
    axes = {True: stage.reduced[-1], False: gemm.fused[1 + side][-1]}
    runs = {way: _run(stage, axis, *(copy or ([], value))) for way, axis in axes.items()}
    along_depth = max(runs, key=lambda way: (runs[way], way == gemm.is_depth_contiguous(operand)))
    return Source(operand, side, prologue, copy is not None, along_depth, runs[along_depth])


def _through(prologue: Stage, operand: Access) -> ir.Expr:
    """The value that a prologue gives an operand."""
    (write,) = prologue.writes
    values = {v.var: constant_like(v.var, 0) for v in prologue.block.iter_vars}
    for axis in prologue.spatial:
        values[axis.var] = operand.indices[write.dimensions(axis)[0]].astype(axis.var.ty.dtype)
    return substitute(prologue.block.body.value, values)


def _run(stage: Stage, axis: Axis, conditions: list[ir.Expr], load: ir.TensorLoad) -> int:
    buffer = load.source.ty
    if buffer.strides or static(buffer.elem_offset) != 0 or buffer.data_alignment % COPY_BYTES:
        return 1

    def has_runs_of(length: int) -> bool:
        start, lane = (ir.Var(name, axis.var.ty) for name in ("start", "lane"))
        analyzer = analyzer_for(stage.block)
        analyzer.bind(start, ir.Range(constant_like(start, axis.size // length)))
        analyzer.bind(lane, ir.Range(constant_like(lane, length)))
        at = {axis.var: start * length + lane}
        first, *guards = (
            analyzer.simplify(substitute(x, at), 3) for x in (flat_offset(load) - lane, *conditions)
        )
        steps = analyzer.modular_set(first)
        is_aligned = steps.coeff % length == 0 and steps.base % length == 0
        return is_aligned and lane not in variables([first, *guards])

    lengths = [n for n in (16, 8, 4, 2) if axis.is_static and axis.size % n == 0]
    return next(filter(has_runs_of, lengths), 1)
