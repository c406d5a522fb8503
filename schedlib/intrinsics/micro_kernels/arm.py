"""AArch64's products of bytes."""

from collections.abc import Iterator
from itertools import product

from tvm import ir, tirx

from schedlib.analysis.edits import sequence, stored
from schedlib.intrinsics.micro_kernels.kernel import BYTES, MicroKernel
from schedlib.intrinsics.micro_kernels.tile import Tile
from schedlib.intrinsics.micro_kernels.vectors import filled
from schedlib.target.cpu import Cpu

_LANES = 4
_SIGNED = (("int8", "int8", "int32"),)


def has_neon(cpu: Cpu) -> bool:
    return cpu.architecture == "aarch64" and "neon" in cpu.features


def has_sdot(cpu: Cpu) -> bool:
    return has_neon(cpu) and "dotprod" in cpu.features


def _has_smmla(cpu: Cpu) -> bool:
    return has_sdot(cpu) and "i8mm" in cpu.features


def quads(sums: ir.Expr, strip: ir.Expr, panel: ir.Expr) -> ir.Expr:
    return tirx.call_llvm_pure_intrin("int32x4", "llvm.aarch64.neon.sdot", sums, strip, panel)


def _octets(sums: ir.Expr, strip: ir.Expr, panel: ir.Expr) -> ir.Expr:
    """For the edges that are no whole squares."""
    for half in (0, 4):
        places = [8 * lane + half + i for lane in range(_LANES) for i in range(4)]
        sums = quads(sums, *(tirx.Shuffle([x], places) for x in (strip, panel)))
    return sums


class Squares(MicroKernel):
    """Two rows of eight bytes by two columns. Meanwhile each vector of sums holds a 2×2 square."""

    def owns(self, tile: Tile) -> bool:
        return tile.is_laid_out and tile.rows % 2 == 0 and tile.lanes == _LANES

    def begin(self, tile: Tile, is_zero: bool) -> tirx.Stmt:
        zero = filled(0, "int32", _LANES)
        zeros = [stored(sums, zero) for *_, pair in _pairs(tile) for sums in pair]
        return sequence(zeros) if is_zero else self.end(tile)

    def step(self, tile: Tile) -> tirx.Stmt:
        steps, length = [], 2 * self.group
        for row, column, pair in _pairs(tile):
            rows = [tile.at(tile.strip, self.group, row + i) for i in (0, 1)]
            left = tirx.Shuffle(rows, list(range(length)))
            for i, sums in enumerate(pair):
                operands = sums, left, tile.at(tile.panel, length, column=column + 2 * i)
                square = tirx.call_llvm_pure_intrin("int32x4", "llvm.aarch64.neon.smmla", *operands)
                steps.append(stored(sums, square))
        return sequence(steps)

    def end(self, tile: Tile) -> tirx.Stmt:
        """From two squares to two rows of four, which is also the way back."""
        steps: list[tirx.Stmt] = []
        for *_, pair in _pairs(tile):
            old = [ir.Var("sums", sums.ty) for sums in pair]
            new = [tirx.Shuffle(old, [i, i + 1, i + 4, i + 5]) for i in (0, 2)]
            steps += [*map(tirx.Bind, old, pair), *map(stored, pair, new)]
        return sequence(steps)


def _pairs(tile: Tile) -> Iterator[tuple[int, int, list[ir.TensorLoad]]]:
    """(row, column, the vectors of sums there and just below)"""
    for row, column in product(range(0, tile.rows, 2), range(0, tile.columns, _LANES)):
        yield row, column, [tile.at(tile.sums, _LANES, row + i, column) for i in (0, 1)]


SMMLA = Squares("smmla", _SIGNED, _has_smmla, _octets, 8, rows=2, cost=1)
SDOT = MicroKernel("sdot", _SIGNED, has_sdot, quads, 4, cost=1)
SMLAL = MicroKernel("smlal", BYTES, has_neon, cost=1)
