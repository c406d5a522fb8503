"""TVM's importer with our table, each result checked against the type that PyTorch inferred."""

import operator
import re
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import tvm
from torch import fx
from torch._higher_order_ops.effects import with_effects
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree
from tvm import ir, relax, sym, tirx
from tvm.relax import op
from tvm.relax.frontend.torch.exported_program_translator import ExportedProgramImporter

from schedlib.base import signature
from schedlib.base.errors import FAULTS, SchedlibError
from schedlib.frontends.emitter import Emitter, dims, has_shape, reason_for
from schedlib.frontends.extents import Extents, is_size
from schedlib.frontends.torch import arithmetic, layers, movement, searches  # noqa: F401
from schedlib.frontends.torch.branches import missed_guards
from schedlib.frontends.torch.guards import condition, guards_of
from schedlib.frontends.torch.programs import can_decompose, decomposed
from schedlib.frontends.torch.sizes import SYMBOLIC, Sizes
from schedlib.frontends.torch.table import TVMS_OWN, Call, converts, dtype_name
from schedlib.graph.rewriter import shape_of

_KNOWN = {
    name if "." in name.removeprefix("prims.") else f"{name}.default"
    for name in (*converts, *TVMS_OWN)
}
# About types, which are fixed here, or that a size is not negative, which each use checks.
_HINTS = ("_assert_tensor_metadata.default", "sym_constrain_range_for_size.default")
_CHECK = "_assert_scalar.default"  # a `torch._check` on sizes
_ITEMS = ("item.default", "_local_scalar_dense.default")
_SHIFTED = ("aten._log_softmax.default", "aten.logsumexp.default")
_DTYPES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64".split()  # noqa: SIM905
_MISSING = object()  # a refused operator's result, where it can have no stand-in
_MOST_ROUNDS = 4
_MOST_GROWTH = 2**16  # elements that folding may add to the constants, for one operator


def import_program(program: ExportedProgram, shapes: Mapping[str, Any], source: Any) -> ir.IRModule:
    """Decomposing traces the whole model again, so it is left out where nothing needs it."""
    traced, guards = program, guards_of(program)  # Decomposing drops those read from a file.
    if not all(map(_is_ready, program.graph.nodes)):
        program = _in_known_operators(program)
    specs = program.graph_signature.output_specs
    if effects := program.graph.find_nodes(op="call_function", target=with_effects):
        raise SchedlibError(f"Cannot import {effects[0].args[1]}, which has side effects.")
    if changed := [str(spec.target) for spec in specs if spec.kind != OutputKind.USER_OUTPUT]:
        raise SchedlibError(
            f"The model changes {', '.join(changed[:3])} in place, and a compiled one keeps no "
            "state. Call eval() first, and leave the inputs as they are."
        )
    if isinstance(source, torch.nn.Module) and not isinstance(source, fx.GraphModule):
        guards += missed_guards(source, traced)
    return _Importer(program, shapes).module([*guards, *guards_of(program)])


def _in_known_operators(program: ExportedProgram) -> ExportedProgram:
    """What is left by PyTorch's usual decompositions goes through its others, if that is enough.

    Otherwise it is left, so that the error names what the user wrote.
    """
    first = program = decomposed(program, _KNOWN)
    for _ in range(_MOST_ROUNDS):
        unknown = {node.target for node in program.graph.nodes if not _is_ready(node)}
        if not unknown:
            return program
        if not all(map(can_decompose, unknown)):
            break
        try:
            program = decomposed(program, _KNOWN, unknown)
        except SchedlibError:  # The importer refuses those operators by name.
            break
    return first


def _is_ready(node: fx.Node) -> bool:
    is_size = isinstance(node.meta.get("val"), SYMBOLIC)
    return (
        node.op != "call_function"
        or is_size
        or _name(node) in (*_KNOWN, *_HINTS, _CHECK, "getitem")
    )


def _name(node: fx.Node) -> str:
    """A user's own operator may be called as one of PyTorch's is."""
    if str(node.target) == "aten.amax.default" and str(node.meta.get("original_aten")) in _SHIFTED:
        return "peak.default"
    space = getattr(node.target, "namespace", "aten")
    return node.target.__name__ if space == "aten" else f"{space}.{node.target.__name__}"


