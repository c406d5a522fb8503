"""TVM's own first steps of a build, which turn blocks into plain loops."""

from tvm import ir, s_tir, tirx

from schedlib.analysis.edits import rewrite
from schedlib.analysis.ir import find, op_name, static

_HIDDEN = "schedlib.guard"


def to_plain_loops(
    func: tirx.PrimFunc, compact: bool = True, on_gpu: bool = False
) -> tirx.PrimFunc:
    """`compact` also moves each buffer to where it is used, and cuts it to that part's size.

    `on_gpu` leaves each kernel with one variable for each of its thread indices.
    """
    passes = s_tir.transform
    steps = [passes.LowerInitBlock(), *[passes.PlanAndUpdateBufferAllocationLocation()] * compact]
    steps += [passes.ConvertBlocksToOpaque(), *[passes.LiftThreadBinding()] * on_gpu]
    func = run_passes(func, *steps)
    steps = [*[passes.UnifyThreadBinding()] * on_gpu, passes.LowerMatchBuffer()]
    return run_passes(_compacted(func) if compact else func, *steps, passes.LowerOpaqueBlock())


def _compacted(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """TVM cannot bound a tile that a symbolic edge may cut, so it is shown whole tiles."""
    if all(static(loop.extent) is not None for loop in find(func.body, tirx.For)):
        return run_passes(func, s_tir.transform.CompactBufferAllocation())

    def hide(realize: s_tir.SBlockRealize) -> s_tir.SBlockRealize:
        if static(realize.predicate) is not None:
            return realize
        hidden = tirx.call_pure_extern("bool", _HIDDEN, realize.predicate)
        return s_tir.SBlockRealize(realize.iter_values, hidden, realize.block)

    def show(call: ir.Call) -> ir.Expr:
        is_hidden = op_name(call) == "call_pure_extern" and call.args[0].value == _HIDDEN
        return call.args[1] if is_hidden else call

    func = func.with_body(rewrite(func.body, s_tir.SBlockRealize, hide))
    func = run_passes(func, s_tir.transform.CompactBufferAllocation(is_strict=False))
    return func.with_body(rewrite(func.body, ir.Call, show))


def run_passes(func: tirx.PrimFunc, *passes: ir.transform.Pass) -> tirx.PrimFunc:
    mod = ir.IRModule({"main": func})
    for step in passes:
        mod = step(mod)
    return mod["main"]
