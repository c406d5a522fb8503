"""One line of TVM's tuning record file."""

import json
from dataclasses import dataclass
from functools import lru_cache
from statistics import fmean
from typing import Any

import msgspec
from tvm import tirx
from tvm.s_tir.schedule import Trace
from tvm.target import Target

from schedlib.base import marks
from schedlib.database.workloads import Signature, Workload
from schedlib.rules.recipe import Recipe
from schedlib.target.resolve import resolve_target, target_key

FAILED = 1e10  # TVM's time for a trial that failed
# [workload index, [[steps, decisions], times, target, arguments]]. What is raw stays unparsed.
_Trace = tuple[list[msgspec.Raw], msgspec.Raw]
LINE = msgspec.json.Decoder(tuple[int, tuple[_Trace, list[float] | None, msgspec.Raw, msgspec.Raw]])
_RECIPE = msgspec.json.Decoder(Recipe)


@dataclass(frozen=True, slots=True, eq=False)
class Record:
    """The trace stays on disk until it is needed."""

    workload: Workload
    target: str  # its `target_key`
    seconds: float | None  # None if the trial failed
    recipe: Recipe | None  # None if stock MetaSchedule made it
    number: int
    offset: int

    @property
    def trial(self) -> str:
        return self.recipe.trial if self.recipe else ""

    @property
    def constants(self) -> list[int]:
        return self.recipe.constants if self.recipe else []

    @property
    def suits_any_graph(self) -> bool:
        return bool(self.recipe and self.recipe.any_graph)

    @property
    def schedule(self) -> str:
        return self.recipe.schedule if self.recipe else "generic"


def trace_json(trace: Trace) -> Any:
    def plain(value: tirx.IntImm | tirx.FloatImm) -> int | float:
        return value.value

    return json.loads(json.dumps(trace.as_json(), default=plain))


def encode_body(trace: Trace, times: list[float], target: Target, workload: Workload) -> bytes:
    """A record without its workload's index, which is known only under the lock."""
    arguments = [["TENSOR", dtype, shape] for dtype, shape in workload.signature]
    is_static = not any(None in shape for _, shape in workload.signature)
    described = arguments if is_static else None  # TVM can describe no symbolic shape.
    fields = [trace_json(trace), times or [FAILED], json.loads(str(target)), described]
    return json.dumps(fields, separators=(",", ":")).encode()


def encode_line(index: int, body: bytes) -> bytes:
    return b"[%d,%s]" % (index, body)


def body_of(line: bytes) -> bytes:
    return line[line.index(b",") + 1 : line.rindex(b"]")]


def seconds_of(times: list[float] | None) -> float | None:
    return fmean(times) if times and all(0 < time < FAILED for time in times) else None


def recipe_in(steps: list[msgspec.Raw]) -> Recipe | None:
    """From a trace's last step, which is [kind, inputs, attributes, outputs]."""
    match msgspec.json.decode(steps[-1]) if steps else None:
        case ["Annotate", [_, str(quoted)], [marks.RECIPE], _]:
            return _RECIPE.decode(quoted[1:-1])
    return None


@lru_cache(maxsize=256)
def key_of_target(stored: bytes) -> str:
    config = msgspec.json.decode(stored, type=dict[str, Any])
    return target_key(resolve_target(config))


@lru_cache(maxsize=4096)
def signature_of(stored: bytes) -> Signature | None:
    arguments = msgspec.json.decode(stored, type=list[tuple[str, str, tuple[int, ...]]] | None)
    return tuple((dtype, shape) for _, dtype, shape in arguments) if arguments else None
