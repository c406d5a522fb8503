"""TVM schedules nothing unless it can prove that each stage writes all that later ones read.

It cannot for a slice of a symbolic extent. Such a stage is said to read the whole buffer instead.
"""

from tvm import ir, s_tir, tirx

from schedlib.analysis.edits import rewrite, with_parts
from schedlib.analysis.ir import find, static
from schedlib.base import ffi


def uncovered_blocks(func: tirx.PrimFunc) -> set[s_tir.SBlock]:
    blocks = find(func.body.block.body, s_tir.SBlock)
    if len(blocks) < 2:
        return set()
    state = s_tir.ScheduleState(func)
    return {block for block in blocks if not ffi.is_covered(state, block)}


def with_provable_cover(func: tirx.PrimFunc) -> tirx.PrimFunc:
    uncovered = uncovered_blocks(func)
    written = {region.source for b in find(func.body, s_tir.SBlock) for region in b.writes}

    def widened(read: ir.TensorRegion) -> ir.TensorRegion:
        is_plain = all(isinstance(r.min, ir.Var) or static(r.min) == 0 for r in read.region)
        if is_plain or read.source not in written:
            return read
        return tirx.BufferRegion(read.source, [*map(ir.Range, read.source.ty.shape)])

    def cover(block: s_tir.SBlock) -> s_tir.SBlock:
        reads = [*map(widened, block.reads)]
        return with_parts(block, reads=reads) if block in uncovered else block

    return func.with_body(rewrite(func.body, s_tir.SBlock, cover)) if uncovered else func
