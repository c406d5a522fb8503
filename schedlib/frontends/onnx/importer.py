"""TVM's ONNX importer, with our tables ahead of its own, and an error for what is not honoured."""

import warnings
from collections import ChainMap
from collections.abc import Iterator, MutableMapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from tvm import ir, relax
from tvm.relax.frontend.onnx.onnx_frontend import ONNXGraphImporter

from schedlib.base import signature
from schedlib.base.errors import FAULTS, SchedlibError, summarize
from schedlib.frontends.emitter import Emitter, reason_for
from schedlib.frontends.extents import Extents
from schedlib.frontends.onnx import graphs
from schedlib.frontends.onnx.converters import NO_EFFECT, SEQUENCES, converter_for
from schedlib.frontends.onnx.converters.types import NARROW_INTEGERS, checked_type
from schedlib.frontends.onnx.folding import fold
from schedlib.frontends.onnx.inputs import Shape
from schedlib.frontends.onnx.node import Attributes, Node, Sizes, as_tensor
from schedlib.graph.grouped import GroupedWeights
from schedlib.graph.rewriter import as_constant, shape_of

Scope = MutableMapping[str, Any]


def import_model(model: onnx.ModelProto, shapes: dict[str, Shape]) -> ir.IRModule:
    importer = Importer(model, shapes)
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")  # TVM's are about renamed inputs and open dimensions.
        try:
            mod = importer.from_onnx(model.graph, importer.opsets.get("", 1))
        finally:
            if importer.is_building:
                importer.bb._end_block()  # Or else TVM prints a warning of its own.
    names = {
        signature.INPUT_NAMES: list(shapes),
        signature.OUTPUT_NAMES: [output.name for output in model.graph.output],
        signature.LIMITS: importer.limits(),
        signature.LAYERS: graphs.layers(model.graph),
    }
    mod["main"] = mod["main"].with_attrs({key: value for key, value in names.items() if value})
    return mod


