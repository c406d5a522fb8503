"""What no trace can carry. The same for applying, measuring and loading, and never a choice.

A scheduled function is already right without this step. With it, edge tiles stay vectorized,
reductions use vector lanes, transposes happen in registers, and `exp` is not a call per lane.
"""

from tvm import ir, s_tir, tirx
from tvm.target import Target

from schedlib import marks
from schedlib.analysis.ir import find
from schedlib.finishing.accumulators import hold_in_registers
from schedlib.finishing.dots import use_dot_products
from schedlib.finishing.lanes import spread_over_lanes
from schedlib.finishing.prefetch import prefetch_panels
from schedlib.finishing.stack import move_to_stack
from schedlib.finishing.strides import shuffle_strided_loads
from schedlib.finishing.sums import chain_products
from schedlib.finishing.tails import peel_tails
from schedlib.finishing.transposes import transpose_in_registers
from schedlib.finishing.vector_math import inline_math
from schedlib.target import Cpu, cpu_of, is_cpu


def finish(
    func: tirx.PrimFunc, target: Target, vector_math: bool = True, portable: bool = False
) -> tirx.PrimFunc:
    """`portable` is for a function that may be built for a lesser CPU than `target`."""
    func = func.with_body(chain_products(func.body))
    if is_cpu(target):
        if any(_is_marked(loop) for loop in find(func.body, tirx.For)):
            func = _finish_loops(func, cpu_of(target), portable)
        if vector_math:
            func = func.with_body(inline_math(func.body))
    else:
        # For a GPU, `tvm.compile` fuses a module again, and can crash on a scheduled function.
        func = func.with_attr("op_pattern", marks.OPAQUE_PATTERN)
    return func.with_attr({"tirx.is_scheduled": True, "tirx.noalias": True})


def _is_marked(loop: tirx.For) -> bool:
    return marks.TILE in loop.annotations or marks.LANES in loop.annotations


def _finish_loops(func: tirx.PrimFunc, cpu: Cpu, portable: bool) -> tirx.PrimFunc:
    # TVM's own first steps of a build: they leave plain loops, and buffers of their final size.
    body = _run(
        func,
        s_tir.transform.LowerInitBlock(),
        s_tir.transform.PlanAndUpdateBufferAllocationLocation(),
        s_tir.transform.ConvertBlocksToOpaque(),
        s_tir.transform.CompactBufferAllocation(),
        s_tir.transform.LowerMatchBuffer(),
        s_tir.transform.LowerOpaqueBlock(),
        s_tir.transform.StmtSimplify(),
    ).body
    body = hold_in_registers(body)
    body = prefetch_panels(body, {func.params[int(i)] for i in func.attrs.get(marks.PACKED, [])})
    body = spread_over_lanes(peel_tails(body))
    body = use_dot_products(transpose_in_registers(body), cpu.lanes(4), portable)
    body = shuffle_strided_loads(body)
    body = _run(func.with_body(body), s_tir.transform.ConvertSSA()).body
    body = move_to_stack(body)
    root = s_tir.SBlock([], [], [], "root", body)  # Relax's analyses expect one.
    return func.with_body(s_tir.SBlockRealize([], True, root))


def _run(func: tirx.PrimFunc, *passes: ir.transform.Pass) -> tirx.PrimFunc:
    mod = ir.IRModule({"main": func})
    for step in passes:
        mod = step(mod)
    return mod["main"]
