"""The boilerplate of a tensor intrinsic: its buffers, and the two functions over them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvm import ir, s_tir, tirx

from schedlib.analysis.ir import find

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
        root = s_tir.SBlock(
            [], whole if "R" in axes else whole[1:], whole[:1], "root", body(*buffers)
        )
        return tirx.PrimFunc(buffers, s_tir.SBlockRealize([], True, root))

    def description(*buffers: ir.Var) -> tirx.Stmt:
        kinds = [tirx.IterVar.CommReduce if axis == "R" else tirx.IterVar.DataPar for axis in axes]
        iter_vars = [
            tirx.IterVar(ir.Range(extent), ir.Var("v", "int32"), kind)
            for extent, kind in zip(extents, kinds, strict=True)
        ]
        store = element(*buffers, *(iter_var.var for iter_var in iter_vars))
        reads = [_point(load.source, load.indices) for load in find(store, ir.TensorLoad)]
        block = s_tir.SBlock(
            iter_vars, reads, [_point(store.buffer, store.indices)], "element", store
        )
        loop_vars = [ir.Var("i", "int32") for _ in extents]
        nest = s_tir.SBlockRealize(loop_vars, True, block)
        for var, extent in zip(reversed(loop_vars), reversed(extents), strict=True):
            nest = tirx.For(var, 0, extent, tirx.ForKind.SERIAL, nest)
        return nest

    return function(description), function(implementation)


def _point(buffer: ir.Var, indices: Sequence[ir.Expr]) -> ir.TensorRegion:
    return tirx.BufferRegion(buffer, [ir.Range.from_min_extent(index, 1) for index in indices])