class Importer(ONNXGraphImporter):
    def __init__(self, model: onnx.ModelProto, shapes: dict[str, Shape]):
        super().__init__({}, None)
        self.extents, self.opsets = Extents(self.bb), graphs.opsets_of(model)
        self._functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        names = dict.fromkeys(e for shape in shapes.values() for e in shape if isinstance(e, str))
        self._symbols: dict[int | str, Any] = {name: self.extents.symbol(name) for name in names}
        self._shapes, self.is_building = shapes, False
        self.scope: Scope = self._nodes
        self.grouped: dict[tuple[ir.Expr, int], GroupedWeights] = {}  # by value and blocked axis

    def limits(self) -> dict[int | str, list[int]]:
        """The least and the most that each open dimension of the inputs may be."""
        found = self.extents.limits
        return {name: list(found[s]) for name, s in self._symbols.items() if s in found}

    def walk(self, graph: onnx.GraphProto, scope: Scope, opsets: dict[str, int]) -> list[Any]:
        """The values of a graph's outputs, given those of its inputs and of the graphs around."""
        outer, self.scope = self.scope, scope
        outputs = [output.name for output in graph.output]
        nodes = graphs.needed_nodes(graph.node, outputs)
        used = {name for node in nodes for name in graphs.reads(node)} | set(outputs)
        computing = [node for node in nodes if node.op_type != "DequantizeLinear"]
        computed = {name for node in computing for name in graphs.reads(node)} | set(outputs)
        for tensor in graph.initializer:
            if tensor.name in used:
                scope[tensor.name] = as_constant(_array(tensor, tensor.name not in computed))
        for node in nodes:
            try:
                values = [self._value(name) if name else None for name in node.input]
                results = self.convert(node, values, [n in used for n in node.output], opsets)
            except (SchedlibError, *FAULTS) as error:
                if outer is not scope:  # The node that the user knows is the outermost.
                    self.scope = outer
                    raise SchedlibError(f"in its {node.op_type}, {reason_for(error)}") from error
                label = node.name or next(filter(None, node.output))
                raise SchedlibError(
                    f"Cannot import the {node.op_type} {label!r}: {reason_for(error)}."
                ) from error
            scope.update(zip(node.output, results, strict=False))
        results = list(map(self._value, outputs))
        self.scope = outer
        return results

    def subgraph(self, node: Node, name: str, inputs: Sequence[Any] = ()) -> list[Any]:
        graph = node.get(name)
        given = dict(zip((value.name for value in graph.input), inputs, strict=True))
        return self.walk(graph, ChainMap(given, self.scope), node.opsets)

    def convert(
        self, proto: onnx.NodeProto, values: list[Any], wanted: list[bool], opsets: dict[str, int]
    ) -> list[Any]:
        attributes = {a.name: helper.get_attribute_value(a) for a in proto.attribute}
        attributes = {k: tuple(v) if isinstance(v, list) else v for k, v in attributes.items()}
        emitter = self.bb, self.extents, proto.op_type.lower()
        node = Node(*emitter, proto, values, Attributes(attributes), wanted, opsets, self)
        if function := self._functions.get((proto.domain, proto.op_type, proto.overload)):
            return self._call(node, function)
        schema = graphs.schema_of(proto, opsets)
        _check_signature(node, schema)
        result = None if graphs.domain_of(proto) else fold(node)
        if result is None and (converter := converter_for(proto)):
            result = converter(node)
        if result is None:
            if not graphs.has_body(schema):
                raise SchedlibError("the operator is not supported")
            types = [self._type(node, position) for position in range(len(values))]
            return self._call(node, graphs.body_of(proto, schema, types))
        results = self._outputs(node, result)
        _check_honoured(node, schema, len(results))
        return results

    def _parse_graph_initializers(self, graph: onnx.GraphProto) -> None:
        """`walk` reads those that are used."""

    def _parse_graph_input(self, graph: onnx.GraphProto) -> None:
        for value in graph.input:
            if value.name in self._shapes:
                dtype = checked_type(value.type.tensor_type.elem_type, f"Input {value.name!r}")
                shape = [self._symbols.get(e, e) for e in self._shapes[value.name]]
                variable = self._new_var(self._sanitize_name(value.name), shape, dtype)
                self._nodes[value.name] = self._inputs[value.name] = variable
        self._num_input = len(self._inputs)

    def _check_for_unsupported_ops(self, graph: onnx.GraphProto) -> None:
        nodes = graphs.needed_nodes(graph.node, [output.name for output in graph.output])
        if missing := sorted(set(self._missing(nodes, self.opsets, ()))):
            raise SchedlibError(f"These ONNX operators are not supported: {', '.join(missing)}.")

    def _construct_nodes(self, graph: onnx.GraphProto) -> None:
        self.is_building = True
        results = self.walk(graph, self._nodes, self.opsets)
        for output, result in zip(graph.output, results, strict=True):
            if not isinstance(result, ir.Expr | Sizes):
                raise SchedlibError(f"Output {output.name!r} is an empty optional.")
            self._nodes[output.name] = as_tensor(Emitter(self.bb, self.extents, ""), result)
        self.is_building = False

    def _missing(
        self, nodes: Sequence[onnx.NodeProto], opsets: dict[str, int], callers: tuple[Any, ...]
    ) -> Iterator[str]:
        for node in nodes:
            if (key := (node.domain, node.op_type, node.overload)) in callers:
                raise SchedlibError(f"The function {node.op_type} calls itself.")
            if function := self._functions.get(key):
                inner = opsets | graphs.opsets_of(function)
                yield from self._missing(function.node, inner, (*callers, key))
            elif not converter_for(node) and not graphs.has_body(graphs.schema_of(node, opsets)):
                yield f"{graphs.domain_of(node)}.{node.op_type}".lstrip(".")
            for graph in graphs.subgraphs(node):
                yield from self._missing(graph.node, opsets, callers)

    def _value(self, name: str) -> Any:
        if name not in self.scope:
            raise SchedlibError(f"nothing in the graph computes {name!r}")
        return self.scope[name]

    def _call(self, node: Node, function: onnx.FunctionProto) -> list[Any]:
        graph = graphs.inlined(node.proto, function)
        names = [
            name for name, wanted in zip(node.proto.output, node.wanted, strict=True) if wanted
        ]
        del graph.output[:]
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
        scope = dict(zip(node.proto.input, node.values, strict=True))
        results = self.walk(graph, scope, node.opsets | graphs.opsets_of(function))
        return list(map(dict(zip(names, results, strict=True)).get, node.proto.output))

    def _type(self, node: Node, position: int) -> onnx.TypeProto:
        if not node.has(position):
            return onnx.TypeProto()
        shape = [e if isinstance(e, int) else None for e in node.shape(position)]
        code = helper.np_dtype_to_tensor_dtype(np.dtype(node.dtype(position)))
        return helper.make_tensor_type_proto(code, shape)

    def _outputs(self, node: Node, result: Any) -> list[Any]:
        if isinstance(result, ir.Expr) and node.proto.op_type not in SEQUENCES:
            result = node.unpacked(result)
        return [self._with_shape(x) for x in (result if isinstance(result, list) else [result])]

    def _with_shape(self, value: Any) -> Any:
        """A size that depends on data gets a symbol, since TVM lowers nothing of unknown shape."""
        if not isinstance(value, ir.Expr):
            return value
        value = self.bb.normalize(value)
        ty = value.ty
        if not isinstance(ty, relax.TensorType) or ty.ndim < 0 or shape_of(value) is not None:
            return value
        shape = [self.extents.symbol("extent") for _ in range(ty.ndim)]
        return self.bb.match_cast(value, relax.TensorType(shape, ty.dtype))


