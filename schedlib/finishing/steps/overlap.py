"""Arguments that may share memory. A schedule moves loads past stores, so it must not see those."""

from functools import reduce
from itertools import combinations

from tvm import ir, s_tir, tirx

from schedlib.analysis.edits import in_root_block, sequence, substitute, with_parts
from schedlib.analysis.ir import bytes_of, dtype_of, find, written_parameters
from schedlib.analysis.loops import only_if
from schedlib.base import marks
from schedlib.finishing.mends.gpu.threads import copy_kernel

_ANY_VALUE = 15  # TVM's kTVMFFIAnyUnionValue


def may_overlap(func: tirx.PrimFunc) -> bool:
    return not func.attrs.get("tirx.noalias", False) and bool(_pairs(func))


def unless_overlapping(
    scheduled: tirx.PrimFunc, original: tirx.PrimFunc, safe: tirx.PrimFunc
) -> tirx.PrimFunc:
    """Each call checks its arguments, and runs `safe` if an output overlaps any other."""
    fresh = s_tir.renew_defs(safe)
    names = zip(_defined_by(fresh.params), _defined_by(original.params), strict=True)
    buffers = [param for param in original.params if tirx.is_buffer_var(param)]
    # TVM's build refuses to reinterpret a pointer as an integer, but it can store one as such.
    slots = tirx.tvm_stack_alloca("tvm_ffi_any", len(buffers))
    steps, spans = [tirx.Bind(table := ir.Var("addresses", slots.ty), slots)], {}
    for slot, buffer in enumerate(buffers):
        steps.append(tirx.Evaluate(tirx.tvm_struct_set(table, slot, _ANY_VALUE, buffer.data)))
        spans[buffer] = _span(buffer, tirx.tvm_struct_get(table, slot, _ANY_VALUE, "int64"))
    pairs = [(spans[a], spans[b]) for a, b in _pairs(original)]
    overlaps = [tirx.And(a[0] < b[1], b[0] < a[1]) for a, b in pairs]
    overlap = reduce(tirx.Or, overlaps)
    steps.append(only_if(overlap, substitute(fresh.body, dict(names))))
    steps.append(only_if(tirx.Not(overlap), scheduled.body))
    return scheduled.with_body(in_root_block(sequence(steps)))


def on_copies(scheduled: tirx.PrimFunc, original: tirx.PrimFunc) -> tirx.PrimFunc:
    """A GPU's function, on copies of its inputs that are made first."""
    written = written_parameters(original)
    unwritten = [param for i, param in enumerate(original.params) if i not in written]
    inputs = [*filter(tirx.is_buffer_var, unwritten)]
    copies = {p: tirx.decl_buffer(p.ty.shape, dtype_of(p), f"{p.name}_copy") for p in inputs}
    steps = [*map(tirx.AllocBuffer, copies.values()), *map(copy_kernel, copies, copies.values())]
    steps.append(substitute(scheduled.body, copies))
    return scheduled.with_body(in_root_block(sequence(steps)))


def read_earlier_in_place(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """The canonical function's second names for parameters become those parameters again."""
    root = func.body.block
    positions = {buffer: marks.earlier_position(buffer.scope()) for buffer in root.alloc_buffers}
    earlier = {b: func.params[at] for b, at in positions.items() if at is not None}
    if not earlier:
        return func
    scratch = [buffer for buffer in root.alloc_buffers if buffer not in earlier]
    root = with_parts(root, body=substitute(root.body, earlier), alloc_buffers=scratch)
    return func.with_body(s_tir.SBlockRealize([], True, root))


def _pairs(func: tirx.PrimFunc) -> list[tuple[ir.Var, ir.Var]]:
    written = {func.params[position] for position in written_parameters(func)}
    buffers = [param for param in func.params if tirx.is_buffer_var(param)]
    return [(a, b) for a, b in combinations(buffers, 2) if a in written or b in written]


def _span(buffer: ir.Var, address: ir.Expr) -> tuple[ir.Expr, ir.Expr]:
    """The address of its first byte, and of the one past its last."""
    shape, strides = ([n.astype("int64") for n in x] for x in (buffer.ty.shape, buffer.ty.strides))
    first = buffer.ty.elem_offset.astype("int64")
    if strides:
        reaches = [(n - 1) * stride for n, stride in zip(shape, strides, strict=True)]
        end = first + sum(tirx.max(reach, 0) for reach in reaches) + 1
        first = first + sum(tirx.min(reach, 0) for reach in reaches)
    else:
        end = first + reduce(tirx.Mul, shape, tirx.const(1, "int64"))
    size = bytes_of(dtype_of(buffer))
    return address + first * size, address + end * size


def _defined_by(params: list[ir.Var]) -> list[ir.Var]:
    """The parameters, and the symbols in their shapes."""
    buffers = [param.ty for param in params if tirx.is_buffer_var(param)]
    return [*params, *find([[b.shape, b.strides, b.elem_offset] for b in buffers], ir.Var)]
