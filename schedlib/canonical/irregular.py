"""A function that scans, scatters or loops by its data, as a list of stages all the same.

Each such nest goes into a block that says only which buffers it reads and writes. TVM can then
schedule the stages around it, and a rule can write its loops anew.
"""

from typing import TypeAlias

from tvm import ir, s_tir, tirx

from schedlib.analysis.dependence import is_irregular
from schedlib.analysis.edits import in_root_block, region_at, sequence, substitute, with_parts
from schedlib.analysis.ir import find, is_empty, statements, static, variables
from schedlib.analysis.loops import serial_nest
from schedlib.analysis.nests import opaque_block, read_nest, written
from schedlib.analysis.stages import read_stage
from schedlib.base import marks
from schedlib.base.errors import DoesNotFit
from schedlib.canonical.computes import Compute, read_compute, write_nest
from schedlib.canonical.extents import has_mixed_widths, in_int64, wide_buffers

Part: TypeAlias = Compute | tirx.Stmt


def with_irregular_stages(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Raises `DoesNotFit` if it has no such nest, or has anything that cannot be analyzed."""
    nests, scratch = _top_level(func.body)
    parts = [_read(group) for group in _grouped(nests)]
    others = [part for part in parts if not isinstance(part, Compute)]
    irregular = [read_nest(part, func) for part in others]
    # Plain loops with blocks are here only because their author has arranged them.
    has_blocks = any(block.iter_vars for block in find(others, s_tir.SBlock))
    if not others or (has_blocks and not any(map(is_irregular, irregular))):
        raise DoesNotFit("none of its loops depends on data or on an earlier step")
    params = list(func.params)
    if len(irregular) < len(parts) and has_mixed_widths(func.with_body(in_root_block(func.body))):
        wide = wide_buffers([*params, *scratch])
        parts = [
            in_int64(p, wide) if isinstance(p, Compute) else substitute(p, wide) for p in parts
        ]
        params, scratch = ([wide.get(b, b) for b in buffers] for buffers in (params, scratch))
    stages = []
    for i, part in enumerate(parts):
        if isinstance(part, Compute):
            stages.append(write_nest(part, f"{part.name}_{i}"))
        else:
            stage = opaque_block(part, {*params, *scratch}, f"irregular_{i}", {marks.IRREGULAR: 1})
            stages += _provable(stage.block) if i + 1 < len(parts) else [stage]
    body = in_root_block(sequence(stages), scratch)
    return tirx.PrimFunc(params, body, func.ret_type, func.attrs)


def _provable(block: s_tir.SBlock) -> list[tirx.Stmt]:
    """TVM believes that a symbolic extent is all written only if it sees a loop over it.

    So an empty nest follows for each such output, and is said to write it.
    """
    fixed = [r for r in block.writes if None not in map(static, r.source.ty.shape)]
    stages = [s_tir.SBlockRealize([], True, with_parts(block, writes=fixed))]
    for buffer in (region.source for region in block.writes if region not in fixed):
        loops = {ir.Var("i", extent.ty): ir.Range(extent) for extent in buffer.ty.shape}
        axes = [
            tirx.IterVar(span, ir.Var("v", i.ty), tirx.IterVar.DataPar) for i, span in loops.items()
        ]
        writes, name = (
            [region_at(buffer, [v.var for v in axes])],
            f"{block.name_hint}_{len(stages)}",
        )
        empty = s_tir.SBlock(axes, [], writes, name, sequence([]), annotations={marks.STAND_IN: 1})
        stages.append(serial_nest(loops, s_tir.SBlockRealize([*loops], True, empty)))
    return stages


def _top_level(body: tirx.Stmt) -> tuple[list[tirx.Stmt], list[ir.Var]]:
    """(its nests, the buffers that they share)"""
    scratch = []
    if isinstance(body, s_tir.SBlockRealize) and static(body.predicate) == 1:
        block = body.block
        if not (block.iter_vars or block.match_buffers or block.init is not None):
            scratch, body = [*block.alloc_buffers], block.body
    steps = [step for step in statements(body) if not is_empty(step)]
    if any(isinstance(step, tirx.Bind) for step in steps):
        return [sequence(steps)], scratch
    scratch += [step.buffer for step in steps if isinstance(step, tirx.AllocBuffer)]
    return [step for step in steps if not isinstance(step, tirx.AllocBuffer)], scratch


def _grouped(nests: list[tirx.Stmt]) -> list[list[tirx.Stmt]]:
    """A nest joins all since the first that touched what it writes."""
    groups: list[list[tirx.Stmt]] = []
    for nest in nests:
        touching = (i for i, group in enumerate(groups) if variables(group) & written(nest))
        first = next(touching, len(groups))
        groups[first:] = [[*(earlier for group in groups[first:] for earlier in group), nest]]
    return groups


def _read(group: list[tirx.Stmt]) -> Part:
    if len(group) > 1:
        return sequence(group)
    try:
        compute = read_compute(group[0])
        stage = read_stage(write_nest(compute, compute.name))
    except DoesNotFit:
        return group[0]
    resumes = compute.reduced and compute.inits.keys() != compute.values.keys()
    return group[0] if resumes or stage.inputs & stage.outputs else compute
