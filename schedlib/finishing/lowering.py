"""TVM's own first steps of a build, which turn blocks into plain loops."""

from tvm import ir, s_tir, tirx

from schedlib.analysis.edits import rewrite
from schedlib.analysis.ir import find, flat_offset, op_name, static

_HIDDEN = "schedlib.guard"


def to_plain_loops(func: tirx.PrimFunc, compact: bool = True) -> tirx.PrimFunc:
    """`compact` also moves each buffer to where it is used, and cuts it to that part's size."""
    passes = s_tir.transform
    func = run_passes(func, passes.LowerInitBlock())
    if compact:
        func = run_passes(func, passes.PlanAndUpdateBufferAllocationLocation())
    func = run_passes(func, passes.ConvertBlocksToOpaque())
    if compact:
        func = _compacted(func)
    return run_passes(func, passes.LowerMatchBuffer(), passes.LowerOpaqueBlock())


def to_plain_kernels(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """The same for a GPU. Each kernel is left with one variable for each of its thread indices."""
    passes = s_tir.transform
    func = run_passes(
        func,
        passes.LowerInitBlock(),
        passes.PlanAndUpdateBufferAllocationLocation(),
        passes.ConvertBlocksToOpaque(),
        passes.LiftThreadBinding(),
    )
    steps = passes.UnifyThreadBinding(), passes.LowerMatchBuffer(), passes.LowerOpaqueBlock()
    func = run_passes(_compacted(func), *steps)
    return run_passes(func.with_body(pointers_as_addresses(func.body)), passes.StmtSimplify())


def pointers_as_addresses(body: tirx.Stmt) -> tirx.Stmt:
    """Each `access_ptr` becomes the address of a load, which moves when its buffer is laid out."""

    def address(call: ir.Call) -> ir.Expr:
        if op_name(call) != "tvm_access_ptr":
            return call
        buffer, offset = find(call.args[1], ir.Var)[-1], call.args[2]
        indices: list[ir.Expr] = []
        for extent in reversed(list(buffer.ty.shape)[1:]):
            offset, indices = offset // extent, [offset % extent, *indices]
        return tirx.address_of(tirx.BufferLoad(buffer, [offset, *indices]))

    return rewrite(body, ir.Call, address)


def addresses_as_pointers(body: tirx.Stmt) -> tirx.Stmt:
    """And back, for registers: TVM would cut a fragment down to the one element that it sees."""

    def pointer(call: ir.Call) -> ir.Expr:
        if op_name(call) != "address_of" or (load := call.args[0]).source.scope() != "local":
            return call
        return load.source.access_ptr("rw", offset=flat_offset(load), extent=1)

    return rewrite(body, ir.Call, pointer)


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