def _array(tensor: onnx.TensorProto, is_only_dequantized: bool) -> np.ndarray:
    """Integers of less than a byte are widened, where nothing can see their type."""
    dtype = NARROW_INTEGERS.get(tensor.data_type) if is_only_dequantized else None
    dtype = dtype or checked_type(tensor.data_type, f"The weight {tensor.name!r}")
    try:
        return numpy_helper.to_array(tensor).astype(dtype, copy=False)
    except ValueError as error:
        raise SchedlibError(f"The weight {tensor.name!r} is damaged: {summarize(error)}") from error


def _check_signature(node: Node, schema: Any) -> None:
    if schema is None:
        return node.require(0)
    if not schema.min_input <= len(node.values) <= schema.max_input:
        raise SchedlibError(f"it cannot have {len(node.values)} inputs in opset {node.opset}")
    for position, value in enumerate(node.values):
        formal = schema.inputs[min(position, len(schema.inputs) - 1)]
        if formal.option.name != "Optional":
            node.require(position)
        if isinstance(value, relax.Tuple) and not any("seq" in kind for kind in formal.types):
            raise SchedlibError("it does not take sequences")
    for name, attribute in schema.attributes.items():
        if attribute.required and name not in node.attributes:
            raise SchedlibError(f"it lacks the attribute {name}")
        if isinstance(dict(node.attributes).get(name), bytes) and attribute.type.name != "STRING":
            raise SchedlibError(f"its attribute {name} must not be a string")


def _check_honoured(node: Node, schema: Any, count: int) -> None:
    if node.wants(*range(count, len(node.wanted))):
        raise SchedlibError(f"only its first {count} of {len(node.wanted)} outputs are supported")
    ignored = node.attributes.read | NO_EFFECT.get(node.proto.op_type, set()) | {"consumed_inputs"}
    for attribute in node.proto.attribute:
        if attribute.name in ignored:
            continue
        declared = schema.attributes.get(attribute.name) if schema else None
        default = declared and declared.default_value.name and declared.default_value
        if not default or helper.get_attribute_value(default) != helper.get_attribute_value(
            attribute
        ):
            raise SchedlibError(f"{attribute.name}={node.get(attribute.name)!r} is not supported")
