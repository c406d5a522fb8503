"""Instructions that add a few neighbouring int8 products into each int32 lane, exactly.

x86's `pmaddubsw` is absent on purpose: it saturates on full-range input.
"""

from dataclasses import dataclass, field

from schedlib.target import Cpu

PLAIN = "plain"  # Widen, multiply and add, which any CPU can do.
_BYTES = ("int8", "uint8")


@dataclass(frozen=True, eq=False)
class DotProduct:
    name: str
    group: int  # products in a lane
    features: tuple[str, ...]  # any one will do
    types: tuple[tuple[str, str], ...] = tuple((a, b) for a in _BYTES for b in _BYTES)
    widened: bool = False  # Operands become int16 as they are packed.
    cost: int = 1  # in vector instructions
    llvm: dict[int, str] = field(default_factory=dict)  # by the vector's bits


_VNNI = ("avx512vnni", "avxvnni")
_PMADDWD = {
    128: "llvm.x86.sse2.pmadd.wd",
    256: "llvm.x86.avx2.pmadd.wd",
    512: "llvm.x86.avx512.pmaddw.d.512",
}
_VPDPBUSD = {bits: f"llvm.x86.avx512.vpdpbusd.{bits}" for bits in (256, 512)}
# Fastest first. `smlal` needs no help: LLVM finds it in plain arithmetic.
DOT_PRODUCTS = {
    dot.name: dot
    for dot in (
        DotProduct("vpdpbusd", 4, _VNNI, (("uint8", "int8"),), llvm=_VPDPBUSD),
        DotProduct("vpdpwssd", 2, _VNNI, widened=True, llvm=_PMADDWD),
        DotProduct("pmaddwd", 2, ("sse2",), widened=True, cost=2, llvm=_PMADDWD),
        DotProduct(
            "sdot", 4, ("dotprod",), (("int8", "int8"),), llvm={128: "llvm.aarch64.neon.sdot"}
        ),
        DotProduct("smlal", 1, ("neon",)),
    )
}


def dot_products(cpu: Cpu, strip_type: str, panel_type: str) -> list[DotProduct]:
    usable = [
        dot
        for dot in DOT_PRODUCTS.values()
        if cpu.features & set(dot.features) and (strip_type, panel_type) in dot.types
    ]
    if cpu.architecture == "arm":
        return []  # The last two need 64-bit mode.
    if cpu.vector_bytes > 16 and {32: "avx2", 64: "avx512bw"}[cpu.vector_bytes] not in cpu.features:
        return []  # Its wide vectors are for floats only.
    # On a CPU with VNNI, LLVM turns the one into the other.
    return [dot for dot in usable if dot.name != "pmaddwd" or not cpu.features & set(_VNNI)]
