"""One ONNX node, as a converter sees it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from tvm import ir, tirx
from tvm.relax.frontend.onnx import onnx_frontend

from schedlib.base.errors import SchedlibError
from schedlib.frontends.emitter import Emitter, Table, dims, number
from schedlib.frontends.extents import Extent, flat_index
from schedlib.graph.rewriter import as_constant, constant

STOCK = onnx_frontend._get_convert_map()
converts, microsoft = Table(), Table()  # for the standard's domain, and for ONNX Runtime's


@dataclass
class Sizes:
    """A small tensor whose elements are numbers, or expressions of the symbolic extents."""

    items: list[Any]
    shape: tuple[int, ...]
    dtype: str
    tensors: dict[object, ir.Expr] = field(default_factory=dict)  # in each scope that needed it


class Attributes(dict[str, Any]):
    """They note which of them are read. One that no converter reads has not been honoured."""

    def __init__(self, values: dict[str, Any], read: set[str] | None = None):
        super().__init__(values)
        self.read = set() if read is None else read

    def __getitem__(self, name: str) -> Any:
        self.read.add(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401


@dataclass
class Node(Emitter):
    proto: onnx.NodeProto
    values: list[Any]  # each a Relax expression, `Sizes`, or None where it is left out
    attributes: Attributes
    wanted: list[bool]  # whether anything reads each output
    opsets: dict[str, int]
    importer: Any

    @property
    def opset(self) -> int:
        return self.opsets.get("", 1)

    def has(self, position: int) -> bool:
        return position < len(self.values) and self.values[position] is not None

    def require(self, *positions: int) -> None:
        if absent := [position for position in positions if not self.has(position)]:
            raise SchedlibError(f"it lacks input {absent[0] + 1}")

    def wants(self, *positions: int) -> bool:
        return any(self.wanted[p] for p in positions if p < len(self.wanted))

    def get(self, name: str, default: Any = None) -> Any:
        value = self.attributes.get(name, default)
        return value.decode() if isinstance(value, bytes) else value

    def count(self, name: str) -> int:
        """An attribute that must be there, of an operator whose schema ONNX lacks."""
        if not isinstance(value := self.get(name), int):
            raise SchedlibError(f"it lacks the attribute {name}, of the type INT")
        return value

    def choice(self, name: str, *allowed: Any) -> Any:
        """An attribute that must be one of these. The first is its default."""
        if (value := self.get(name, allowed[0])) not in allowed:
            raise SchedlibError(f"{name}={value!r} is not supported")
        return value

    def shape_of(self, value: ir.Expr) -> list[Extent]:
        return dims(self(value))

    def __getitem__(self, position: int) -> Any:
        return as_tensor(self, self.values[position]) if self.has(position) else None

    def tensors(self) -> list[Any]:
        return [self[position] for position in range(len(self.values))]

    def shape(self, position: int = 0) -> list[Extent]:
        self.require(position)
        value = self.values[position]
        return list(value.shape) if isinstance(value, Sizes) else self.shape_of(value)

    def dtype(self, position: int = 0) -> str:
        value = self.values[position]
        return value.dtype if isinstance(value, Sizes) else str(value.ty.dtype)

    def axis(self, axis: int, position: int = 0) -> int:
        if not -(rank := len(self.shape(position))) <= axis < rank:
            raise SchedlibError(f"axis {axis} is out of range for {rank} dimensions")
        return axis % rank

    def known(self, position: int) -> list[Any] | None:
        """An input's elements, unless they depend on data."""
        value = self.values[position]
        if isinstance(value, Sizes):
            return value.items
        if (array := constant(value)) is not None:
            return list(array.ravel().tolist())
        return [] if any(self.extents.equal(e, 0) for e in self.shape(position)) else None

    def fixed(self, name: str, position: int, default: Any = None) -> Any:
        """The numbers in a constant input, which older opsets give as an attribute."""
        if not self.has(position):
            value = self.get(name)
            return default if value is None else np.ravel(value).tolist()
        if isinstance(self.values[position], Sizes) or (items := self.known(position)) is None:
            raise SchedlibError(f"its input {name!r} must be a constant")
        return items

    def sizes(self, name: str, position: int) -> list[Extent]:
        """The same for sizes, which may also be symbolic, or be read from a tensor at run time."""
        if not self.has(position):
            return list(self.get(name, []))
        if (items := self.known(position)) is not None:
            return list(items)
        if not isinstance(count := (self.shape(position) or [1])[0], int):
            raise SchedlibError(f"the length of its input {name!r} must be fixed")
        return self.sizes_in(self[position], count, name)

    def is_from_data(self, *positions: int) -> bool:
        return any(self.has(position) and self.known(position) is None for position in positions)

    def number(self, value: Any, dtype: str | None = None) -> ir.Expr:
        """A constant, of the first input's type by default."""
        return number(value, dtype or self.dtype())

    def apply(self, operator: str, *values: Any, **attributes: Any) -> Any:
        """Another standard operator, as opset 23 defines it. Lists and arrays become constants."""
        return self.apply_all(operator, 1, *values, **attributes)[0]

    def apply_all(self, operator: str, outputs: int, *values: Any, **attributes: Any) -> list[Any]:
        operands = [self._operand(value) for value in values]
        names = ["" if value is None else f"x{i}" for i, value in enumerate(values)]
        results = [f"y{i}" for i in range(outputs)]
        proto = onnx.helper.make_node(operator, names, results, **attributes)
        return list(self.importer.convert(proto, operands, [True] * outputs, {"": 23}))

    def stock(self, *values: Any, **changes: Any) -> Any:
        """What TVM's converter makes of this node, or of it with other inputs or attributes."""
        custom = {"name": self.proto.name, "num_outputs": len(self.proto.output)}
        merged = {**self.attributes, **changes, "tvm_custom": custom}
        attributes = Attributes(
            {name: value for name, value in merged.items() if value is not None},
            self.attributes.read,
        )
        inputs = onnx_frontend.onnx_input(values or self.tensors())
        convert = STOCK[self.proto.op_type].get_converter(self.opset)
        return convert(self.builder, inputs, attributes, [{}, {}])

    def _operand(self, value: Any) -> Any:
        if isinstance(value, list):
            return known_tensor(list(map(self.extents.simplify, value)), (len(value),), "int64")
        if isinstance(value, np.ndarray):
            return as_constant(value)
        return self.builder.normalize(value) if isinstance(value, ir.Expr) else value


def as_tensor(emit: Emitter, value: Any) -> Any:
    """A value as a Relax expression, so that sizes can be used as data."""
    if not isinstance(value, Sizes):
        return value

    def element(index: list[Any], items: list[Any]) -> Any:
        place, chosen = flat_index(index, value.shape), items[0]
        for position in range(1, len(items)):
            chosen = tirx.Select(place == position, items[position], chosen)
        return chosen

    if (scope := emit.extents.scope) not in value.tensors:
        items = [typed(item, value.dtype).astype(value.dtype) for item in value.items]
        value.tensors[scope] = emit.compute(value.shape, element, items, name="sizes")
    return value.tensors[scope]


def known_tensor(items: list[Any], shape: Sequence[int], dtype: str) -> Any:
    if any(isinstance(item, ir.Expr) for item in items):
        return Sizes(items, tuple(shape), dtype)
    return number(np.reshape(items, shape), dtype)


def held_as(dtype: str) -> str:
    """A size that passes through int32 stays as it is, or nothing could be proved of it."""
    return "int64" if dtype == "int32" else dtype


def typed(item: Any, dtype: str) -> ir.Expr:
    if isinstance(item, ir.Expr):
        return item
    return tirx.const(bool(item) if dtype == "bool" else item, dtype)
