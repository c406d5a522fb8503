"""Each function's arguments, from the inputs that a user gives for the whole."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm
from tvm import ir, relax, tirx

from schedlib.analysis.ir import dtype_of, prim_funcs, static, written_parameters
from schedlib.analysis.tunability import symbols_of
from schedlib.base.errors import SchedlibError
from schedlib.graph.call_sites import count_calls
from schedlib.graph.rewriter import shape_of
from schedlib.pipeline.modules import is_model, unscheduled_only
from schedlib.tuning.harness import Harness
from schedlib.tuning.samples import check_fits_in_memory, evaluate
from schedlib.tuning.verification import Sample, unscheduled_model
from schedlib.tuning.workers import CallFailed


def given_samples(mod: ir.IRModule, inputs: Any, harness: Harness) -> dict[str, list[Sample]]:
    """For each function, its first call."""
    return {name: [calls.first] for name, calls in given_calls(mod, inputs, harness).items()}


@dataclass(frozen=True)
class GivenCalls:
    first: Sample
    later: list[dict[int, Any]]  # what each reads, by position, but for constants


def given_calls(mod: ir.IRModule, inputs: Any, harness: Harness) -> dict[str, GivenCalls]:
    if not is_model(mod):
        name, sample = lone_sample(mod, inputs)
        return {name: GivenCalls(sample, [])}
    params = mod["main"].params
    arrays = list(checked_inputs(inputs, params, required=params).values())
    try:
        calls = harness.call(recorded_calls, ir.save_json(mod), arrays)
    except CallFailed as failure:
        raise SchedlibError(f"The original model does not run on inputs: {failure}") from failure
    return {
        name: GivenCalls(_sample(name, mod[name], first), later)
        for name, (first, *later) in calls.items()
    }


def lone_sample(mod: ir.IRModule, inputs: Any) -> tuple[str, Sample]:
    """The name of a module's one function, and what `inputs` give it."""
    if len(functions := prim_funcs(mod)) != 1:
        raise SchedlibError("inputs are for a Relax module with a main, or for a lone PrimFunc.")
    ((name, func),) = functions.items()
    read_only = [p for i, p in enumerate(func.params) if i not in written_parameters(func)]
    return name, _sample(name, func, checked_inputs(inputs, func.params, required=read_only))


def recorded_calls(serialized: str, arrays: list[Any]) -> dict[str, list[dict[int, Any]]]:
    """Run the unscheduled model, and keep the arguments of each call. Called in a worker."""
    mod = ir.load_json(serialized)
    functions, constants = unscheduled_only(prim_funcs(mod)), count_calls(mod)[1]
    calls: dict[str, list[dict[int, Any]]] = {}

    def watch(_: Any, name: str, before: bool, __: Any, *arguments: Any) -> int:
        if before and name in functions:
            written = written_parameters(func := functions[name])
            skipped = [*written, *constants[name]] if name in calls else []
            kept = {
                position: value.numpy() if isinstance(value, tvm.runtime.Tensor) else value
                for position, value in enumerate(arguments[: len(func.params)])
                if position not in skipped
            }
            for position in kept.keys() & written:  # Only its shape is of use.
                kept[position] = np.full_like(kept[position], 77)
            calls.setdefault(name, []).append(kept)
        return int(relax.VMInstrumentReturnKind.NO_OP)

    vm = unscheduled_model(mod)
    vm.set_instrument(watch)
    vm["main"](*(tvm.runtime.tensor(a) if isinstance(a, np.ndarray) else a for a in arrays))
    return calls


def checked_inputs(
    inputs: Any, params: Sequence[ir.Var], required: Iterable[ir.Var]
) -> dict[int, Any]:
    """By position. A sequence skips the outputs, unless it has every parameter."""
    names, required = [str(param.name) for param in params], set(required)
    needed = [position for position, param in enumerate(params) if param in required]
    if isinstance(inputs, Mapping):
        if unknown := [name for name in inputs if names.count(name) != 1]:
            raise SchedlibError(f"inputs has {unknown[0]!r}, but the parameters are {names}.")
        given = {names.index(name): value for name, value in inputs.items()}
    else:
        values = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
        positions = range(len(params)) if len(values) == len(params) else needed
        if len(values) != len(positions):
            wanted = [names[position] for position in needed]
            raise SchedlibError(f"inputs has {len(values)} arrays, for the parameters {wanted}.")
        given = dict(zip(positions, values, strict=True))
    if missing := [names[position] for position in needed if position not in given]:
        raise SchedlibError(f"inputs lacks {missing[0]!r}.")
    return {position: _as_argument(given[position], params[position]) for position in sorted(given)}


def _as_argument(value: Any, param: ir.Var) -> Any:
    array = np.asarray(value.numpy() if hasattr(value, "numpy") else value)
    is_tensor = isinstance(param.ty, relax.TensorType)
    dtype = str(param.ty.dtype) if is_tensor else dtype_of(param)
    is_float = array.dtype.kind == "f" or "float" in array.dtype.name
    if not (np.can_cast(array.dtype, dtype, "same_kind") or (is_float and "float" in dtype)):
        raise SchedlibError(f"Input {str(param.name)!r} is {array.dtype}, not {dtype}.")
    if not is_tensor and not tirx.is_buffer_var(param):
        return array.astype(dtype).item()
    shape = shape_of(param) if is_tensor else list(param.ty.shape)
    sizes = [static(extent) for extent in shape or []]
    fits = all(size in (None, n) for size, n in zip(sizes, array.shape, strict=False))
    if shape is not None and not (fits and len(shape) == array.ndim):
        raise SchedlibError(
            f"Input {str(param.name)!r} has the shape {list(array.shape)}, not {shape}."
        )
    return array.astype(dtype, order="C")


def _sample(name: str, func: tirx.PrimFunc, given: dict[int, Any]) -> Sample:
    symbols = symbols_of(func)
    extents: list[tuple[ir.Expr, int]] = []
    for position, value in given.items():
        if tirx.is_buffer_var(param := func.params[position]):
            extents += zip(param.ty.shape, value.shape, strict=True)
        else:
            extents += [(param, value)] if param in set(symbols) else []
    sizes = {extent: size for extent, size in extents if isinstance(extent, ir.Var)}
    if missing := [symbol for symbol in symbols if symbol not in sizes]:
        raise SchedlibError(f"inputs do not decide {missing[0].name}. Give the outputs too.")
    for extent, size in extents:
        if evaluate(extent, sizes) != size:
            raise SchedlibError(
                f"inputs give {extent} as both {size} and {evaluate(extent, sizes)}."
            )
    check_fits_in_memory(name, func, sizes)
    return Sample({position: sizes[symbol] for position, symbol in enumerate(symbols)}, given)
