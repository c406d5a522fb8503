"""Running both sides of a region as they are written, on this machine. Called in a worker.

That checks a form alone. Its functions' schedules are checked like any others.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np
import tvm
from tvm import ir, relax

from schedlib import graph
from schedlib.analysis.ir import dtype_of, find, prim_funcs
from schedlib.base.errors import TVM_ERRORS, SchedlibError, summarize
from schedlib.graph.differences import SIZE
from schedlib.graph.rewriter import arrays_of, shape_of
from schedlib.target.resolve import resolve_target
from schedlib.tuning.replay import calls_at, sites_of
from schedlib.tuning.samples import Kind, Sampler, Sizes, evaluate, is_short_float
from schedlib.tuning.sizes import Wanted, is_valid, timed_sizes
from schedlib.tuning.verification import Case, Expected, Reference, largest, unscheduled_model

# Shares of the largest output: for sums in another order, and at most for a step of rounding.
_TOLERANCE, _STEP = 1e-4, 1 / 32
_STEPPED_SHARE = 0.01  # of the outputs, which a byte that is rounded the other way may reach
Runner = Callable[[list[Any]], list[np.ndarray]]


def region_reference(serialized: str, wanted: Wanted) -> Reference:
    mod = _prepared(serialized)
    shapes = [shape_of(param) or [] for param in mod["main"].params if param.name == SIZE]
    symbols = {shape[-1]: len(shape) == 1 for shape in shapes}
    types = {dtype_of(x) for f in prim_funcs(mod).values() for x in find(f.body, ir.TensorLoad)}
    cases = [
        Case(arguments, {i: _answer(output, types) for i, output in enumerate(outputs)}, "result")
        for arguments, outputs in made_up_runs(mod, plain_runner(mod), symbols, wanted)
    ]
    return Reference(cases)


def region_mistake(serialized: str, reference: Reference) -> str | None:
    run = plain_runner(_prepared(serialized))
    mistakes = (case.mistake(run(case.arguments).__getitem__) for case in reference.cases)
    return next(filter(None, mistakes), None)


def plain_runner(mod: ir.IRModule) -> Runner:
    main = unscheduled_model(mod)["main"]
    return lambda arguments: arrays_of(main(*map(tvm.runtime.tensor, arguments)))


def made_up_runs(
    mod: ir.IRModule,
    run: Runner,
    symbols: Mapping[ir.Var, bool],
    wanted: Wanted,
    usual: int | None = None,
) -> list[tuple[list[np.ndarray], list[np.ndarray]]]:
    """Inputs and results, at the sizes that are asked, or else at so many of the `usual` ones."""
    calls = partial(calls_at, mod)
    # Sizes that all differ show one symbol that was taken for another.
    unequal = {symbol: 3 + 2 * position for position, symbol in enumerate(symbols)}
    choices = [unequal] if symbols and all(is_valid(*call) for call in calls(unequal)) else []
    asked = {name: sizes for name, sizes in wanted.items() if all(sizes)}
    runs, cause = [], "none of the usual sizes is valid for it, so give sizes"
    for sizes in [*choices, *timed_sizes(symbols, asked, calls)[: None if asked else usual]]:
        try:
            for positive in (False, True):
                outputs = run(arguments := made_up_inputs(mod, sizes, positive))
                if all(np.isfinite(output).all() for output in outputs):
                    break
            runs.append((arguments, outputs))
        except TVM_ERRORS as error:  # The model may never meet these sizes.
            cause = summarize(error)
    if not runs:
        raise SchedlibError(cause)
    return runs


def _prepared(serialized: str) -> ir.IRModule:
    return graph.prepare(ir.load_json(serialized), resolve_target("llvm"))


def made_up_inputs(mod: ir.IRModule, sizes: Sizes, positive: bool) -> list[np.ndarray]:
    """Each input as the first function to read it would get it, so that indices are valid."""
    drawn: dict[Any, Any] = {}
    for seed, site in enumerate(sites_of(mod, sizes)):
        values = Sampler(mod[site.name], site.sizes, seed).arguments(Kind.RANDOM, positive)
        drawn = dict(zip(site.values, values, strict=True)) | drawn

    def made_up(param: relax.Var) -> np.ndarray:
        shape = [evaluate(extent, sizes) for extent in shape_of(param) or []]
        values = np.asarray(drawn.get(param, 1))
        if values.dtype == "int64" and (values < 0).any():  # It may yet become an index.
            values = values % 2
        return np.resize(values, shape).astype(str(param.ty.dtype))

    return [*map(made_up, mod["main"].params)]


def _answer(output: np.ndarray, types: set[str]) -> Expected:
    """`types` are those that the region reads. Whatever it rounds to may go the other way."""
    if not any("float" in dtype for dtype in types) or output.dtype.kind == "b":
        return Expected(output, output)
    if output.dtype.kind in "iu":
        return Expected(output, output, step=1, stepped_share=_STEPPED_SHARE)
    short = [4 * float(ml_dtypes.finfo(dtype).eps) for dtype in filter(is_short_float, types)]
    scale = largest(output.astype("float64"))
    step = _STEP * scale if any(dtype.endswith("int8") for dtype in types) else 0
    absolute = min(max([_TOLERANCE, *short]), _STEP) * scale
    return Expected(output, output, absolute, step=step, stepped_share=_STEPPED_SHARE)
