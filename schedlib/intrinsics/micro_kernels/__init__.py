"""The micro-kernels of CPUs: what computes a register tile. Each instruction set has a file."""

from schedlib.intrinsics.micro_kernels import amx, arm, bfloat16, nibbles, x86
from schedlib.intrinsics.micro_kernels.kernel import PLAIN, WIDEN, MicroKernel
from schedlib.target.cpu import Cpu

# Where the cost model finds two alike, the first is taken.
MICRO_KERNELS = {
    kernel.name: kernel
    for kernel in (
        *amx.AMX,
        x86.VPDPBUSD,
        x86.VPDPWSSD,
        x86.PMADDWD,
        arm.SMMLA,
        arm.SDOT,
        arm.SMLAL,
        bfloat16.VDPBF16PS,
        bfloat16.BFDOT,
        WIDEN,
        nibbles.VPDPBUSD4,
        nibbles.PMADDUBSW4,
        nibbles.SDOT4,
        PLAIN,
    )
}


def best_input_type(cpu: Cpu) -> str | None:
    """The sign that inputs should have against int8 weights, if it matters."""
    return "uint8" if x86.has_vnni(cpu) else "int8" if arm.has_sdot(cpu) else None


def has_matrix_unit(cpu: Cpu, types: tuple[str, str, str]) -> bool:
    return any(k.is_matrix_unit for k in _taking(types, cpu))


def multiplies_bfloat16(cpu: Cpu) -> bool:
    """In vectors. What `prepare` emits depends on it, so a matrix unit may not count."""
    return any(k.is_written and not k.is_matrix_unit for k in _taking(bfloat16.TYPES[0], cpu))


def _taking(types: tuple[str, str, str], cpu: Cpu) -> list[MicroKernel]:
    return [k for k in MICRO_KERNELS.values() if types in k.types and k.runs_on(cpu)]
