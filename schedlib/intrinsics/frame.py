"""The boilerplate of a tensor intrinsic: its buffers, and the two functions over them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvm import ir, s_tir, tirx

from schedlib.analysis.edits import region_at
from schedlib.analysis.ir import find
from schedlib.analysis.loops import serial_nest

Body = Callable[..., tirx.Stmt]
Pair = tuple[tirx.PrimFunc, tirx.PrimFunc]  # (description, implementation)


@dataclass(frozen=True)
class Operand:
    shape: tuple[int, ...]
    dtype: str
    scope: str

    def declare(self) -> ir.Var:
        """A view into any larger buffer, whose last dimension is contiguous."""
        strides = [*(ir.Var("stride", "int32") for _ in self.shape[1:]), 1]
        return tirx.decl_buffer(
            self.shape, self.dtype, "view", None, strides, None, self.scope, 1, offset_factor=1
        )


def define(
    operands: Sequence[Operand],
    axes: str,
    extents: Sequence[int],
    element: Body,
    implementation: Body,
) -> Pair:
    """An intrinsic that writes its first operand.

    `axes` has an S or an R for each of `extents`. `element(*buffers, *indices)` is the store that
    it stands for, and `implementation(*buffers)` is what runs instead.
    """

    def function(body: Body) -> tirx.PrimFunc:
        buffers = [operand.declare() for operand in operands]
        whole = [tirx.BufferRegion(b, [ir.Range(n) for n in b.ty.shape]) for b in buffers]
        reads = whole if "R" in axes else whole[1:]
        root = s_tir.SBlock([], reads, whole[:1], "root", body(*buffers))
        return tirx.PrimFunc(buffers, s_tir.SBlockRealize([], True, root))

    def description(*buffers: ir.Var) -> tirx.Stmt:
        kinds = [tirx.IterVar.CommReduce if axis == "R" else tirx.IterVar.DataPar for axis in axes]
        iter_vars = [
            tirx.IterVar(ir.Range(extent), ir.Var("v", "int32"), kind)
            for extent, kind in zip(extents, kinds, strict=True)
        ]
        store = element(*buffers, *(iter_var.var for iter_var in iter_vars))
        reads = [region_at(load.source, load.indices) for load in find(store, ir.TensorLoad)]
        writes = [region_at(store.buffer, store.indices)]
        block = s_tir.SBlock(iter_vars, reads, writes, "element", store)
        loops = {ir.Var("i", "int32"): ir.Range(extent) for extent in extents}
        return serial_nest(loops, s_tir.SBlockRealize([*loops], True, block))

    return function(description), function(implementation)
