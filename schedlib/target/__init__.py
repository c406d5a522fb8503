"""What a target is, and what it offers."""

from schedlib.target.cpu import Cpu, cpu_of
from schedlib.target.resolve import (
    TargetLike,
    is_cpu,
    missing_here,
    names_its_cpu,
    resolve_remote_target,
    resolve_target,
    target_key,
)

__all__ = [
    "Cpu",
    "TargetLike",
    "cpu_of",
    "is_cpu",
    "missing_here",
    "names_its_cpu",
    "resolve_remote_target",
    "resolve_target",
    "target_key",
]
