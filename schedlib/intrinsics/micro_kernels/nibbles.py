"""A block of int8 inputs by 4-bit weights. Its products are summed as integers, and scaled once.

Here `emit` takes vectors of bytes up to 15, and as many vectors of int8, and gives their total.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce

from tvm import ir, tirx

from schedlib.analysis.affine import Affine
from schedlib.analysis.ir import dtype_of, variables
from schedlib.analysis.packed_words import BLOCK, MIDDLE, NibbleProduct
from schedlib.intrinsics.micro_kernels import arm, x86
from schedlib.intrinsics.micro_kernels.kernel import MicroKernel
from schedlib.intrinsics.micro_kernels.tile import Tile
from schedlib.intrinsics.micro_kernels.vectors import dot, filled, in_every_lane, lanes_of, resized
from schedlib.target.cpu import Cpu

_TYPES = (("int8", "uint4", "float32"),)
Vectors = Sequence[ir.Expr]


class Nibbles(MicroKernel):
    takes_nibbles = True

    def registers(self, rows: int, vectors: int) -> int:
        """Each sum has an integer twin within a block."""
        return 2 * rows * vectors + (vectors if rows > 1 else 0) + 4

    def add_group(self, tile: Tile, sums: ir.Expr, portable: bool) -> ir.Expr | None:
        parts, lane, lanes = NibbleProduct.among(tile.operands), tile.lane.loop_var, lanes_of(sums)
        by_lane = [x for x in (tile.sums, *tile.operands) if lane in variables(x.indices)]
        if not parts or tile.strides(parts.inputs) != (0, 1):
            return None
        if any(Affine.of(x.indices[-1]).coefficient(lane) != 1 for x in by_lane):
            return None
        if lane in variables([load.indices[:-1] for load in by_lane]):
            return None

        def vector(load: ir.TensorLoad, k: int = 0) -> ir.Expr:
            if lane not in variables(load.indices):
                return tirx.Broadcast(load, lanes)
            return resized(tile.at(load, tile.lanes, k=k), lanes)

        nibbles, inputs, mask = [], [], filled(0x0F0F0F0F, "uint32", lanes)
        for k in range(0, self.group, 4):
            word = vector(parts.words, k) >> filled(k % 8, "uint32", lanes)
            nibbles.append(tirx.reinterpret(f"uint8x{4 * lanes}", word & mask))
            inputs.append(in_every_lane(tile.at(parts.inputs, 4, k=k), lanes))
        zero = filled(MIDDLE, "int32", lanes) if parts.zero is None else vector(parts.zero)
        emit = partial(_in_quads, dot) if portable or not self.emit else self.emit
        whole = emit(nibbles, inputs) - zero.astype(f"int32x{lanes}") * vector(parts.total)
        return sums + whole.astype(dtype_of(sums)) * reduce(tirx.Mul, map(vector, parts.scales))


def _in_quads(quads: Callable[..., ir.Expr], nibbles: Vectors, inputs: Vectors) -> ir.Expr:
    total = filled(0, "int32", lanes_of(inputs[0]) // 4)
    for small, signed in zip(nibbles, inputs, strict=True):
        total = quads(total, small, signed)
    return total


def _sdot(sums: ir.Expr, small: ir.Expr, signed: ir.Expr) -> ir.Expr:
    return arm.quads(sums, tirx.reinterpret(dtype_of(signed), small), signed)


def _in_pairs(nibbles: Vectors, inputs: Vectors) -> ir.Expr:
    """`pmaddubsw` cannot saturate here: 16 products of 15 and 128 fit an int16."""
    lanes = lanes_of(inputs[0]) // 4
    name = {4: "ssse3.pmadd.ub.sw.128", 8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"}[lanes]
    multiply = partial(tirx.call_llvm_pure_intrin, f"int16x{2 * lanes}", f"llvm.x86.{name}")
    products = reduce(tirx.Add, map(multiply, nibbles, inputs))
    return x86.pairs(filled(0, "int32", lanes), products, filled(1, "int16", 2 * lanes))


def _has_pmaddubsw(cpu: Cpu) -> bool:
    return x86.has_only_pmaddwd(cpu) and "ssse3" in cpu.features


VPDPBUSD4 = Nibbles(
    "vpdpbusd4", _TYPES, x86.has_vnni, partial(_in_quads, x86.quads), BLOCK, cost=11
)
PMADDUBSW4 = Nibbles("pmaddubsw4", _TYPES, _has_pmaddubsw, _in_pairs, BLOCK, cost=12)
SDOT4 = Nibbles("sdot4", _TYPES, arm.has_sdot, partial(_in_quads, _sdot), BLOCK, cost=11)
