"""Whether a function can be run at all, and on made-up inputs, and roughly what that costs."""

import math
from typing import Any

from tvm import ir, s_tir, tirx

from schedlib.analysis.effects import has_hidden_accesses
from schedlib.analysis.ir import bytes_of, dtype_of, find, static, variables
from schedlib.analysis.stages import guess, obstacle_to_scheduling
from schedlib.base.errors import SchedlibError

_ADDRESSABLE_BYTES = 2**47


def obstacle_to_tuning(func: tirx.PrimFunc, on_gpu: bool) -> str | None:
    if on_gpu and symbols_of(func):  # Its index maps name the symbols, and TVM's JSON cannot.
        return "it has a symbolic shape, which a GPU's trace cannot store"
    buffers = [*filter(tirx.is_buffer_var, func.params)]
    if set(func.params) - {*buffers, *symbols_of(func)}:
        return "it has a scalar parameter"
    extents = [static(extent) for param in buffers for extent in param.ty.shape]
    if 0 in extents or any(static(loop.extent) == 0 for loop in find(func.body, tirx.For)):
        return "it has a zero extent"
    return obstacle_to_running(func) or obstacle_to_scheduling(func)


def obstacle_to_running(func: tirx.PrimFunc) -> str | None:
    for param in func.params:
        if tirx.is_buffer_var(param):
            if param.ty.strides or static(param.ty.elem_offset):  # An open offset may be 0.
                return "it takes an array with strides or an offset of its own"
        elif not isinstance(param.ty, ir.PrimType):
            return "it takes a raw pointer"
    return None


def symbols_of(func: tirx.PrimFunc) -> list[ir.Var]:
    """The variables in its parameters' shapes, and the integer parameters that bound its loops."""
    shapes = [param.ty.shape for param in func.params if tirx.is_buffer_var(param)]
    bounds = variables([loop.extent for loop in find(func.body, tirx.For)])
    counts = [param for param in func.params if param in bounds and not tirx.is_buffer_var(param)]
    return list(dict.fromkeys([*find(shapes, ir.Var), *counts]))


def check_shapes(name: str, func: tirx.PrimFunc) -> None:
    """No machine could call a function with such a buffer, and TVM's sums would overflow."""
    for buffer in buffers_of(func):
        sizes = [size for extent in buffer.ty.shape if (size := static(extent)) is not None]
        if min(sizes, default=0) < 0:
            raise SchedlibError(f"{buffer.name} in {name} has a negative extent: {sizes}.")
        if math.prod(sizes) * bytes_of(dtype_of(buffer)) > _ADDRESSABLE_BYTES:
            raise SchedlibError(f"{buffer.name} in {name} is too large for any memory: {sizes}.")


def buffers_of(func: tirx.PrimFunc) -> list[ir.Var]:
    scratch = [buffer for block in find(func.body, s_tir.SBlock) for buffer in block.alloc_buffers]
    scratch += [allocation.buffer for allocation in find(func.body, tirx.AllocBuffer)]
    return [*filter(tirx.is_buffer_var, func.params), *scratch]


def does_real_work(func: tirx.PrimFunc) -> bool:
    """Whether it repeats anything, or has another function do so."""
    repeats = any(static(loop.extent) not in (0, 1) for loop in find(func.body, tirx.For))
    return repeats or bool(find(func.body, tirx.While)) or has_hidden_accesses(func.body)


def work_follows_data(func: tirx.PrimFunc) -> bool:
    """Whether the values in its arrays decide how long a loop is, or whether one runs at all."""
    from_data: set[ir.Var] = set()

    def is_data(value: Any) -> bool:
        return bool(find(value, ir.TensorLoad) or variables(value) & from_data)

    for binding in find(func.body, tirx.Bind):
        from_data |= {binding.var} if is_data(binding.value) else set()
    deciding = [loop.extent for loop in find(func.body, tirx.For)]
    deciding += [loop.condition for loop in find(func.body, tirx.While)]
    deciding += [b.condition for b in find(func.body, tirx.IfThenElse) if find(b, tirx.For)]
    return is_data(deciding)


def rough_cost(func: tirx.PrimFunc) -> int:
    blocks = find(func.body, s_tir.SBlock)
    return sum(math.prod(guess(v.dom.extent) for v in block.iter_vars) for block in blocks)
