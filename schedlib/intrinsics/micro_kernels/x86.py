"""x86's products of bytes. `pmaddubsw` is not among them, since on whole bytes it saturates."""

from tvm import ir, tirx

from schedlib.analysis.ir import dtype_of
from schedlib.intrinsics.micro_kernels.kernel import BYTES, MicroKernel
from schedlib.intrinsics.micro_kernels.vectors import lanes_of
from schedlib.target.cpu import Cpu


def has_vnni(cpu: Cpu) -> bool:
    return ("avx512vnni" in cpu.features) or ("avxvnni" in cpu.features and cpu.vector_bytes == 32)


def has_only_pmaddwd(cpu: Cpu) -> bool:
    """With VNNI, LLVM turns it into `vpdpwssd`."""
    needed = {16: "sse2", 32: "avx2", 64: "avx512bw"}[cpu.vector_bytes]
    return needed in cpu.features and not has_vnni(cpu)


def pairs(sums: ir.Expr, strip: ir.Expr, panel: ir.Expr) -> ir.Expr:
    """Of int16. A panel that is still bytes is widened as it is loaded."""
    name = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}[lanes_of(sums)]
    panel = panel.astype(dtype_of(strip))
    return sums + tirx.call_llvm_pure_intrin(dtype_of(sums), f"llvm.x86.{name}", strip, panel)


def quads(sums: ir.Expr, unsigned: ir.Expr, signed: ir.Expr) -> ir.Expr:
    name = f"llvm.x86.avx512.vpdpbusd.{32 * lanes_of(sums)}"
    return tirx.call_llvm_pure_intrin(dtype_of(sums), name, sums, unsigned, signed)


VPDPBUSD = MicroKernel("vpdpbusd", (("uint8", "int8", "int32"),), has_vnni, quads, 4, cost=1)
VPDPWSSD = MicroKernel("vpdpwssd", BYTES, has_vnni, pairs, 2, "int16", cost=1)
PMADDWD = MicroKernel("pmaddwd", BYTES, has_only_pmaddwd, pairs, 2, "int16", cost=2)
