"""Which of LLVM's features are instructions that a kernel may hold."""

import re
from collections.abc import Collection
from functools import cache

from tvm.target import Target, codegen

# LLVM also lists tuning flags, and system instructions that no kernel holds and hypervisors hide.
_X86 = re.compile(
    r"s?sse[\d.a]+|avx(?!512vp2).*|amx-.*|fma4?|xop|tbm|f16c|bmi2?|lzcnt|popcnt|movbe|gfni"
    r"|egpr|ndd|nf|ccmp|cf|zu|ppx|push2pop2"
)
# LLVM does not ask an ARM CPU about these, so they go by Linux's names.
LINUX_NAMES = {
    "dotprod": "asimddp",
    "fullfp16": "asimdhp",
    "fp16fml": "asimdfhm",
    "rdm": "asimdrdm",
    "complxnum": "fcma",
    "fptoint": "frint",
    **{name: name for name in ("i8mm", "bf16", "sve", "sve2", "sme")},
}


def is_instruction_set(feature: str) -> bool:
    return bool(_X86.fullmatch(feature)) or feature in (*LINUX_NAMES, "neon", "vfp4")


@cache
def features_of(triple: str, model: str, changes: tuple[str, ...] = ()) -> frozenset[str]:
    """All that LLVM lists for a CPU, after `changes` such as "+avx2"."""
    target = Target({"kind": "llvm", "mtriple": triple, "mcpu": model, "mattr": list(changes)})
    return frozenset(map(str, codegen.llvm_get_cpu_features(target)))


def needed_features(target: Target, asked: Collection[str] = ()) -> list[str]:
    """Compilers use a matrix unit only where they are `asked` to."""
    names = filter(is_instruction_set, map(str, codegen.llvm_get_cpu_features(target)))
    return sorted(name for name in names if name in asked or not name.startswith(("amx", "sme")))
