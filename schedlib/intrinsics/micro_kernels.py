"""What one step of a CPU's register tile executes. Each is a row of data under one loop nest.

x86's `pmaddubsw` takes only 4-bit weights: on whole bytes it saturates.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product

from tvm import ir

from schedlib.analysis.packed_words import BLOCK, NibbleProduct
from schedlib.analysis.reductions import multiplications
from schedlib.analysis.stages import Stage
from schedlib.intrinsics import dot_products as dots
from schedlib.target.cpu import Cpu


@dataclass(frozen=True, eq=False)
class MicroKernel:
    name: str  # Traces store it, so it must keep its meaning.
    types: tuple[tuple[str, str, str], ...]  # (strip, panel, sum)
    runs_on: Callable[[Cpu], bool]
    group: int = 1  # steps of the depth that each lane takes at once
    # Operands are widened to this type as they are packed; constant panels, as they are loaded.
    packed_as: str | None = None
    cost: int | None = None  # vector instructions in a step; None is what the stage spells out
    emit: Callable[..., ir.Expr] | None = None  # from `dot_products`; None leaves it to LLVM
    rows: int = 1  # that one instruction takes

    @property
    def takes_nibbles(self) -> bool:
        return self.types == _NIBBLES

    def instructions(self, stage: Stage) -> int:
        # Integers have no FMA, and their multiply is slow.
        is_whole = "int" in stage.writes[0].dtype or NibbleProduct.is_summed_by(stage)
        return self.cost or multiplications(stage) * (3 if is_whole else 1)

    def temporaries(self, stage: Stage, cpu: Cpu) -> int:
        """A product needs a register, unless one instruction adds it to its sum."""
        has_fma = "fma" in cpu.features or cpu.architecture == "aarch64"
        return int(not has_fma or (len(stage.writes) == 1 and self.instructions(stage) > 1))


def best_input_type(cpu: Cpu) -> str | None:
    """The sign that inputs should have against int8 weights, if it matters."""
    return "uint8" if _has_vnni(cpu) else "int8" if _has_sdot(cpu) else None


def multiplies_bfloat16(cpu: Cpu) -> bool:
    return _has_bfdot(cpu) or _has_fast_vdpbf16ps(cpu)


def _has_vnni(cpu: Cpu) -> bool:
    return ("avx512vnni" in cpu.features) or ("avxvnni" in cpu.features and cpu.vector_bytes == 32)


def _has_only_pmaddwd(cpu: Cpu) -> bool:
    """With VNNI, LLVM turns it into `vpdpwssd`."""
    needed = {16: "sse2", 32: "avx2", 64: "avx512bw"}[cpu.vector_bytes]
    return needed in cpu.features and not _has_vnni(cpu)


def _has_pmaddubsw(cpu: Cpu) -> bool:
    return _has_only_pmaddwd(cpu) and "ssse3" in cpu.features


def _has_fast_vdpbf16ps(cpu: Cpu) -> bool:
    return "avx512bf16" in cpu.features and cpu.chip.bfloat16_pays


def _has_neon(cpu: Cpu) -> bool:
    return cpu.architecture == "aarch64" and "neon" in cpu.features


def _has_sdot(cpu: Cpu) -> bool:
    return _has_neon(cpu) and "dotprod" in cpu.features


def _has_smmla(cpu: Cpu) -> bool:
    return _has_sdot(cpu) and "i8mm" in cpu.features


def _has_bfdot(cpu: Cpu) -> bool:
    return _has_neon(cpu) and "bf16" in cpu.features


_BYTES = tuple(product(("int8", "uint8"), ("int8", "uint8"), ("int32",)))
_SIGNED, _MIXED = ((("int8", "int8", "int32"),), (("uint8", "int8", "int32"),))
_BFLOAT16 = (("bfloat16", "bfloat16", "float32"),)
_HALVES = tuple(product(("float16", "bfloat16"), ("float16", "bfloat16", "float32"), ("float32",)))
_NIBBLES = (("int8", "uint4", "float32"),)

PLAIN = MicroKernel("plain", (), bool)  # Any types on any CPU. For floats it is one FMA.
# Where the cost model finds two alike, the first is taken.
MICRO_KERNELS = {
    kernel.name: kernel
    for kernel in (
        MicroKernel("vpdpbusd", _MIXED, _has_vnni, 4, None, 1, dots.quads),
        MicroKernel("vpdpwssd", _BYTES, _has_vnni, 2, "int16", 1, dots.pairs),
        MicroKernel("pmaddwd", _BYTES, _has_only_pmaddwd, 2, "int16", 2, dots.pairs),
        MicroKernel("smmla", _SIGNED, _has_smmla, 8, None, 1, dots.octets, rows=2),
        MicroKernel("sdot", _SIGNED, _has_sdot, 4, None, 1, dots.quads),
        MicroKernel("smlal", _BYTES, _has_neon, cost=1),
        MicroKernel("vdpbf16ps", _BFLOAT16, _has_fast_vdpbf16ps, 2, None, 1, dots.bfloat16_pairs),
        MicroKernel("bfdot", _BFLOAT16, _has_bfdot, 2, None, 1, dots.bfloat16_pairs),
        MicroKernel("widen", _HALVES, bool, packed_as="float32"),
        MicroKernel("vpdpbusd4", _NIBBLES, _has_vnni, BLOCK, None, 11, dots.nibble_quads),
        MicroKernel("pmaddubsw4", _NIBBLES, _has_pmaddubsw, BLOCK, None, 12, dots.nibble_pairs),
        MicroKernel("sdot4", _NIBBLES, _has_sdot, BLOCK, None, 11, dots.nibble_quads),
        PLAIN,
    )
}
