"""What a GPU's threads need: reductions that they share, empty grids, and plain copies."""

from tvm import ir, s_tir, tirx

from schedlib.analysis.edits import rewrite
from schedlib.analysis.ir import find, static, variables
from schedlib.analysis.loops import only_if
from schedlib.finishing.lowering import run_passes

_COPY_THREADS = 256


def lower_shared_reductions(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """TVM shares among threads only the reducers that it knows, so before any step rewrites one."""
    threads = {f.loop_var for f in find(func.body, tirx.For) if f.thread_binding is not None}
    for realize in find(func.body, s_tir.SBlockRealize):
        pairs = zip(realize.block.iter_vars, realize.iter_values, strict=True)
        if threads & variables([value for v, value in pairs if v.iter_type == v.CommReduce]):
            return run_passes(func, s_tir.transform.LowerCrossThreadReduction())
    return func


def skip_empty_grids(body: tirx.Stmt) -> tirx.Stmt:
    """CUDA takes a launch of no blocks for an error."""

    def guard(loop: tirx.For) -> tirx.Stmt:
        is_grid = loop.thread_binding is not None and loop.thread_binding.thread_tag == "blockIdx.x"
        is_open = is_grid and static(loop.extent) is None
        return only_if(loop.extent > 0, loop) if is_open else loop

    return rewrite(body, tirx.For, guard)


def copy_kernel(source: ir.Var, destination: ir.Var) -> tirx.Stmt:
    block, thread = ir.Var("block", "int64"), ir.Var("thread", "int64")
    place, total = block * _COPY_THREADS + thread, tirx.const(1, "int64")
    indices: list[ir.Expr] = []
    for extent in reversed(source.ty.shape):
        indices.insert(0, place // total % tirx.max(extent.astype("int64"), 1))
        total = total * tirx.max(extent.astype("int64"), 1)
    is_inside = tirx.all(place < total, *(extent > 0 for extent in source.ty.shape))
    copy = tirx.BufferStore(destination, tirx.BufferLoad(source, indices), indices)
    body = tirx.IfThenElse(is_inside, copy, None)
    for var, extent, tag in (
        (thread, tirx.const(_COPY_THREADS, "int64"), "threadIdx.x"),
        (block, tirx.ceildiv(total, _COPY_THREADS), "blockIdx.x"),
    ):
        binding = tirx.IterVar(None, ir.Var(tag, "int64"), tirx.IterVar.ThreadIndex, tag)
        zero = tirx.const(0, "int64")
        body = tirx.For(var, zero, extent, tirx.ForKind.THREAD_BINDING, body, binding)
    return body
