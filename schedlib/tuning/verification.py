"""The inputs that every candidate is run on, and the answers that the original function gives."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import tvm
from tvm import ir, relax, tirx
from tvm.target import Target

from schedlib.analysis.ir import prim_funcs, written_parameters
from schedlib.analysis.tunability import symbols_of
from schedlib.base.errors import DoesNotFit
from schedlib.finishing import as_written
from schedlib.finishing.mends.narrow_floats import with_float32_for
from schedlib.graph.form import Form
from schedlib.pipeline.index_checks import with_index_checks
from schedlib.pipeline.modules import unscheduled_only, with_functions
from schedlib.rules.recipe import new_schedule
from schedlib.schedules.program import Program
from schedlib.schedules.steps import fuse, reorder, split
from schedlib.target.resolve import resolve_target, target_config
from schedlib.tuning.samples import Kind, Sampler, is_short_float

# Inputs are disturbed by this many units in the last place, to see how far the outputs move.
_DISTURBANCE = 4
# A candidate may be this many times as far from the original as the disturbed run was.
_ALLOWANCE = 8
# And this many times as far from float32's answer as the original is, in 8 or 16 bits.
_ROUNDING_ALLOWANCE = 4
# Past this, a difference is a step in the function (a tie, a rounding) and not its noise.
_MAX_RELATIVE_NOISE = 0.02
# The most that a rough form may move an output, of the largest, and how many whole ones it may.
_MAX_ROUGH_ERROR, _ROUGH_STEPPED_SHARE = 0.05, 0.5
# With fewer outputs than this, one run says too little about the noise.
_FEW_OUTPUTS, _RUNS_FOR_FEW = 256, 8
_SLOW_REFERENCE = 10**7  # iterations

Run = Callable[[list[Any]], list[np.ndarray]]


@dataclass(frozen=True)
class Sample:
    """Where to run a function: its symbols' sizes by position, and any arguments that are given."""

    sizes: dict[int, int]
    given: dict[int, Any]


@dataclass(frozen=True)
class Expected:
    """An output is right if it is the original's, or a rounding of something near `exact`."""

    values: np.ndarray
    exact: np.ndarray
    absolute: float = 0
    relative: float = 0
    step: float = 0  # by which a few more may be off
    stepped_share: float = 0

    def accepts(self, got: np.ndarray) -> np.ndarray:
        right = self._is_near(got)
        if self.step and np.sum(~right) <= math.ceil(self.stepped_share * right.size):
            return replace(self, absolute=self.step)._is_near(got)
        return right

    def loosened(self, roughness: float) -> "Expected":
        """For a form that may be so many times less accurate."""
        if roughness == 1:
            return self
        most = _MAX_ROUGH_ERROR * largest(_widened(self.exact))
        if self.values.dtype.kind in "biu":
            return replace(self, step=max(self.step, most, 1), stepped_share=_ROUGH_STEPPED_SHARE)
        return replace(self, absolute=max(self.absolute, min(self.absolute * roughness, most)))

    def _is_near(self, got: np.ndarray) -> np.ndarray:
        right = (got == self.values) | ((got != got) & (self.values != self.values))
        if not (self.absolute or self.relative):
            return right | (got == self.exact)
        exact = _widened(self.exact)
        with np.errstate(all="ignore"):
            slack = self.absolute + self.relative * np.abs(exact)
            low, high = exact - slack, exact + slack
            if is_short_float(str(got.dtype)):
                low, high = (_widened(bound.astype(got.dtype)) for bound in (low, high))
            return right | ((low <= _widened(got)) & (_widened(got) <= high))


@dataclass(frozen=True)
class Case:
    arguments: list[Any]  # outputs hold poison
    answers: dict[int, Expected]  # by position
    kind: str = "parameter"  # of what has the positions

    def mistake(self, output: Callable[[int], np.ndarray]) -> str | None:
        """What is wrong with a candidate's outputs, if anything."""
        for position, answer in self.answers.items():
            right = answer.accepts(got := output(position))
            if not right.all():
                at = tuple(map(int, np.unravel_index(np.argmin(right), right.shape)))
                return (
                    f"{right.size - right.sum()} of {right.size} values of {self.kind} {position} "
                    f"are wrong, such as {got[at]} for {answer.values[at]} at {list(at)}"
                )
        return None


