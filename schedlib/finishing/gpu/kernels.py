"""From a GPU's blocks to plain kernels, whose buffers the other steps can move."""

from tvm import ir, s_tir, tirx

from schedlib.analysis.edits import rewrite
from schedlib.analysis.ir import find, flat_offset, op_name
from schedlib.finishing.lowering import compacted, run_passes


def to_plain_kernels(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Each kernel is left with one variable for each of its thread indices."""
    passes = s_tir.transform
    func = run_passes(
        func,
        passes.LowerInitBlock(),
        passes.PlanAndUpdateBufferAllocationLocation(),
        passes.ConvertBlocksToOpaque(),
        passes.LiftThreadBinding(),
    )
    steps = passes.UnifyThreadBinding(), passes.LowerMatchBuffer(), passes.LowerOpaqueBlock()
    func = run_passes(compacted(func), *steps)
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
