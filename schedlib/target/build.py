"""`tvm.compile`, with what each kind of target needs around it."""

import tvm
from tvm import ir
from tvm.target import Target

from schedlib.target.nvrtc import compiling_for


def build_module(mod: ir.IRModule, target: Target, vector_math: bool) -> tvm.runtime.Executable:
    if target.kind.name != "cuda":
        return tvm.compile(mod, target)
    with compiling_for(target, keep_subnormals=not vector_math):
        return tvm.compile(mod, target)
