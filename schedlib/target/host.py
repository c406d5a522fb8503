"""This machine's CPU as it really is. Its name is only a hint, since hypervisors mask both ways."""

import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

from tvm.target import codegen

from schedlib.base import ffi
from schedlib.base.environment import read_setting
from schedlib.target import microarchitectures as chips
from schedlib.target.features import LINUX_NAMES, features_of, is_instruction_set

# The only features that the first releases asked the host about.
_FIRST_MASKED = ("avx", "avx2", "fma", "avx512f", "avx512vnni", "avxvnni")


def host_facts() -> dict[str, Any]:
    """A target's fields for this CPU: LLVM's name for it, and where it differs from that name."""
    name, triple = codegen.llvm_get_system_cpu(), codegen.llvm_get_system_triple()
    shown = {f: is_shown for f, is_shown in _shown_features().items() if is_instruction_set(f)}

    def after(*changes: str) -> frozenset[str]:
        return features_of(triple, name, changes)

    added = [f"+{f}" for f in sorted(shown) if shown[f] and f in after(f"+{f}") - after()]
    # What is hidden comes last, and so takes with it all that is built on it.
    changes = added + [f"-{f}" for f in sorted(after(*added)) if not shown.get(f, True)]
    features = after(*changes)
    by_name = chips.microarchitecture_of(triple, name, features)
    real = chips.microarchitecture_of(triple, name, features, _l2_bytes())
    facts = {"mcpu": name, "mattr": changes, "model": chips.label_of(real) * (real != by_name)}
    return {field: value for field, value in facts.items() if value}


def first_host_facts() -> dict[str, Any]:
    """The same as the first releases stated it, which is what their records hold."""
    name = codegen.llvm_get_system_cpu()
    promised = features_of(codegen.llvm_get_system_triple(), name)
    hidden = lacking(feature for feature in _FIRST_MASKED if feature in promised)
    return {"mcpu": name} | ({"mattr": [f"-{feature}" for feature in hidden]} if hidden else {})


def lacking(features: Iterable[str]) -> list[str]:
    shown = _shown_features()
    return [name for name in features if not shown.get(name, True)]


def _shown_features() -> dict[str, bool]:
    flags = _arm_flags()
    arm = {name: flag in flags for name, flag in LINUX_NAMES.items()} if flags else {}
    return arm | ffi.host_cpu_features()


@cache
def _arm_flags() -> list[str]:
    listed = re.search(r"^Features\s*:(.*)", read_setting("/proc/cpuinfo"), re.MULTILINE)
    return listed[1].split() if listed else []


@cache
def _l2_bytes(cpu: Path = Path("/sys/devices/system/cpu/cpu0")) -> int | None:
    """One core's share."""

    def count(mask: Path) -> int:
        return int(read_setting(mask).replace(",", "") or "1", 16).bit_count()

    for level in (cpu / "cache").glob("index*"):
        size = read_setting(level / "size")
        if read_setting(level / "level") == "2" and size.endswith("K"):
            cores = count(level / "shared_cpu_map") // count(cpu / "topology/thread_siblings")
            return int(size[:-1]) // max(cores, 1) * chips.KIB
    return None
