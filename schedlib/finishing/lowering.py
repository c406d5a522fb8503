"""TVM's own first steps of a build, which turn blocks into plain loops."""

from functools import reduce

from tvm import ir, s_tir, sym, tirx

from schedlib.analysis.edits import rewrite, substitute
from schedlib.analysis.ir import chained_by, dtype_of, find, op_name, static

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
    return func.with_body(_with_short_extents(rewrite(func.body, ir.Call, show)))


def _with_short_extents(body: tirx.Stmt) -> tirx.Stmt:
    """An extent is the greatest of one term for each access, and TVM's proofs about it take time
    that doubles with each term. Of those that differ by a number, one is enough.
    """
    analyzer = sym.Analyzer()

    def pruned(greatest: tirx.Max) -> ir.Expr:
        kept: list[ir.Expr] = []
        for term in chained_by(tirx.Max, greatest):
            leads = [static(analyzer.simplify(term - other)) for other in kept]
            if all(lead is None or lead > 0 for lead in leads):
                kept = [x for x, lead in zip(kept, leads, strict=True) if lead is None] + [term]
        return reduce(tirx.Max, kept)

    shorter = {}
    buffers = [buffer for block in find(body, s_tir.SBlock) for buffer in block.alloc_buffers]
    for buffer in buffers + [allocation.buffer for allocation in find(body, tirx.AllocBuffer)]:
        shape = [rewrite(extent, tirx.Max, pruned) for extent in buffer.ty.shape]
        if len(find(shape, tirx.Max)) < len(find(buffer.ty.shape, tirx.Max)):
            dtype, scope = dtype_of(buffer), buffer.scope()
            shorter[buffer] = tirx.decl_buffer(shape, dtype, buffer.name, scope=scope)
    return substitute(body, shorter)


def run_passes(func: tirx.PrimFunc, *passes: ir.transform.Pass) -> tirx.PrimFunc:
    mod = ir.IRModule({"main": func})
    for step in passes:
        mod = step(mod)
    return mod["main"]