@dataclass(frozen=True)
class Reference:
    cases: list[Case]

    @property
    def nbytes(self) -> int:
        arrays = [a for case in self.cases for a in case.arguments]
        arrays += [answer.values for case in self.cases for answer in case.answers.values()]
        return sum(np.asarray(array).nbytes for array in arrays)

    def in_form(
        self, form: Form | None, converters: Mapping[int, Callable[[Any], Any]]
    ) -> "Reference":
        """For code in another form, which may be rougher, and take some arguments converted."""
        roughness = form.roughness if form else 1

        def convert(case: Case) -> Case:
            values = [
                converters[p](a) if p in converters else a for p, a in enumerate(case.arguments)
            ]
            answers = {p: answer.loosened(roughness) for p, answer in case.answers.items()}
            return Case(values, answers, case.kind)

        return Reference([*map(convert, self.cases)])


def compute_reference(original: str, *samples: Sample) -> Reference:
    """Run a serialized function on this machine. Called in a worker."""
    func = ir.load_json(original).with_attr("global_symbol", "main")
    symbols, written = symbols_of(func), written_parameters(func)
    run = run_exactly = _runner(func, written, any(sample.given for sample in samples))
    if short_floats := Sampler(func, {}).short_floats:
        run_exactly = _runner(with_float32_for(func, short_floats), written)
    cases = []
    for sample in samples or [Sample({}, {})]:
        sampler = Sampler(func, {symbols[position]: n for position, n in sample.sizes.items()})
        cases += _cases(sampler, sample, written, run, run_exactly)
    return Reference(cases)


def _cases(
    sampler: Sampler, sample: Sample, written: list[int], run: Run, run_exactly: Run
) -> list[Case]:
    cases = []
    for kind in [Kind.RANDOM] if sample.given else sampler.kinds():
        # Signed values show more faults, but a function such as `sqrt` needs positive ones.
        for positive in (False, True):
            drawn = sampler.arguments(kind, positive)
            arguments = [sample.given.get(i, values) for i, values in enumerate(drawn)]
            outputs = exact = run(arguments)
            if sampler.short_floats:
                exact = run_exactly(_in_float32(arguments))
            if sample.given or all(np.isfinite(output).all() for output in exact):
                break
        noise = _noise(run_exactly, _in_float32(arguments), exact, sampler)
        rounding = [0.0] * len(outputs)
        if sampler.short_floats:
            others = (sampler.arguments(kind, positive) for _ in range(_runs(outputs) - 1))
            pairs = [(outputs, exact), *((run(x), run_exactly(_in_float32(x))) for x in others)]
            rounding = np.max([[*map(_rounding_error, *pair)] for pair in pairs], 0).tolist()
        found = map(partial(_answer, sampler, kind), outputs, exact, noise, rounding)
        answers = dict(zip(written, found, strict=True))
        cases.append(Case(arguments, {p: a for p, a in answers.items() if a is not None}))
    return cases


def _answer(
    sampler: Sampler,
    kind: Kind,
    output: np.ndarray,
    exact: np.ndarray,
    noise: float,
    rounding: float,
) -> Expected | None:
    if output.dtype.kind in "biu":
        if sampler.short_floats and kind is not Kind.WHOLE:
            return None  # Coarse rounding moves it by any number of steps. Whole numbers check it.
        # Exact, unless it is a float rounded, and the original itself wavers by a step.
        return Expected(output, exact, max(1 if noise == 1 else 0, rounding))
    precision = float(np.finfo("float32" if sampler.uses_float32 else exact.dtype).eps)
    scale, depth = largest(exact), math.sqrt(sampler.longest_sum)
    absolute = min(_ALLOWANCE * noise, _MAX_RELATIVE_NOISE * scale) + _ROUNDING_ALLOWANCE * rounding
    # Integers cannot be disturbed, so the noise of a float sum of large ones is estimated.
    absolute += 4 * precision * scale * (1 + depth * (kind is Kind.WIDE))
    return Expected(output, exact, absolute, min(precision * (16 + 2 * depth), _MAX_RELATIVE_NOISE))


