"""The instructions that a library may hold, and which of them this machine lacks."""

import re
from collections.abc import Iterable
from functools import cache

from tvm.target import Target, codegen

from schedlib.base import ffi
from schedlib.base.environment import read_setting

# LLVM also lists tuning flags, and system instructions that no kernel holds and hypervisors hide.
_X86 = re.compile(r"s?sse[\d.a]+|avx(?!512vp2).*|fma4?|xop|f16c|bmi2?|lzcnt|popcnt|movbe|gfni|egpr")
# LLVM does not ask an ARM CPU about these, so they go by Linux's names.
_ARM = {"dotprod": "asimddp", "fullfp16": "asimdhp"} | {
    n: n for n in ("i8mm", "bf16", "sve", "sve2")
}


def needed_features(target: Target) -> list[str]:
    names = [
        str(f) for f in codegen.llvm_get_cpu_features(target) if _X86.fullmatch(f) or f in _ARM
    ]
    if target.attrs.get("mcpu") == codegen.llvm_get_system_cpu() and "mattr" not in target.attrs:
        return sorted(set(names) - set(lacking(names)))  # It is for this very machine.
    return sorted(names)


def lacking(features: Iterable[str]) -> list[str]:
    present = _host_features()
    return [name for name in features if not present.get(name, True)]


@cache
def _host_features() -> dict[str, bool]:
    listed = re.search(r"^Features\s*:(.*)", read_setting("/proc/cpuinfo"), re.MULTILINE)
    arm = {name: flag in listed[1].split() for name, flag in _ARM.items()} if listed else {}
    return arm | ffi.host_cpu_features()
