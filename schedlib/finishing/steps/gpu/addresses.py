"""Intrinsics' pointers as addresses of elements, while the other steps move a kernel's buffers."""

from tvm import ir, tirx

from schedlib.analysis.edits import rewrite
from schedlib.analysis.ir import find, flat_offset, op_name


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
