"""Shape arithmetic, done while importing: on constants, and on expressions of open extents."""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator
from tvm import ir, tirx

from schedlib.frontends.extents import LARGEST, Extents, product
from schedlib.frontends.onnx.node import Node, Sizes, held_as, known_tensor, typed
from schedlib.graph.rewriter import as_constant, constant, is_constant

_SMALL = 64  # elements; weights are left to `prepare`

# These only move the elements of their first input, or for Concat, of all.
_MOVES = frozenset(
    "Concat Expand Flatten Gather Identity Reshape Slice Split Squeeze Tile Transpose Unsqueeze".split()  # noqa: E501, SIM905
)
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": tirx.div,
    "Neg": operator.neg,
    "Abs": tirx.abs,
    "Floor": tirx.floor,
    "Ceil": tirx.ceil,
    "Sqrt": tirx.sqrt,
    "Where": tirx.Select,
    "Not": tirx.Not,
    "And": tirx.And,
    "Or": tirx.Or,
    "Equal": tirx.EQ,
    "Less": tirx.LT,
    "LessOrEqual": tirx.LE,
    "Greater": tirx.GT,
    "GreaterOrEqual": tirx.GE,
}
_SYMBOLIC = frozenset((*_ARITHMETIC, "Cast", "Max", "Min", "Mod"))
_CONSTANT = _MOVES | _SYMBOLIC - {"Cast"} | {"ReduceProd", "ReduceSum", "ReduceMax", "ReduceMin"}
_TYPES = ("bool", "int32", "int64", "float32", "float64")


def fold(node: Node) -> list[Any] | None:
    """The node's outputs, if they follow from constants and extents alone."""
    name, given = node.proto.op_type, [value for value in node.values if value is not None]
    if not given or not all(map(_is_small, given)) or "broadcast" in node.attributes:
        return None
    if not any(isinstance(value, Sizes) for value in given):
        if name not in _CONSTANT or node.dtype() not in ("bool", "int32", "int64"):
            return None
        return list(map(as_constant, _evaluate(node, list(map(constant, node.values)))))
    if name in _MOVES:
        return _moved(node)
    if name in _SYMBOLIC:
        return _elementwise(node)
    if name == "ReduceProd" and len(node.shape()) == 1 and not node.get("noop_with_empty_axes"):
        node.axis((node.fixed("axes", 1) or [0])[0])
        total = node.extents.simplify(product(node.values[0].items))
        return [known_tensor([total], [1] * node.get("keepdims", 1), node.dtype())]
    return None


def _is_small(value: Any) -> bool:
    if isinstance(value, Sizes):
        return True
    return is_constant(value) and math.prod(value.value.shape) <= _SMALL


def _evaluate(node: Node, arrays: list[Any]) -> list[np.ndarray]:
    names = ["" if array is None else f"x{i}" for i, array in enumerate(arrays)]
    outputs = [f"y{i}" for i in range(len(node.proto.output))]
    proto = onnx.helper.make_node(node.proto.op_type, names, outputs)
    proto.attribute.extend(node.proto.attribute)
    node.attributes.read.update(node.attributes)
    feed = {name: array for name, array in zip(names, arrays, strict=True) if name}
    graph = onnx.helper.make_graph(
        [proto], "node", *([onnx.ValueInfoProto(name=n) for n in each] for each in (feed, outputs))
    )
    results = ReferenceEvaluator(graph, opsets={"": max(node.opset, 7)}).run(None, feed)
    return [np.asarray(result) for result in results]


def _moved(node: Node) -> list[Any] | None:
    """ONNX's evaluator moves the elements' positions, and the elements follow."""
    count = len(node.values) if node.proto.op_type == "Concat" else 1
    if any(isinstance(value, Sizes) for value in node.values[count:]):
        return None
    items: list[Any] = []
    arrays = []
    for position in range(count):
        own = node.known(position) or []
        arrays.append(len(items) + np.arange(len(own)).reshape(node.shape(position)))
        items += own
    results = _evaluate(node, [*arrays, *map(constant, node.values[count:])])
    if any(result.size > _SMALL for result in results):
        return None
    return [known_tensor([items[i] for i in r.flat], r.shape, node.dtype()) for r in results]


def _elementwise(node: Node) -> list[Any] | None:
    name, positions = node.proto.op_type, range(len(node.values))
    dtype = node.dtype(positions[-1])
    compute = _ARITHMETIC.get(name)
    if name == "Cast":
        dtype = str(onnx.helper.tensor_dtype_to_np_dtype(node.get("to")))
        compute = partial(_cast, node.extents, dtype)
    elif name in ("Max", "Min"):
        compute = lambda *xs: reduce(lambda a, b: _extreme(node.extents, name, a, b), xs)  # noqa: E731
    elif name == "Mod" and dtype.startswith("int"):
        compute = tirx.truncmod if node.get("fmod", 0) else tirx.floormod
    elif name.startswith(("Equal", "Less", "Greater")):
        dtype = "bool"
    if compute is None or any(kind not in _TYPES for kind in (dtype, *map(node.dtype, positions))):
        return None
    operands = [[typed(x, held_as(node.dtype(p))) for x in node.known(p) or []] for p in positions]
    places = np.broadcast_arrays(
        *(np.arange(len(operands[p])).reshape(node.shape(p)) for p in positions)
    )
    items = [
        node.extents.simplify(compute(*(operands[p][places[p].flat[i]] for p in positions)))
        for i in range(places[0].size)
    ]
    return [known_tensor(items, places[0].shape, dtype)]


def _cast(extents: Extents, dtype: str, value: ir.Expr) -> ir.Expr:
    if dtype == "int32" and "int" in str(value.ty.dtype):
        extents.assume_at_most(value, LARGEST)
    return value.astype(held_as(dtype))


def _extreme(extents: Extents, name: str, left: ir.Expr, right: ir.Expr) -> ir.Expr:
    """Exporters broadcast two shapes by their maximum, in which max(n, 1) stands for n."""
    if name == "Min":
        return tirx.min(left, right)
    for small, large in ((left, right), (right, left)):
        is_one = isinstance(small, tirx.IntImm) and small.value == 1
        if is_one and extents.at_most_unless_empty(small, large):
            return large
    return tirx.max(left, right)
