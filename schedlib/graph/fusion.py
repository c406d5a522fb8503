"""Telling TVM's fusion what our schedules can run as one kernel."""

from tvm import ir, relax, tirx

from schedlib.analysis.ir import is_scheduled, prim_funcs, variables
from schedlib.analysis.reductions import is_contraction
from schedlib.analysis.stages import Stage, stages_if_any
from schedlib.base import marks
from schedlib.graph.ordering import casts_first

# Relax's OpPatternKind.
_INJECTIVE, _TAKES_EPILOGUE = 2, 4
_MISMATCHES = ("Inconsistent buffers", "Parameter expression")


def fuse(mod: ir.IRModule) -> ir.IRModule:
    """TVM fails where two functions spell one extent differently, as `1 + n` and `n + 1`."""
    try:
        return _fused(mod)
    except RuntimeError as error:
        if not any(words in str(error) for words in _MISMATCHES):
            raise
    mod = mod.clone()
    for name, func in prim_funcs(mod).items():
        extents = [n for p in func.params if tirx.is_buffer_var(p) for n in p.ty.shape]
        if not all(isinstance(extent, ir.Var | tirx.IntImm) for extent in extents):
            mod[mod.get_global_var(name)] = func.with_attr("op_pattern", marks.OPAQUE_PATTERN)
    return _fused(mod)


def _fused(mod: ir.IRModule) -> ir.IRModule:
    mod = mod.clone()
    for name, func in prim_funcs(mod).items():
        if "op_pattern" not in func.attrs and (pattern := _pattern(func)) is not None:
            mod[mod.get_global_var(name)] = func.with_attr("op_pattern", pattern)
    for step in (
        relax.transform.AnnotateTIROpPattern(),
        relax.transform.FuseOps(),
        relax.transform.FuseTIR(),
        relax.transform.DeadCodeElimination(),
    ):
        mod = step(mod)
    return casts_first(mod)


def _pattern(func: tirx.PrimFunc) -> int | None:
    """None leaves the choice to TVM."""
    if is_scheduled(func) or _takes_a_lone_size(func):
        return marks.OPAQUE_PATTERN
    reductions = [stage for stage in stages_if_any(func) if stage.is_reduction]
    if any(map(is_contraction, reductions)):
        return _TAKES_EPILOGUE
    # TVM ends a kernel at each reduction, which cuts a layer norm into four. Rows need no cut.
    if reductions and all(map(_reduces_rows, reductions)) and _keeps_rank(func):
        return _INJECTIVE
    return None


def _takes_a_lone_size(func: tirx.PrimFunc) -> bool:
    """One that is in none of its shapes. `FuseTIR` would declare it twice, and fail."""
    buffers = [*filter(tirx.is_buffer_var, func.params)]
    return bool(set(func.params) - {*buffers} - variables([b.ty.shape for b in buffers]))


def _reduces_rows(stage: Stage) -> bool:
    if len(stage.reduced) != 1 or not stage.spatial:
        return False
    return any(r.is_plain and r.stride(stage.reduced[0]) == 1 for r in stage.reads)


def _keeps_rank(func: tirx.PrimFunc) -> bool:
    buffers = [param for param in func.params if tirx.is_buffer_var(param)]
    return len(buffers[0].ty.shape) == len(buffers[-1].ty.shape)
