"""What a call asks of every step."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from tvm.target import Target

from schedlib.base.errors import SchedlibError

ScheduleLike: TypeAlias = str | Callable[..., Any]
Selection: TypeAlias = str | Iterable[str] | None
AUTO, GENERIC = "auto", "generic"
PRECISIONS = ("float32", "high", "bfloat16")


@dataclass(frozen=True)
class Options:
    target: Target
    schedule: ScheduleLike = AUTO
    functions: Selection = None
    pinned: Mapping[str, Any] = field(default_factory=dict)
    strict: bool = False  # A function with no record is an error.
    vector_math: bool = True
    precision: str = "float32"  # of a float32 model's products
    without_forms: tuple[str, ...] = ()
    portable: bool = False  # The caller builds the module, perhaps for a lesser CPU than `target`.
    builds: bool = False  # We build it, so signatures may change.

    def __post_init__(self) -> None:
        if self.precision not in PRECISIONS:
            raise SchedlibError(f"precision must be one of {PRECISIONS}, not {self.precision!r}.")
