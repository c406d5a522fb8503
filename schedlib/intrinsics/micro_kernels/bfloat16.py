"""Products of pairs of bfloat16, on x86 and on AArch64."""

from tvm import ir, tirx

from schedlib.analysis.ir import dtype_of
from schedlib.intrinsics.micro_kernels.arm import has_neon
from schedlib.intrinsics.micro_kernels.kernel import MicroKernel
from schedlib.intrinsics.micro_kernels.vectors import lanes_of
from schedlib.target.cpu import Cpu

TYPES = (("bfloat16", "bfloat16", "float32"),)
_INTRINSICS = {4: "llvm.aarch64.neon.bfdot.v4f32.v8bf16", 16: "llvm.x86.avx512bf16.dpbf16ps.512"}
_WRAPPER = "schedlib_bfloat16_dot"


def _has_fast_vdpbf16ps(cpu: Cpu) -> bool:
    return "avx512bf16" in cpu.features and cpu.chip.bfloat16_pays


def _has_bfdot(cpu: Cpu) -> bool:
    return has_neon(cpu) and "bf16" in cpu.features


def _pairs(sums: ir.Expr, strip: ir.Expr, panel: ir.Expr) -> ir.Expr:
    words = [tirx.reinterpret(f"int32x{lanes_of(sums)}", x) for x in (strip, panel)]
    return tirx.call_pure_extern(dtype_of(sums), _WRAPPER, sums, *words)


class Wrapped(MicroKernel):
    def around_task(self, task: tirx.Stmt, cpu: Cpu) -> tirx.Stmt:
        """TVM would turn a vector of bfloat16 into floats, so only LLVM may see that type."""
        name, sums = _INTRINSICS[lanes := cpu.lanes()], f"<{lanes} x float>"
        words, halves = f"<{lanes} x i32>", f"<{2 * lanes} x bfloat>"
        source = f"""
            declare {sums} @{name}({sums}, {halves}, {halves})
            define linkonce_odr {sums} @{_WRAPPER}({sums} %s, {words} %a, {words} %b) {{
              %x = bitcast {words} %a to {halves}
              %y = bitcast {words} %b to {halves}
              %r = call {sums} @{name}({sums} %s, {halves} %x, {halves} %y)
              ret {sums} %r
            }}"""
        return tirx.AttrStmt(0, "pragma_import_llvm", ir.StringImm(source), task)


VDPBF16PS = Wrapped("vdpbf16ps", TYPES, _has_fast_vdpbf16ps, _pairs, 2, cost=1)
BFDOT = Wrapped("bfdot", TYPES, _has_bfdot, _pairs, 2, cost=1)