class _Importer(ExportedProgramImporter):
    def __init__(self, program: ExportedProgram, shapes: Mapping[str, Any]):
        super().__init__()
        self.block_builder = relax.BlockBuilder()
        self._extents = Extents(self.block_builder)
        self._program, self._sizes = program, Sizes(program, shapes, self._extents)
        self._fixed: dict[fx.Node, Any] = {}  # PyTorch's values, where no input affects them
        self._copies: dict[Any, ir.Expr] = {}
        self._memo: dict[Any, Any] = {}
        self._firsts: dict[str, fx.Node] = {}
        self._twins: dict[fx.Node, fx.Node] = {}  # the first node that computes the same
        self._faults: dict[str, None] = {}

    def module(self, guards: list[str]) -> ir.IRModule:
        builder, params = self.block_builder, self._declare_inputs()
        attributes = {signature.INPUT_NAMES: [p.name for p in params]}
        with builder.function("main", params, attributes):
            with builder.dataflow():
                self._assume_guards(guards)
                self._match_derived_sizes()
                for node in self._program.graph.nodes:
                    if node.op == "call_function":
                        self._visit(node)
                names, results = self._results()
                result = builder.emit_output(results[0] if len(results) == 1 else ir.Tuple(results))
            builder.emit_func_output(result)
        if self._faults:
            raise SchedlibError(
                f"Cannot import these parts of the model: {'; '.join(self._faults)}."
            )
        mod = builder.get()
        main = relax.analysis.remove_all_unused(mod["main"])
        found = {signature.OUTPUT_NAMES: names, signature.LIMITS: self._sizes.limits()}
        mod["main"] = main.with_attr(found | {signature.LAYERS: list(self._layers())})
        return mod

    def _layers(self) -> Iterator[list[Any]]:
        """Each use of a matrix or a filter, under the name of the module that owns it."""
        names = self._program.graph_signature.inputs_to_parameters
        for node in self._program.graph.nodes:
            for source in node.all_input_nodes:
                if source.name in names and (weights := source.meta["val"]).ndim > 1:
                    yield [names[source.name].removesuffix(".weight"), int(weights.numel())]

    def _declare_inputs(self) -> list[ir.Var]:
        program, params = self._program, []
        weights = {**program.state_dict, **program.constants}
        nodes = program.graph.find_nodes(op="placeholder")
        for node, spec in zip(nodes, program.graph_signature.input_specs, strict=True):
            example = node.meta.get("val")
            if spec.kind != InputKind.USER_INPUT:
                self._fixed[node] = weights.get(spec.target)
            elif isinstance(example, torch.Tensor) and dtype_name(example.dtype) in _DTYPES:
                shape = self._sizes.declare(node.name, example)
                ty = relax.TensorType(shape, dtype_name(example.dtype))
                params.append(relax.Var(node.name, ty))
                self.env[node] = params[-1]
            elif isinstance(example, (torch.Tensor, *SYMBOLIC)):
                kind = getattr(example, "dtype", "a number that varies")
                raise SchedlibError(f"Input {node.name!r} is {kind}, which cannot be imported.")
            else:  # The export holds for this value alone.
                self._fixed[node] = getattr(spec.arg, "value", example)
        self._sizes.check_given_names()
        return params

    def _assume_guards(self, guards: list[str]) -> None:
        self._sizes.assume_limits()
        nodes = self._program.graph.find_nodes(op="placeholder")
        specs = zip(nodes, self._program.graph_signature.input_specs, strict=True)
        inputs = [node for node, spec in specs if spec.kind == InputKind.USER_INPUT]
        shapes = [dims(self.env[node]) if node in self.env else [] for node in inputs]
        for guard in guards:
            text = re.sub(r"sizes\[(\d+)\]", lambda m: f"{inputs[int(m[1])].name}.shape", guard)
            try:
                self._extents.assume(condition(guard, shapes), "other sizes")
            except SchedlibError as error:
                self._faults[f"the export's guard {text} ({error})"] = None

    def _match_derived_sizes(self) -> None:
        """An input of 4·n rows is taken with any number, and then checked and seen as 4·n."""
        for node, param in list(self.env.items()):
            if not has_shape(param, self._sizes.shape(node.meta["val"])):
                ty = relax.TensorType(self._sizes.shape(node.meta["val"]), param.ty.dtype)
                self.env[node] = self.block_builder.match_cast(param, ty)

    def _visit(self, node: fx.Node) -> None:
        name, example = _name(node), node.meta.get("val")
        try:
            if isinstance(example, SYMBOLIC):
                self._read_size(node, example)
                self._note_size(node, example)
            elif name == _CHECK:
                holds = (
                    self._value(node.args[0]) if isinstance(node.args[0], fx.Node) else node.args[0]
                )
                if holds is not _MISSING:
                    self._extents.assume(
                        holds if isinstance(holds, ir.Expr) else tirx.const(holds), node.args[1]
                    )
            elif name in _HINTS or self._fold(node):
                return
            elif node.target is operator.getitem:
                self.env[node] = self._item_of(*node.args)
            elif name in _KNOWN:
                twin = self._firsts.setdefault(self._key(node), node)
                self._twins[node] = twin
                self.env[node] = self._converted(node, name) if twin is node else self.env[twin]
            else:
                self._refuse(node, name)
        except (SchedlibError, *FAULTS) as error:
            self._refuse(node, f"{name} ({reason_for(error)})")

    def _key(self, node: fx.Node) -> str:
        """Each layer of a transformer may compute the same mask again."""
        arguments = fx.node.map_arg((node.args, node.kwargs), lambda n: self._twins.get(n, n))
        return f"{_name(node)}{arguments}"

    def _read_size(self, node: fx.Node, example: Any) -> None:
        """That of `item`. A symbol is never negative, so it is a difference of two."""
        if _name(node) in _ITEMS and isinstance(example, torch.SymInt):
            emit = Emitter(self.block_builder, self._extents, "item")
            if (value := self._value(node.args[0])) is not _MISSING:
                self._sizes.define(example, emit.sizes_in(value, 1, "item")[0])

    def _note_size(self, node: fx.Node, example: Any) -> None:
        size = self._sizes.of(example)
        (self.env if isinstance(size, ir.Expr) else self._fixed)[node] = size

    def _refuse(self, node: fx.Node, fault: str) -> None:
        """Go on with a stand-in, so that one error can list every fault."""
        self._faults[fault] = None
        self.env[node], example = _MISSING, node.meta.get("val")
        if (
            isinstance(example, torch.Tensor)
            and self._sizes.knows(example)
            and (dtype := dtype_name(example.dtype)) in _DTYPES
        ):
            self.env[node] = self.block_builder.emit(op.zeros(self._sizes.shape(example), dtype))

    def _item_of(self, source: fx.Node, position: int) -> Any:
        items = self.env[source]
        if items is _MISSING:
            return items
        if position >= len(items):
            raise SchedlibError(f"result {position + 1} of {_name(source)}")
        return items[position]

    def _fold(self, node: fx.Node) -> bool:
        """Let PyTorch compute what no input affects, unless that is random or bloats the model."""
        sources, target = node.all_input_nodes, node.target
        is_pure = target is operator.getitem or (
            getattr(target, "namespace", "") == "aten"
            and (torch.Tag.nondeterministic_seeded not in target.tags)
        )
        if not is_pure or not all(source in self._fixed for source in sources):
            return False
        growth = _elements(node.meta.get("val")) - _elements([self._fixed[s] for s in sources])
        if growth > _MOST_GROWTH and _name(node) in _KNOWN:
            return False
        self._twins[node] = self._firsts.setdefault(self._key(node), node)
        arguments, keywords = fx.node.map_arg((node.args, node.kwargs), self._fixed.get)
        with torch.no_grad():
            self._fixed[node] = target(*arguments, **keywords)
        return True

    def _converted(self, node: fx.Node, name: str) -> Any:
        arguments, keywords = _by_schema(node)
        examples = [e for e in pytree.tree_leaves(node.meta["val"]) if e is not None]
        values = pytree.tree_map_only(fx.Node, self._value, (arguments, keywords))
        if any(value is _MISSING for value in pytree.tree_leaves(values)):
            return _MISSING
        if not examples:
            return []
        if (dtype := dtype_name(examples[0].dtype)) not in _DTYPES:
            raise SchedlibError(f"a result of {dtype}")
        emitter = self.block_builder, self._extents, name.removeprefix("prims.").partition(".")[0]
        found = [size for example in examples for size in self._sizes.from_data(example)]
        shapes, promoted = list(map(self._sizes.shape, examples)), _promoted(arguments) or dtype
        emit = Call(*emitter, shapes, dtype, promoted, self._memo, found)
        for extent in emit.shape:
            self._extents.assume_at_most(0, extent)
        if all(any(is_size(n, 0) for n in example.shape) for example in examples):
            results = [op.zeros(self._sizes.shape(x), dtype_name(x.dtype)) for x in examples]
        elif converter := converts.get(name.removesuffix(".default")):
            result = converter(emit, *values[0], **values[1])
            results = result if isinstance(result, list) else [result]
        else:
            results = [self.convert_map[name](SimpleNamespace(args=arguments, kwargs=keywords))]
        if emit.found:
            raise SchedlibError("a size that depends on the data")
        is_many = isinstance(node.meta["val"], tuple | list)
        checked = [self._checked(emit, *pair) for pair in zip(results, examples, strict=False)]
        return checked if is_many else checked[0]

    def _checked(self, emit: Call, value: ir.Expr, example: torch.Tensor) -> ir.Expr:
        """In PyTorch's own terms for its shape, so that no later operator must prove them equal."""
        value, shape = emit.cast(value, dtype_name(example.dtype)), self._sizes.shape(example)
        if shape_of(value) is not None:
            if has_shape(value, shape):
                return value
            pairs = list(zip(dims(value), shape, strict=False))
            if value.ty.ndim != len(shape) or any(
                type(a) is type(b) is int and a != b for a, b in pairs
            ):
                raise SchedlibError(f"TVM gives the shape {dims(value)} for {shape}")
            extents = zip(value.ty.shape.values, relax.ShapeExpr(shape).values, strict=True)
            if all(sym.Analyzer().can_prove_equal(a, b) for a, b in extents):
                return value
        return self.block_builder.match_cast(value, relax.TensorType(shape, value.ty.dtype))

    def _value(self, node: fx.Node) -> Any:
        if node not in self.env:
            self.env[node] = pytree.tree_map_only(torch.Tensor, self._constant, self._fixed[node])
        return self.env[node]

    def _constant(self, tensor: torch.Tensor) -> ir.Expr:
        """A copy, so that training on does not change the module. Tied weights share one."""
        if (dtype := dtype_name(tensor.dtype)) not in _DTYPES or tensor.is_meta:
            raise SchedlibError(f"a weight of {dtype} on the device {tensor.device}")
        tensor = tensor.detach().to_dense().cpu()
        key = (tensor.const_data_ptr(), tensor.shape, tensor.stride(), dtype)
        if key not in self._copies:
            copy = tvm.runtime.empty(tuple(tensor.shape), dtype)
            torch.from_dlpack(copy).copy_(tensor)
            self._copies[key] = relax.const(copy, dtype)
            self._memo[key] = tensor  # While it lives, no other has its address.
        return self._copies[key]

    def _results(self) -> tuple[list[str], list[ir.Expr]]:
        """An output that is None is left out."""
        names, results = [], []
        (nodes,) = self._program.graph.output_node().args
        for name, node in zip(_output_names(self._program), nodes, strict=True):
            value = self._value(node) if isinstance(node, fx.Node) else node
            if value is None or value is _MISSING:
                continue
            if not isinstance(getattr(value, "ty", None), relax.TensorType):
                self._faults[f"the output {name}, which is not a tensor"] = None
                continue
            names.append(name)
            results.append(value)
        if not results and not self._faults:
            raise SchedlibError("The model returns no tensor.")
        return names, results


