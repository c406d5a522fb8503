"""The facts about a CPU that defaults are reasoned from."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

from tvm.target import Target, codegen

from schedlib.environment import read_setting
from schedlib.target.resolve import architecture

KIB = 1024
# Level-2 cache for each core, by the start of LLVM's name for it. Shared caches are divided.
_L2_BYTES = {
    "znver4": 1024 * KIB,
    "znver5": 1024 * KIB,
    "znver": 512 * KIB,
    "sapphirerapids": 2048 * KIB,
    "emeraldrapids": 2048 * KIB,
    "graniterapids": 2048 * KIB,
    "neoverse": 1024 * KIB,
    "apple": 2048 * KIB,
    "cortex-a53": 128 * KIB,
    "cortex-a76": 512 * KIB,
}


@dataclass(frozen=True)
class Cpu:
    architecture: str
    features: frozenset[str]
    vector_bytes: int
    registers: int
    l2_bytes: int
    cores: int

    def lanes(self, element_bytes: int) -> int:
        return max(self.vector_bytes // element_bytes, 1)


def cpu_of(target: Target) -> Cpu:
    """The facts of a resolved LLVM target."""
    return _cpu_of(str(target))


@cache
def _cpu_of(target_json: str) -> Cpu:
    target = Target(target_json)
    arch = architecture(target.attrs["mtriple"])
    features = frozenset(codegen.llvm_get_cpu_features(target))
    wide = "avx512f" in features
    return Cpu(
        architecture=arch,
        features=features,
        vector_bytes=64 if wide else 32 if "avx" in features else 16,
        registers=32 if wide or arch in ("aarch64", "riscv64") else 16,
        l2_bytes=_l2_bytes(target.attrs.get("mcpu", "")) or (1024 if wide else 256) * KIB,
        cores=int(target.attrs["num-cores"]),
    )


def _l2_bytes(model: str) -> int | None:
    if model == codegen.llvm_get_system_cpu():
        for level in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
            size = read_setting(level / "size")
            if read_setting(level / "level") == "2" and size.endswith("K"):
                return int(size[:-1]) * KIB
    return next((size for name, size in _L2_BYTES.items() if model.startswith(name)), None)
