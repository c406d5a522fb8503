"""A builder and a runner for stock MetaSchedule, which measure finished, checked code.

An artifact is a library, with a note beside it of its target and of its original function.
"""

import tempfile
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import msgspec
from tvm import ir
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms
from tvm.s_tir.meta_schedule.runner.local_runner import LocalRunnerFuture

from schedlib.base.errors import SchedlibError
from schedlib.base.options import Options
from schedlib.intrinsics.micro_kernels import MICRO_KERNELS
from schedlib.pipeline.outcomes import Subject
from schedlib.target.resolve import is_cpu, missing_here, resolve_target
from schedlib.tuning import device
from schedlib.tuning.budget import Budget
from schedlib.tuning.builder import Library, Toolchain
from schedlib.tuning.evidence import MARGIN
from schedlib.tuning.harness import (
    Harness,
    Job,
    build_all,
    builder_count,
    find_linker,
    open_harness,
)
from schedlib.tuning.racing import race
from schedlib.tuning.replay import Replay, ReplayWriter
from schedlib.tuning.runners import Run
from schedlib.tuning.space import original_of
from schedlib.tuning.tracker import Tracker
from schedlib.tuning.verification import Reference, compute_reference
from schedlib.tuning.workers import CallFailed, Pool

_RUN_SECONDS = 60
_RACE_SECONDS = 0.3  # at most, for a candidate that is close to the fastest
_NOTE = "note.json"


class _Note(msgspec.Struct, frozen=True):
    target: str
    original: str


@derived_object
class FinishingBuilder(ms.builder.PyBuilder):
    """Its workers start at the first batch, and last as long as it does."""

    def __init__(self, cross_compiler: str | None, vector_math: bool):
        self._cross_compiler, self._vector_math = cross_compiler, vector_math
        self._pool = Pool(0, budget := Budget(None, None))
        self._size = builder_count(budget)
        weakref.finalize(self, self._pool.close)

    def build(self, inputs: list[ms.builder.BuilderInput]) -> list[ms.builder.BuilderResult]:
        self._pool.grow(self._size)
        results = []
        for text, batch in groupby(inputs, lambda given: str(given.target)):
            target = resolve_target(text)
            is_foreign = is_cpu(target) and bool(missing_here(target))
            linker = find_linker(self._cross_compiler, is_foreign)
            toolchain = Toolchain(str(target), linker, self._vector_math, is_foreign, MICRO_KERNELS)
            functions = [func for given in batch for func in given.mod.functions.values()]
            libraries = build_all(self._pool, toolchain, [Job(func, []) for func in functions])
            for func, library in zip(functions, libraries, strict=True):
                note = _Note(str(target), str(ir.save_json(original_of(func))))
                results.append(_artifact(library, note))
        return results


def _artifact(library: Library | CallFailed, note: _Note) -> ms.builder.BuilderResult:
    if isinstance(library, CallFailed):
        return ms.builder.BuilderResult(None, str(library))
    path = Path(tempfile.mkdtemp(), f"candidate{library.suffix}")  # TVM removes the folder.
    path.write_bytes(library.contents)
    path.with_name(_NOTE).write_bytes(msgspec.json.encode(note))
    return ms.builder.BuilderResult(str(path), None)


@dataclass
class _Subject:
    """One function on one target. Its candidates are raced against the fastest so far."""

    harness: Harness
    reference: Reference
    replay: Replay
    best: tuple[Library, float] | None = None

    def measure(self, library: Library) -> float:
        if mistake := self._run(self.reference, device.check, library).mistake:
            raise CallFailed(mistake)
        heat = [("main", rival) for rival in [*(self.best or ())[:1], library]]
        result = self._run(self.replay, race, [heat], _RACE_SECONDS, True)
        if self.best is None:
            self.best = library, result.seconds(0)
            return self.best[1]
        gain, to_beat = result.gain(0, 1), self.best[1]
        if not gain.is_certain:  # TVM takes the least time, and luck must not decide that.
            return to_beat / min(gain.ratio, 1 - MARGIN)
        self.best = library, to_beat / gain.ratio
        return self.best[1]

    def _run(self, data: Reference | Replay, function: Callable[..., Any], *arguments: Any) -> Any:
        return self.harness.run(Run(None, data, function, arguments, _RUN_SECONDS, uploads=2))


@derived_object
class CheckingRunner(ms.runner.PyRunner):
    def __init__(self, tracker: Tracker | None, cross_compiler: str | None):
        self._tracker, self._cross_compiler = tracker, cross_compiler
        self._harnesses: dict[str, Harness] = {}
        self._subjects: dict[_Note, _Subject] = {}
        self._stack = ExitStack()
        weakref.finalize(self, self._stack.close)

    def run(self, inputs: list[ms.runner.RunnerInput]) -> list[ms.runner.RunnerFuture]:
        return [self._measure(Path(given.artifact_path)) for given in inputs]

    def _measure(self, path: Path) -> LocalRunnerFuture:
        if not path.with_name(_NOTE).exists():
            raise SchedlibError("schedlib.runner() needs schedlib.builder() as the builder.")
        try:
            subject = self._subject(
                msgspec.json.decode(path.with_name(_NOTE).read_bytes(), type=_Note)
            )
        except CallFailed as failure:
            return LocalRunnerFuture(None, f"the original function does not run: {failure}")
        try:
            seconds = subject.measure(Library(path.read_bytes(), path.suffix, {}))
        except CallFailed as failure:
            return LocalRunnerFuture(None, str(failure))
        return LocalRunnerFuture([seconds], None)

    def _subject(self, note: _Note) -> _Subject:
        if note.target not in self._harnesses:
            options, one_builder = Options(resolve_target(note.target)), Budget(None, 1)
            opening = open_harness(options, self._tracker, self._cross_compiler, one_builder)
            self._harnesses[note.target] = self._stack.enter_context(opening)
        if note not in self._subjects:
            harness = self._harnesses[note.target]
            reference = harness.call(compute_reference, note.original)
            func = ir.load_json(note.original)
            replay = ReplayWriter().alone({"main": Subject.of(func)}, [{}], 0)
            self._subjects[note] = _Subject(harness, reference, replay)
        return self._subjects[note]
