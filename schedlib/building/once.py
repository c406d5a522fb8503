"""Making something of each of many functions: once for equal ones, and once for all processes."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, TypeVar

import msgspec
import tvm_ffi
from tvm import ir, tirx
from tvm_ffi.serialization import from_json_graph_str, to_json_graph_str

from schedlib.analysis.ir import find, same
from schedlib.building import cache
from schedlib.building.processes import share
from schedlib.building.whole import is_watched

Result = TypeVar("Result")
# What TVM raises for a function that it cannot write, or cannot read back.
_UNSTORABLE = (ValueError, TypeError, RuntimeError, msgspec.DecodeError)


@dataclass(frozen=True, eq=False)
class Job(Generic[Result]):
    """`code` and `settings` decide the result. If there is more to it, `settings` is None."""

    code: tirx.PrimFunc | ir.IRModule
    settings: str | None
    make: Callable[[], Result]
    is_worth_keeping: Callable[[Result], bool] = lambda _: True

    @cached_property
    def key(self) -> str:
        """Names do not count, so a layer is found wherever it stands in a model."""
        return f"{tvm_ffi.structural_hash(self.code)} {self.settings} {_pass_context()}"

    @cached_property
    def identity(self) -> object:
        return self if self.settings is None else (self.settings, tvm_ffi.StructuralKey(self.code))


def make_all(jobs: Mapping[str, Job[Result]], kind: type[Result]) -> dict[str, Result]:
    """Each job's result. `kind` is a type that msgspec can store, and may hold TVM's objects."""
    distinct = {job.identity: job for job in jobs.values()}
    found = {identity: recall(job, kind) for identity, job in distinct.items()}
    done = {identity: result for identity, result in found.items() if result is not None}
    left = [job for identity, job in distinct.items() if identity not in done]
    left.sort(key=_size, reverse=True)  # No core should be left with a long job at the end.

    def made(job: Job[Result]) -> Result:
        done[job.identity] = result = job.make()
        keep(job, result)
        return result

    answers = share(
        0 if is_watched() else len(left),
        here=lambda index: made(left[index]),
        there=lambda index: _encoded(made(left[index])),
    )
    for index, job in enumerate(left):
        if index in answers and (result := _decoded(answers[index], kind)) is not None:
            done[job.identity] = result
        elif job.identity not in done:
            made(job)
    return {name: done[job.identity] for name, job in jobs.items()}


def recall(job: Job[Any], kind: Any) -> Any:
    """What was kept for it, or None."""
    disk = _disk_for(job)
    entry = disk.read(job.key) if disk else None
    found = _decoded(entry, tuple[str, type(job.code), kind]) if entry else None  # type: ignore[misc]
    # Hashes may collide, so the code itself is compared.
    return found[2] if found and found[0] == job.key and same(found[1], job.code) else None


def keep(job: Job[Any], result: object) -> None:
    if (disk := _disk_for(job)) and job.is_worth_keeping(result):
        with suppress(*_UNSTORABLE):
            disk.write(job.key, _encoded((job.key, job.code, result)))


def _disk_for(job: Job[Any]) -> cache.Cache | None:
    return None if job.settings is None or is_watched() else cache.in_use.get()


def _size(job: Job[Any]) -> int:
    return len(find(job.code, (tirx.For, tirx.BufferStore)))


def _pass_context() -> str:
    context = ir.transform.PassContext.current()
    settings = (context.opt_level, context.required_pass, context.disabled_pass, context.config)
    return to_json_graph_str(settings)


def _encoded(value: object) -> bytes:
    return msgspec.msgpack.encode(value, enc_hook=lambda node: to_json_graph_str(node).encode())


def _decoded(entry: bytes, kind: Any) -> Any:
    def read(_: type, text: bytes) -> Any:
        return from_json_graph_str(text.decode())

    try:
        return msgspec.msgpack.decode(entry, type=kind, dec_hook=read)
    except _UNSTORABLE:
        return None
