"""Whether a function can be run on made-up inputs, and roughly what that costs."""

import math

from tvm import s_tir, tirx

from schedlib.analysis.ir import find, static
from schedlib.analysis.stages import nominal, obstacle_to_scheduling


def obstacle_to_tuning(func: tirx.PrimFunc) -> str | None:
    if not all(map(tirx.is_buffer_var, func.params)):
        return "it has a scalar parameter"
    extents = [static(extent) for param in func.params for extent in param.ty.shape]
    if None in extents:
        return "it has a symbolic shape"
    if 0 in extents or any(static(loop.extent) == 0 for loop in find(func.body, tirx.For)):
        return "it has a zero extent"
    return obstacle_to_scheduling(func)


def rough_cost(func: tirx.PrimFunc) -> int:
    blocks = find(func.body, s_tir.SBlock)
    return sum(math.prod(nominal(v.dom.extent) for v in block.iter_vars) for block in blocks)
