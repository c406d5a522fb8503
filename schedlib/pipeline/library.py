"""Building a finished module into a library that is safe to serve."""

import tvm
from tvm import ir, relax
from tvm.target import Target

from schedlib.analysis.edits import rewrite
from schedlib.base.options import Options
from schedlib.base.terminal import without_idle_warnings
from schedlib.building.modules import build_in_parts, builds_in_parts
from schedlib.graph.rewriter import is_constant
from schedlib.pipeline.alignment import with_unaligned_inputs
from schedlib.pipeline.manifest import with_manifest
from schedlib.pipeline.modules import is_model
from schedlib.pipeline.saving import as_library
from schedlib.pipeline.saving.lookups import without_weights
from schedlib.pipeline.trust import trusted_functions
from schedlib.target.cpu import cpu_of
from schedlib.target.resolve import is_cpu


def build_library(
    mod: ir.IRModule, original: ir.IRModule, options: Options
) -> tvm.runtime.Executable:
    unaligned: list[int] = []
    if is_model(mod) and builds_in_parts(mod, options.target):
        mod, unaligned = with_unaligned_inputs(mod)
    mod = _without_empty_constants(with_manifest(mod, original, options.target, unaligned))
    trusted = trusted_functions(mod)
    mod, weights = without_weights(mod) if _maps_weights(mod, options.target) else (mod, [])
    with without_idle_warnings():
        built = build_in_parts(mod, options.target, options.vector_math, trusted)
    return as_library(built, weights, options.target)


def _maps_weights(mod: ir.IRModule, target: Target) -> bool:
    """It takes a CPU, ELF files, and a library whose functions are found by their symbols."""
    is_linux = is_cpu(target) and cpu_of(target).is_linux
    return is_linux and mod.get_attr("system_lib_prefix") is None


def _without_empty_constants(mod: ir.IRModule) -> ir.IRModule:
    """TVM cannot load a library that holds one."""

    def computed(value: ir.GenericConst) -> ir.Expr:
        is_empty = is_constant(value) and 0 in tuple(value.value.shape)
        return relax.op.zeros(value.ty.shape, value.ty.dtype) if is_empty else value

    for name, func in list(mod.functions_items()):
        if isinstance(func, relax.Function):
            changed = rewrite(func, ir.GenericConst, computed)
            if not changed.same_as(func):
                (mod := mod.clone())[name] = changed
                legalize = relax.transform.LegalizeOps(skip_ops=["relax.reshape"])
                mod = legalize(relax.transform.Normalize()(mod))
    return mod
