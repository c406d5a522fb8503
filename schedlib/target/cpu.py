"""The facts about a CPU that defaults are reasoned from."""

from dataclasses import dataclass
from functools import cache

from tvm.target import Target, codegen

from schedlib.target.microarchitectures import Microarchitecture, from_label, microarchitecture_of
from schedlib.target.resolve import architecture

FLOAT_BYTES = 4  # of float32, and of every sum that a micro-kernel keeps


@dataclass(frozen=True)
class Cpu:
    architecture: str
    is_linux: bool
    features: frozenset[str]
    vector_bytes: int
    registers: int
    cores: int
    chip: Microarchitecture

    def lanes(self, element_bytes: int = FLOAT_BYTES) -> int:
        return max(self.vector_bytes // element_bytes, 1)

    @property
    def maskable(self) -> tuple[str, ...]:
        """The types of which it can load or store just some lanes of a vector."""
        words = ("float32", "int32", "uint32", "float64", "int64") * ("avx" in self.features)
        return words + ("int8", "uint8", "int16", "uint16") * ("avx512bw" in self.features)


def cpu_of(target: Target) -> Cpu:
    """The facts of an LLVM target. None comes from the machine that asks."""
    return _cpu_of(str(target))


@cache
def _cpu_of(target_json: str) -> Cpu:
    attrs = (target := Target(target_json)).attrs
    triple = str(attrs.get("mtriple") or codegen.llvm_get_system_triple())
    arch, features = architecture(triple), frozenset(codegen.llvm_get_cpu_features(target))
    wide, model = "avx512f" in features, str(attrs.get("mcpu", "generic"))
    return Cpu(
        architecture=arch,
        is_linux="linux" in triple,
        features=features,
        vector_bytes=64 if wide else 32 if "avx" in features else 16,
        registers=32 if wide or arch in ("aarch64", "riscv64") else 16,
        cores=int(attrs.get("num-cores", 1)),
        chip=from_label(attrs.get("model", "")) or microarchitecture_of(triple, model, features),
    )
