"""Spelling a function in the one way that the built-in schedules read: as a list of stages.

No traced primitive can take a loop nest apart or name a shared term, so this comes before the
trace. A function that is already spelled so comes back as the same object.

Work dirs store the canonical function, so what this emits is part of their format.
"""

from tvm import tirx

from schedlib.analysis.ir import statements
from schedlib.analysis.stages import obstacle_to_scheduling, read_stages
from schedlib.base.errors import DoesNotFit
from schedlib.canonical.computes import read_compute, write_function
from schedlib.canonical.cover import uncovered_blocks, with_provable_cover
from schedlib.canonical.extents import has_mixed_widths, with_one_width, without_empty_loops
from schedlib.canonical.irregular import with_irregular_stages
from schedlib.canonical.merging import merge_elementwise
from schedlib.canonical.terms import repeats_a_call
from schedlib.canonical.versions import check_earlier_reads, write_once

# Each of TVM's primitives takes time in proportion to the whole function.
_MAX_STAGES = 64


def canonical(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """`func` itself if it needs no respelling, or has none."""
    try:
        return respell(func)
    except DoesNotFit:
        return func


def respell(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """The same, but raises `DoesNotFit` with the reason if it has none."""
    if _is_canonical(func):
        return func
    try:
        return _as_computes(func)
    except DoesNotFit as reason:
        try:
            return with_provable_cover(with_irregular_stages(func))
        except DoesNotFit:
            raise reason from None


def _as_computes(func: tirx.PrimFunc) -> tirx.PrimFunc:
    if obstacle := obstacle_to_scheduling(func):
        raise DoesNotFit(obstacle)
    params = list(func.params)
    computes = [read_compute(nest) for nest in statements(func.body.block.body)]
    if has_mixed_widths(func):
        params, computes = with_one_width(params, computes)
    computes = merge_elementwise(write_once(without_empty_loops(computes), params), set(params))
    check_earlier_reads(computes, params)
    result = write_function(func, params, computes)
    read_stages(result)
    return with_provable_cover(result)


def _is_canonical(func: tirx.PrimFunc) -> bool:
    try:
        stages = read_stages(func, irregular=True)
    except DoesNotFit:
        return False
    if any(stage.is_irregular for stage in stages):
        return True
    is_long = len(stages) > _MAX_STAGES
    if is_long or has_mixed_widths(func) or any(map(repeats_a_call, stages)):
        return False
    return not uncovered_blocks(func)
