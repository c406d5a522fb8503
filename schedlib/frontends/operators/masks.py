"""Results whose size depends on the data."""

from typing import Any

from tvm import ir, relax, te, tirx
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as T

from schedlib.frontends.emitter import Emitter, dims
from schedlib.frontends.extents import expression, product


def true_places(emit: Emitter, mask: ir.Expr, count: ir.Var) -> list[ir.Expr]:
    """For each axis, the index of each true element, in order. It gives `count` its value."""
    shape = dims(mask)

    def kernel(flat: te.Tensor) -> Any:
        shapes = [flat.shape, [expression(1)]]
        return te.extern(shapes, [flat], _gather, name="places", dtype=["int64"] * 2)

    found = emit.builder.emit_te(
        kernel,
        emit.builder.emit(emit.reshape(emit.cast(mask, "bool"), [product(shape)])),
        primfunc_name_hint="true_places",
        primfunc_attrs={"tirx.is_scheduled": True},
    )
    emit.extents.define([count], relax.TupleGetItem(found, 1))
    places = emit.builder.emit(relax.TupleGetItem(found, 0))

    def index(at: list[Any], places: Any, sizes: list[Any]) -> Any:
        inner, extent = (tirx.max(size, expression(1)) for size in sizes)
        return places(*at) // inner % extent

    sizes = ([product(shape[axis + 1 :]), extent] for axis, extent in enumerate(shape))
    return [emit.compute([count], index, places, pair, name="index") for pair in sizes]


def _gather(inputs: Any, outputs: Any) -> tirx.Stmt:
    """Each place is written, and kept only if it is true, so no branch is mispredicted."""
    (mask,), (places, count) = inputs, outputs
    with IRBuilder() as builder, T.serial(0, 1):
        total = T.alloc_buffer([1], "int64")
        T.buffer_store(total, expression(0), [0])
        with T.serial(0, mask.ty.shape[0]) as i:
            T.buffer_store(places, i.astype("int64"), [total[0]])
            T.buffer_store(total, total[0] + mask[i].astype("int64"), [0])
        T.buffer_store(count, total[0], [0])
    return builder.get()