def _by_schema(node: fx.Node) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Every argument, with its default if it was left out, and by position unless it cannot be."""
    arguments, keywords = list(node.args), {}
    for parameter in node.target._schema.arguments[len(arguments) :]:
        value = node.kwargs.get(parameter.name, parameter.default_value)
        if parameter.kwarg_only:
            keywords[parameter.name] = value
        else:
            arguments.append(value)
    return tuple(arguments), keywords


def _promoted(arguments: tuple[Any, ...]) -> str | None:
    stand_ins = {torch.SymInt: 1, torch.SymFloat: 1.0, torch.SymBool: True}
    pair = [a.meta.get("val") if isinstance(a, fx.Node) else a for a in arguments[:2]]
    pair = [stand_ins.get(type(x), x) for x in pair]
    is_pair = len(pair) == 2 and all(isinstance(x, torch.Tensor | int | float) for x in pair)
    return dtype_name(torch.result_type(*pair)) if is_pair else None


def _elements(value: Any) -> float:
    sizes = [leaf.numel() for leaf in pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor)]
    return sum(size if isinstance(size, int) else np.inf for size in sizes)


def _output_names(program: ExportedProgram) -> Iterator[str]:
    """A dict's keys, as in Hugging Face's results; else positions."""

    def paths(spec: Any) -> Iterator[list[Any]]:
        if spec.is_leaf():
            yield []
        children = spec.children()
        is_keyed = isinstance(spec.context, list) and len(spec.context) == len(children)
        for key, child in zip(
            spec.context if is_keyed else range(len(children)), children, strict=True
        ):
            yield from ([key, *path] for path in paths(child))

    for position, path in enumerate(paths(program.call_spec.out_spec)):
        is_named = bool(path) and isinstance(path[0], str)
        yield ".".join(map(str, path)) if is_named else f"output_{position}"
