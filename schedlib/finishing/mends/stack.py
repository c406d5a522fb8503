"""Putting register tiles where LLVM can turn them into registers.

On a CPU, TVM takes every "local" buffer from its heap. LLVM then has to keep its contents
alive between tiles, and spills the next tile's accumulators to do so. A stack slot has no such
cost, and `tvm_stack_alloca` is the one way to get a slot of any size.
"""

import math

from tvm import ir, tirx

from schedlib.analysis.edits import rewrite, sequence, substitute
from schedlib.analysis.ir import bytes_of, dtype_of, find, static

_MAX_BYTES = 8192
_WORD_BYTES = 8  # the size and alignment of a "shape" slot


def move_to_stack(body: tirx.Stmt) -> tirx.Stmt:
    """Each buffer must be allocated in one place only."""
    sizes = {alloc.buffer: _bytes(alloc.buffer) for alloc in find(body, tirx.AllocBuffer)}
    slots = {
        buffer: tirx.decl_buffer(
            buffer.ty.shape,
            dtype_of(buffer),
            buffer.name,
            scope="local",
            data_alignment=_WORD_BYTES,
        )
        for buffer, size in sizes.items()
        if buffer.scope() == "local" and 0 < size <= _MAX_BYTES
    }
    moved = set(slots.values())

    def declare(alloc: tirx.AllocBuffer) -> tirx.Stmt:
        if alloc.buffer not in moved:
            # A use of its address keeps the build from sizing it again, which on peeled loops
            # can give a size in terms of another loop's variable.
            return sequence([alloc, tirx.Evaluate(alloc.buffer.data)])
        words = tirx.tvm_stack_alloca("shape", -(-_bytes(alloc.buffer) // _WORD_BYTES))
        slot = ir.Var("slot", words.ty)
        pointer = tirx.reinterpret(tirx.buffer_data_pointer_type(alloc.buffer), slot)
        return sequence([tirx.Bind(slot, words), tirx.DeclBuffer(alloc.buffer, data=pointer)])

    body = rewrite(substitute(body, slots), tirx.AllocBuffer, declare)
    return rewrite(body, tirx.SeqStmt, lambda statements: sequence(list(statements.seq)))


def _bytes(buffer: ir.Var) -> int:
    """0 for a size that is known only at run time."""
    return math.prod(static(extent) or 0 for extent in buffer.ty.shape) * bytes_of(dtype_of(buffer))
