"""Running a whole model as `compile` builds it, against the module as it was given."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from tvm import ir, relax

from schedlib import graph
from schedlib.analysis.ir import find, op_name
from schedlib.base import signature
from schedlib.base.errors import SchedlibError, SchedlibWarning
from schedlib.graph.integers.values import BYTES, type_of
from schedlib.graph.rewriter import Graph, rewrite_graph, shape_of
from schedlib.pipeline import Pipeline
from schedlib.target.resolve import resolve_target
from schedlib.tuning import device
from schedlib.tuning.builder import Library, export
from schedlib.tuning.definitions import by_definition
from schedlib.tuning.given import checked_inputs
from schedlib.tuning.harness import PATIENT_SECONDS, Harness
from schedlib.tuning.region_checks import made_up_runs, plain_runner
from schedlib.tuning.runners import Run
from schedlib.tuning.samples import is_short_float
from schedlib.tuning.sizes import Wanted, model_symbols
from schedlib.tuning.verification import Case, Expected, Reference, largest
from schedlib.tuning.workers import CallFailed

# Shares of the largest output. With few bits, one value that is rounded the other way spreads.
_TOLERANCE, _ROUNDED_TOLERANCE = 1e-3, 0.1
_TIED_SHARE = 0.01  # of integer results, such as an argmax's, which a near tie may turn


class Unexpected(SchedlibError):
    """A model does not give the outputs that were given."""


@dataclass
class ModelCheck:
    plan: Callable[[ir.IRModule], Pipeline]  # what `compile` would do with a module
    harness: Harness
    wanted: Wanted

    def run(self, pipeline: Pipeline, inputs: Any, expected: Any) -> None:
        """Raises if the model is wrong. What cannot be checked adds to the pipeline's warnings."""
        mod, main = pipeline.given, pipeline.given["main"]
        arrays = None if inputs is None else checked_inputs(inputs, main.params, main.params)
        types = {type_of(x) for call in graph.calls_in(mod) for x in (call, *_operands(call))}
        has_few_bits = any(dtype in BYTES or is_short_float(dtype) for dtype in types)
        is_rounded = has_few_bits or pipeline.options.precision == "bfloat16"
        self._tolerance = _ROUNDED_TOLERANCE if is_rounded else _TOLERANCE
        library = self._library(pipeline)
        try:
            reference = self._reference(mod, None if arrays is None else [[*arrays.values()]])
        except CallFailed as failure:
            reference = None
            pipeline.warnings.append(
                f"The model as it was given does not run unscheduled: {failure}."
            )
        if reference and (mistake := self._mistake(library, reference)):
            layer = self._first_wrong_layer(mod, [case.arguments for case in reference.cases])
            raise SchedlibError(f"Wrong results from the model, first at {layer}: {mistake}.")
        if expected is not None and arrays is not None:
            outputs = _checked_outputs(expected, reference)
            case = _case([*arrays.values()], outputs, self._tolerance)
            if mistake := self._mistake(library, Reference([case])):
                raise _unexpected(main, case, reference, mistake)

    def _first_wrong_layer(self, mod: ir.IRModule, inputs: list[list[Any]]) -> str:
        """By halving: each try builds the model as far as one layer."""
        layers = _layers(mod["main"])
        low, high = 0, len(layers)
        while low < high:
            middle = (low + high) // 2
            part = _up_to(mod, [layer.var for layer in layers[: middle + 1]])
            if self._mistake(self._library(self.plan(part)), self._reference(part, inputs)):
                high = middle
            else:
                low = middle + 1
        return _described(layers, low) if low < len(layers) else "its outputs"

    def _library(self, pipeline: Pipeline) -> Library:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", SchedlibWarning)  # `verify` gives the whole model's.
            return export(pipeline.build()[0], self.harness.toolchain)

    def _reference(self, mod: ir.IRModule, inputs: list[list[Any]] | None) -> Reference:
        settings = inputs, self.wanted, self._tolerance
        return self.harness.call(_model_reference, ir.save_json(mod), *settings)

    def _mistake(self, library: Library, reference: Reference) -> str | None:
        try:
            run = Run(None, reference, device.check_model, (library,), PATIENT_SECONDS)
            return self.harness.run(run).mistake
        except CallFailed as failure:
            return str(failure)


def _layers(main: relax.Function) -> list[relax.Binding]:
    return [
        binding
        for block in main.body.blocks
        for binding in block.bindings
        if isinstance(binding.value, ir.Call) and shape_of(binding.var) is not None
    ]


def _described(layers: list[relax.Binding], position: int) -> str:
    call = layers[position].value
    name = next((callee.name_hint for callee in find(call, ir.GlobalVar)), op_name(call))
    return f"layer {position + 1} of {len(layers)}, {layers[position].var.name} = {name}"


