"""The micro-kernels of CPUs: what computes a register tile. Each instruction set has a file."""

from schedlib.intrinsics.micro_kernels import arm, bfloat16, nibbles, x86
from schedlib.intrinsics.micro_kernels.kernel import PLAIN, WIDEN
from schedlib.target.cpu import Cpu

# Where the cost model finds two alike, the first is taken.
MICRO_KERNELS = {
    kernel.name: kernel
    for kernel in (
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


def multiplies_bfloat16(cpu: Cpu) -> bool:
    return any(k.types == bfloat16.TYPES and k.runs_on(cpu) for k in MICRO_KERNELS.values())
