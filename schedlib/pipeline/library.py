"""Building a finished module into a library that is safe to serve."""

import tvm
from tvm import ir, relax

from schedlib.analysis.edits import rewrite
from schedlib.base.options import Options
from schedlib.base.terminal import without_idle_warnings
from schedlib.graph.rewriter import is_constant
from schedlib.pipeline.manifest import with_manifest
from schedlib.target.build import build_module


def build_library(
    mod: ir.IRModule, original: ir.IRModule, options: Options
) -> tvm.runtime.Executable:
    mod = _without_empty_constants(with_manifest(mod, original, options.target))
    with without_idle_warnings():
        return build_module(mod, options.target, options.vector_math)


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
                mod = relax.transform.Normalize()(mod)
    return mod