def _noise(
    run: Run, arguments: list[Any], outputs: list[np.ndarray], sampler: Sampler
) -> list[float]:
    """How far each output moves when the inputs move by a few units in the last place."""
    noise = [0.0] * len(outputs)
    if any(isinstance(a, np.ndarray) and a.dtype.kind == "f" for a in arguments):
        for _ in range(_runs(outputs)):
            moved = run([sampler.disturbed(argument, _DISTURBANCE) for argument in arguments])
            noise = [*map(max, noise, map(_distance, outputs, moved))]
    return noise


def _runs(outputs: list[np.ndarray]) -> int:
    return _RUNS_FOR_FEW if any(output.size < _FEW_OUTPUTS for output in outputs) else 1


def _rounding_error(output: np.ndarray, exact: np.ndarray) -> float:
    """Beyond that of the last rounding."""
    with np.errstate(all="ignore"):
        return _distance(output, exact.astype(output.dtype))


def unscheduled_model(mod: ir.IRModule) -> relax.VirtualMachine:
    """On this machine, with each function as it is written, and kept inside its tensors."""
    functions = unscheduled_only(prim_funcs(mod))
    checked = {name: with_index_checks(_as_reference(f), f) for name, f in functions.items()}
    return relax.VirtualMachine(_built_quickly(with_functions(mod, checked)), tvm.cpu())


def _as_reference(func: tirx.PrimFunc) -> tirx.PrimFunc:
    return as_written(_on_all_cores(func), resolve_target("llvm"))


def _built_quickly(code: ir.IRModule | tirx.PrimFunc) -> tvm.runtime.Executable:
    """It runs only a few times."""
    return tvm.compile(code, Target(target_config(resolve_target("llvm")) | {"opt-level": 2}))


def _runner(func: tirx.PrimFunc, written: Sequence[int], checks_indices: bool = False) -> Run:
    plain = _as_reference(func)
    kernel = _built_quickly(with_index_checks(plain, func) if checks_indices else plain)["main"]

    def run(arguments: list[Any]) -> list[np.ndarray]:
        tensors = [tvm.runtime.tensor(a) if isinstance(a, np.ndarray) else a for a in arguments]
        kernel(*tensors)
        return [tensors[position].numpy() for position in written]

    return run


def _on_all_cores(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """The original, with threads for its large reductions. Each sum keeps its order."""
    try:
        program = Program(new_schedule(func), resolve_target())
    except DoesNotFit:
        return func
    sch = program.sch
    for stage in program.stages:
        is_static = all(axis.is_static for axis in stage.axes)
        is_slow = is_static and stage.guessed_iterations > _SLOW_REFERENCE
        if is_slow and stage.reduced and stage.spatial:
            loops = program.loops(stage)
            *outer, last = [loops[axis] for axis in stage.spatial]
            groups, members = split(sch, last, 16)
            reorder(sch, groups, *outer, *(loops[axis] for axis in stage.reduced), members)
            sch.parallel(fuse(sch, [groups, *outer]))
            sch.decompose_reduction(program.blocks[stage], loops[stage.reduced[0]])
    return sch.mod["main"]


def _in_float32(arguments: list[Any]) -> list[Any]:
    def is_short(value: Any) -> bool:
        return isinstance(value, np.ndarray) and is_short_float(str(value.dtype))

    return [value.astype("float32") if is_short(value) else value for value in arguments]


def _widened(values: np.ndarray) -> np.ndarray:
    return values if values.dtype in (np.float32, np.float64) else values.astype(np.float64)


def _distance(left: np.ndarray, right: np.ndarray) -> float:
    with np.errstate(all="ignore"):
        return largest(_widened(left) - _widened(right))


def largest(values: np.ndarray) -> float:
    return float(np.max(np.abs(values), where=np.isfinite(values), initial=0))
