"""Giving a reduction its initial value even if it has no steps.

TVM stores that value in the first step, so a sum of nothing would leave its output as it was.
"""

from functools import reduce

from tvm import s_tir, tirx

from schedlib.analysis.edits import rewrite, sequence, substitute, with_parts
from schedlib.analysis.ir import find, perfect_nest, static, variables
from schedlib.analysis.loops import with_body


def start_empty_sums(func: tirx.PrimFunc) -> tirx.PrimFunc:
    if not any(map(_may_be_empty, find(func.body, s_tir.SBlock))):
        return func
    return func.with_body(rewrite(func.body, tirx.For, _started, outermost_first=True))


def _may_be_empty(block: s_tir.SBlock) -> bool:
    extents = [v.dom.extent for v in block.iter_vars if v.iter_type == v.CommReduce]
    return block.init is not None and any((static(extent) or 0) < 1 for extent in extents)


def _started(outermost: tirx.For) -> tirx.Stmt:
    """If this is a block's first reduction loop, its `init` moves ahead of it."""
    loops, realize = perfect_nest(outermost)
    if not isinstance(realize, s_tir.SBlockRealize) or not _may_be_empty(block := realize.block):
        return outermost
    pairs = list(zip(block.iter_vars, realize.iter_values, strict=True))
    summed = variables([value for v, value in pairs if v.iter_type == v.CommReduce])
    # Threads that share a reduction already start apart from its steps.
    is_shared = any(f.thread_binding is not None for f in loops if f.loop_var in summed)
    if outermost.loop_var not in summed or is_shared or variables(realize.predicate) & summed:
        return outermost

    spatial = [(v, value) for v, value in pairs if v.iter_type != v.CommReduce]
    names = {v.var: tirx.Var(v.var.name, v.var.ty) for v, _ in spatial}
    iter_vars = [tirx.IterVar(v.dom, names[v.var], v.iter_type) for v, _ in spatial]
    writes, init = substitute(block.writes, names), substitute(block.init, names)
    reads = [substitute(r, names) for r in block.reads if r.source in variables(block.init)]
    start = s_tir.SBlock(iter_vars, reads, writes, f"{block.name_hint}_init", init)
    start = s_tir.SBlockRealize([value for _, value in spatial], realize.predicate, start)
    for loop in reversed([loop for loop in loops if loop.loop_var not in summed]):
        counter = tirx.Var(loop.loop_var.name, loop.loop_var.ty)
        start = substitute(with_body(loop, start), {loop.loop_var: counter})

    steps = with_parts(block, reads=[*block.reads, *block.writes], init=None)
    steps = s_tir.SBlockRealize(realize.iter_values, realize.predicate, steps)
    return sequence([start, reduce(lambda body, f: with_body(f, body), reversed(loops), steps)])