def _unexpected(
    main: relax.Function, case: Case, reference: Reference | None, mistake: str
) -> Unexpected:
    """Of the outputs that differ, it names the one that is computed first."""
    own = reference.cases[0].answers if reference else {}
    wrong = [i for i in own if not case.answers[i].accepts(own[i].values).all()]
    if not wrong:
        return Unexpected(f"The model differs from what is expected: {mistake}.")
    layers = _layers(main)
    ends = _last_layers(main, layers)
    first = min(wrong, key=ends.__getitem__)
    names = main.attrs.get(signature.OUTPUT_NAMES, [])
    place = f"output {str(names[first])!r}" if len(names) == len(own) else f"output {first}"
    place += f", from {_described(layers, ends[first])}" if ends[first] >= 0 else ""
    mistakes = replace(case, answers={first: case.answers[first]}).mistake(lambda i: own[i].values)
    return Unexpected(
        f"The model differs from what is expected, first at {place}: {mistakes}. "
        "The module itself does, so look at how it was made."
    )


def _last_layers(main: relax.Function, layers: list[relax.Binding]) -> list[int]:
    """For each output, the position of the layer that ends it, or -1 if it has none."""
    positions = {layer.var: position for position, layer in enumerate(layers)}
    values = {binding.var: binding.value for binding in find(main.body, relax.Binding)}

    def last(value: ir.Expr) -> int:
        if value in positions:
            return positions[value]
        return max(map(last, find(values.get(value, []), ir.Var)), default=-1)

    def ends(value: ir.Expr) -> list[int]:
        if not isinstance(value.ty, relax.TupleType):
            return [last(value)]
        source = values.get(value, value)
        if isinstance(source, ir.Tuple):
            return [end for field in source.fields for end in ends(field)]
        is_alias = value in values and isinstance(source, ir.Var)
        return ends(source) if is_alias else [last(value)] * _count(value.ty)

    return ends(main.body.body)


def _count(ty: ir.Type) -> int:
    return sum(map(_count, ty.fields)) if isinstance(ty, relax.TupleType) else 1


def _model_reference(
    serialized: str, inputs: list[list[Any]] | None, wanted: Wanted, tolerance: float
) -> Reference:
    """Called in a worker."""
    mod = rewrite_graph(graph.in_dataflow(ir.load_json(serialized)), by_definition)
    mod = graph.legalize(mod, resolve_target("llvm"))
    run = plain_runner(mod)
    if inputs is None:
        runs = made_up_runs(mod, run, model_symbols(mod), wanted, usual=1)
    else:
        runs = [(arguments, run(arguments)) for arguments in inputs]
    return Reference([_case(arguments, outputs, tolerance) for arguments, outputs in runs])


def _case(arguments: list[Any], outputs: list[np.ndarray], tolerance: float) -> Case:
    def answer(output: np.ndarray) -> Expected:
        scale = largest(output.astype("float64"))
        if output.dtype.kind not in "biu":
            return Expected(output, output, tolerance * scale)
        steps = tolerance * scale if tolerance > _TOLERANCE else 0
        return Expected(
            output,
            output,
            steps,
            step=np.inf,
            stepped_share=_TIED_SHARE * (output.size >= 1 / _TIED_SHARE),
        )

    return Case(arguments, dict(enumerate(map(answer, outputs))), "output")


def _checked_outputs(expected: Any, reference: Reference | None) -> list[np.ndarray]:
    values = list(expected) if isinstance(expected, list | tuple) else [expected]
    arrays = [np.asarray(x.detach() if hasattr(x, "detach") else x) for x in values]
    if odd := [array for array in arrays if array.dtype.kind in "OSU"]:
        raise SchedlibError(f"expected must be arrays of numbers, not of {odd[0].dtype}.")
    shapes = [list(array.shape) for array in arrays]
    own = (
        [list(a.values.shape) for a in reference.cases[0].answers.values()] if reference else shapes
    )
    if shapes != own:
        raise SchedlibError(f"expected has the shapes {shapes}, but the outputs have {own}.")
    return arrays


def _operands(call: ir.Call) -> list[ir.Expr]:
    return [x for arg in call.args for x in (arg.fields if isinstance(arg, ir.Tuple) else [arg])]


def _up_to(mod: ir.IRModule, layers: list[ir.Var]) -> ir.IRModule:
    """It returns the last layer, and each that only later layers read, so no branch is missed."""
    known = set(layers)
    bindings = find(mod["main"].body, relax.Binding)
    read = {var for b in bindings if b.var in known for var in find(b.value, ir.Var)}
    ends, kept = known - read, []

    def keep(graph: Graph, call: Any) -> ir.Expr | None:
        if graph.binding not in ends:
            return None
        kept.append(graph.keep(value := graph.emit(call)))
        return value

    part = rewrite_graph(mod, keep, only="main", result=lambda: ir.Tuple(kept))
    return relax.transform.DeadCodeElimination()(part)
