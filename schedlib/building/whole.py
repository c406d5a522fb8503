"""`tvm.compile`, with what each kind of target needs around it."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext

import tvm
from tvm import ir, s_tir, tirx
from tvm.target import Target

from schedlib.analysis.ir import find, is_scheduled, prim_funcs
from schedlib.target.nvrtc import compiling_for
from schedlib.target.resolve import is_cpu

# On finished loops these change nothing that LLVM would not, and take a third of the time.
_DONE_BY_FINISHING = ("s_tir.CompactBufferAllocation", "tirx.RemoveNoOp")


def build_module(mod: ir.IRModule, target: Target, vector_math: bool) -> tvm.runtime.Executable:
    if target.kind.name == "cuda":
        with compiling_for(target, keep_subnormals=not vector_math):
            return tvm.compile(mod, target)
    is_alone = is_cpu(target) and len(functions := prim_funcs(mod)) == len(mod.functions)
    with passes_for(functions.values()) if is_alone else nullcontext():
        return tvm.compile(mod, target)


def passes_for(
    functions: Iterable[tirx.PrimFunc], checks_arguments: bool = True
) -> AbstractContextManager[object]:
    """For a CPU's build of those alone."""
    is_lowered = all(is_scheduled(f) and len(find(f.body, s_tir.SBlock)) <= 1 for f in functions)
    config = {} if checks_arguments else {"tirx.disable_assert": True}
    return without_passes(*(_DONE_BY_FINISHING if is_lowered else ()), **config)


def without_passes(*names: str, **config: bool) -> AbstractContextManager[object]:
    if is_watched():
        return nullcontext()
    outer = ir.transform.PassContext.current()
    skipped, settings = [*outer.disabled_pass, *names], {**outer.config, **config}
    return ir.transform.PassContext(
        outer.opt_level, [*outer.required_pass], skipped, config=settings
    )


def is_watched() -> bool:
    """An instrument wants to see every pass run."""
    return bool(ir.transform.PassContext.current().instruments)
