"""The table of converters, and what each is given."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from tvm import ir, relax, te, tirx

from schedlib.analysis.ir import same
from schedlib.graph.rewriter import shape_of

Converter = Callable[..., Any]
CONVERTERS: dict[str, Converter] = {}

# TVM's converters that honour every argument. We use no other, since the rest each ignore one,
# assume a type, or stand in zeros for what they do not compute.
TVMS_OWN = """
    permute.default transpose.int flip.default repeat.default gather.default index_select.default
    convolution.default gelu.default
    adaptive_avg_pool1d.default adaptive_avg_pool2d.default adaptive_avg_pool3d.default
    _adaptive_avg_pool2d.default _adaptive_avg_pool3d.default
    argmax.default argmin.default topk.default sort.default scatter.src scatter.value
""".split()  # noqa: SIM905


def converts(names: str) -> Callable[[Converter], Converter]:
    """A converter takes an `Emitter`, and then the operator's arguments as its schema has them.

    It raises `SchedlibError`, with a phrase, for what it does not honour.
    """

    def register(converter: Converter) -> Converter:
        CONVERTERS.update({n if "." in n else f"{n}.default": converter for n in names.split()})
        return converter

    return register


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def is_tensor(value: Any) -> bool:
    return isinstance(getattr(value, "ty", None), relax.TensorType)


def dims(tensor: ir.Expr) -> list[Any]:
    return [int(n) if isinstance(n, tirx.IntImm) else n for n in shape_of(tensor) or []]


def is_size(size: Any, value: int) -> bool:
    return isinstance(size, int) and size == value


@dataclass
class Emitter:
    """One node's view of the function being built. PyTorch has worked out its result's type."""

    builder: relax.BlockBuilder
    shape: list[Any]
    dtype: str
    operands_dtype: str  # what its first two arguments are promoted to
    memo: dict[Any, Any]  # shared by all nodes

    def __call__(self, value: ir.Expr) -> ir.Expr:
        return value if isinstance(value, ir.Var | ir.Constant) else self.builder.emit(value)

    def tensor(self, value: Any, dtype: str | None = None) -> ir.Expr:
        """A tensor, a number or a size, as a tensor of the result's type or another."""
        dtype = dtype or self.dtype
        if is_tensor(value):
            return value if str(value.ty.dtype) == dtype else self(relax.op.astype(value, dtype))
        if isinstance(value, ir.Expr):
            return self.compute("size", [], lambda _, size: size.astype(dtype), value)
        with np.errstate(over="ignore"):
            return relax.const(np.array(value).astype(dtype), dtype)

    def reshape(self, value: ir.Expr, shape: Sequence[Any] | None = None) -> ir.Expr:
        shape = list(self.shape if shape is None else shape)
        if self.has_shape(value, shape):
            return value
        if any(is_size(size, 0) for size in shape):  # Relax would read it as "unchanged".
            return self(relax.op.zeros(shape, str(value.ty.dtype)))
        return self(relax.op.reshape(value, shape))

    def broadcast(self, value: ir.Expr, shape: Sequence[Any] | None = None) -> ir.Expr:
        shape = list(self.shape if shape is None else shape)
        return value if self.has_shape(value, shape) else self(relax.op.broadcast_to(value, shape))

    def compute(
        self, name: str, shape: Sequence[Any], element: Callable[..., ir.Expr], *arguments: Any
    ) -> ir.Expr:
        """`element` takes a list of indices, and then the arguments. It may use no other size."""

        def body(extents: list[Any], *given: Any) -> te.Tensor:
            return te.compute(extents, lambda *index: element(list(index), *given), name)

        extents = list(relax.ShapeExpr(list(shape)).values)
        return self.builder.emit_te(body, extents, *arguments, primfunc_name_hint=name)

    @staticmethod
    def has_shape(value: ir.Expr, shape: Sequence[Any]) -> bool:
        return same(shape_of(value), list(relax.ShapeExpr(list(shape)).values))
