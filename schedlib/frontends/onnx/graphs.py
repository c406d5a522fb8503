"""Queries on ONNX graphs: the order of their nodes, and the bodies of functions."""

import math
from collections.abc import Iterator, Sequence

import onnx
import onnx.inliner
from onnx import defs, helper

from schedlib.base.errors import SchedlibError

_INLINED = "schedlib.inlined"
_PASSES_ON = ("Transpose", "Identity", "Cast")
_WEIGHTS = {"Conv": 1, "Gemm": 1, "MatMul": 1, "Gather": 0} | dict.fromkeys(_PASSES_ON, 0)


def domain_of(item: onnx.NodeProto | onnx.OperatorSetIdProto) -> str:
    return "" if item.domain == "ai.onnx" else str(item.domain)


def opsets_of(owner: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {domain_of(entry): entry.version for entry in owner.opset_import}


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def reads(node: onnx.NodeProto) -> Iterator[str]:
    """Its inputs, and whatever its subgraphs name."""
    yield from filter(None, node.input)
    for graph in subgraphs(node):
        yield from (output.name for output in graph.output)
        for inner in graph.node:
            yield from reads(inner)


def all_nodes(nodes: Sequence[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from all_nodes(graph.node)


def may_branch(node: onnx.NodeProto) -> bool:
    has_axes = any(node.input[1:]) or bool(node.attribute)
    return node.op_type in ("If", "Loop", "Scan") or (node.op_type == "Squeeze" and not has_axes)


def is_random(node: onnx.NodeProto) -> bool:
    return bool(node.op_type.startswith(("Random", "Bernoulli")))


def needed_nodes(nodes: Sequence[onnx.NodeProto], outputs: Sequence[str]) -> list[onnx.NodeProto]:
    """Those that the outputs depend on, each after its operands, and otherwise as they stood."""
    writer = {name: i for i, node in enumerate(nodes) for name in node.output if name}
    before = [[writer[name] for name in reads(node) if name in writer] for node in nodes]
    needed, pending = set(), [writer[name] for name in outputs if name in writer]
    while pending:
        if (position := pending.pop()) not in needed:
            needed.add(position)
            pending += before[position]
    order: dict[int, None] = {}
    for first in sorted(needed):
        path = [first]
        while path:
            earlier = next((i for i in before[path[-1]] if i not in order), None)
            if earlier is None:
                order[path.pop()] = None
            elif earlier in path:
                raise SchedlibError(f"The graph has a cycle through {nodes[earlier].output[0]!r}.")
            else:
                path.append(earlier)
    return [nodes[position] for position in order]


def layers(graph: onnx.GraphProto) -> list[list[str | int]]:
    """The name and the count of weights of each product and embedding."""
    sizes = {tensor.name: math.prod(tensor.dims) for tensor in graph.initializer if tensor.dims[1:]}
    found: list[list[str | int]] = []
    for node in needed_nodes(graph.node, [output.name for output in graph.output]):
        weights = node.input[_WEIGHTS[node.op_type]] if node.op_type in _WEIGHTS else ""
        if weights in sizes and node.op_type in _PASSES_ON:
            sizes[node.output[0]] = sizes[weights]
        elif weights in sizes:
            found.append([node.name or weights, sizes[weights]])
    return found


def schema_of(node: onnx.NodeProto, opsets: dict[str, int]) -> defs.OpSchema | None:
    arguments = node.op_type, opsets.get(domain_of(node), 1), domain_of(node)
    return defs.get_schema(*arguments) if defs.has(*arguments) else None


def has_body(schema: defs.OpSchema | None) -> bool:
    return schema is not None and (schema.has_function or schema.has_context_dependent_function)


def body_of(
    node: onnx.NodeProto, schema: defs.OpSchema, types: Sequence[onnx.TypeProto]
) -> onnx.FunctionProto:
    """The function by which the standard defines an operator, for inputs of these types."""
    if schema.has_context_dependent_function:
        data = schema.get_context_dependent_function_with_opset_version(
            min(schema.context_dependent_function_opset_versions),
            node.SerializeToString(),
            [kind.SerializeToString() for kind in types],
        )
    else:
        data = schema.get_function_with_opset_version(min(schema.function_opset_versions))
    function = onnx.FunctionProto.FromString(data)
    defaults = [attribute.default_value for attribute in schema.attributes.values()]
    function.attribute_proto.extend(default for default in defaults if default.name)
    return function


def inlined(node: onnx.NodeProto, function: onnx.FunctionProto) -> onnx.GraphProto:
    """A graph with the inputs and outputs of one call, which holds the function's nodes."""
    call = helper.make_node(function.name, node.input, node.output, domain=_INLINED)
    attributes = {each.name: each for each in [*function.attribute_proto, *node.attribute]}
    call.attribute.extend(attributes.values())
    inputs = [onnx.ValueInfoProto(name=name) for name in dict.fromkeys(node.input) if name]
    outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
    model = helper.make_model(
        helper.make_graph([call], "call", inputs, outputs),
        opset_imports=[*function.opset_import, helper.make_opsetid(_INLINED, 1)],
        functions=[function],
    )
    model.functions[0].domain, model.functions[0].overload = _INLINED, ""
    return onnx.inliner.inline_local_functions(model).graph
