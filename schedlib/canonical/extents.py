"""Extents that TVM's primitives trip over: those of zero, and int32 beside int64."""

from dataclasses import replace

from tvm import ir, tirx

from schedlib.analysis.edits import rewrite, substitute
from schedlib.analysis.effects import COMPARISONS
from schedlib.analysis.ir import dtype_of, find, static
from schedlib.analysis.polynomials import widened
from schedlib.base.errors import DoesNotFit
from schedlib.canonical.computes import Compute, Loops


def without_empty_loops(computes: list[Compute]) -> list[Compute]:
    """No element is no work, and a reduction over nothing is its initial value."""

    def is_empty(loops: Loops) -> bool:
        return any(static(extent) is not None and extent.value <= 0 for extent in loops.values())

    busy = [compute for compute in computes if not is_empty(compute.spatial)]
    kept = [Compute(c.name, c.spatial, c.inits) if is_empty(c.reduced) else c for c in busy]
    return [compute for compute in kept if compute.values]


def has_mixed_widths(func: tirx.PrimFunc) -> bool:
    buffers = [p for p in [*func.params, *func.body.block.alloc_buffers] if tirx.is_buffer_var(p)]
    extents = [extent for buffer in buffers for extent in buffer.ty.shape]
    extents += [loop.loop_var for loop in find(func.body, tirx.For)]
    return len(set(map(dtype_of, extents))) > 1


def with_one_width(
    params: list[ir.Var], computes: list[Compute]
) -> tuple[list[ir.Var], list[Compute]]:
    """Every shape, loop and index in int64. An index that is used as a value keeps its type."""
    used = [*params, *(b for c in computes for b in (*c.values, *(x.source for x in c.loads)))]
    buffers = wide_buffers(used)
    return [buffers.get(param, param) for param in params], [in_int64(c, buffers) for c in computes]


def wide_buffers(used: list[ir.Var]) -> dict[ir.Var, ir.Var]:
    return {buffer: _wide_buffer(buffer) for buffer in used if tirx.is_buffer_var(buffer)}


def in_int64(compute: Compute, buffers: dict[ir.Var, ir.Var]) -> Compute:
    def widen(node: ir.Expr) -> ir.Expr:
        if isinstance(node, ir.TensorLoad):
            return tirx.BufferLoad(buffers[node.source], [*map(widened, node.indices)])
        is_about_indices = dtype_of(node.a) == "int32" and not find(node, ir.TensorLoad)
        return type(node)(widened(node.a), widened(node.b)) if is_about_indices else node

    wide = {var: ir.Var(var.name, "int64") for var in compute.spatial | compute.reduced}
    as_before = {old: new.astype(dtype_of(old)) for old, new in wide.items()}
    compute = compute.mapped(lambda x: substitute(x, as_before))
    compute = compute.mapped(lambda x: rewrite(x, (ir.TensorLoad, *COMPARISONS), widen))
    return replace(
        compute,
        spatial={wide[var]: widened(extent) for var, extent in compute.spatial.items()},
        reduced={wide[var]: widened(extent) for var, extent in compute.reduced.items()},
        values={buffers[buffer]: value for buffer, value in compute.values.items()},
        inits={buffers[buffer]: value for buffer, value in compute.inits.items()},
    )


def _wide_buffer(buffer: ir.Var) -> ir.Var:
    if buffer.ty.strides:
        raise DoesNotFit("it mixes int32 and int64 extents in a buffer with strides of its own")
    shape = [*map(widened, buffer.ty.shape)]
    offset = None if static(buffer.ty.elem_offset) == 0 else buffer.ty.elem_offset
    return tirx.decl_buffer(
        shape, dtype_of(buffer), buffer.name, elem_offset=offset, scope=buffer.scope()
    )
