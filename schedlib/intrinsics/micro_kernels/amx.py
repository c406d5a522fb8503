"""Intel's matrix unit. One instruction multiplies 16 rows of 64 bytes by 16 columns.

Of its eight tile registers, four hold up to 32×32 sums, two the strip and two the panel.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

from tvm import ir, tirx

from schedlib.analysis.edits import sequence, stored
from schedlib.analysis.packed_words import BLOCK
from schedlib.intrinsics.micro_kernels.kernel import MicroKernel
from schedlib.intrinsics.micro_kernels.tile import Tile
from schedlib.target.cpu import Cpu

SIDE = 16  # rows in a tile register, and 32-bit words in each
_SHAPES = tuple(product((2 * SIDE, SIDE), (2 * SIDE, SIDE)))
_WORD_BYTES, _CONFIG_BYTES = 4, 64
_STRIP, _PANEL = 4, 6  # the first register of each
_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18
_REFUSED = (
    "This kernel uses AMX, and Linux refuses it: the CPU or the kernel has none, or a thread's "
    "signal stack is too small. Build for a target with -mattr=-amx-tile."
)
# The parts of (strip, panel) whose products are large enough to count. Neighbours share an
# operand, which then stays in its registers.
_PRODUCTS = {
    1: [(0, 0)],
    2: [(1, 0), (0, 0), (0, 1)],
    3: [(2, 0), (1, 0), (1, 1), (0, 1), (0, 2), (0, 0)],
}


@dataclass(frozen=True, eq=False)
class Amx(MicroKernel):
    mnemonic: str = ""

    def owns(self, tile: Tile) -> bool:
        """A row of any operand must be a whole run of memory."""
        if (tile.rows, tile.columns) not in self.shapes or tile.run_length != self.groups:
            return False
        strips, panels = self._operands(tile)
        runs = [(x, tile.run, _WORD_BYTES) for x in strips]
        for x in (tile.sums, *panels):
            runs += [(x, tile.lane, _WORD_BYTES), (x, tile.vector, _WORD_BYTES * tile.lanes)]
        is_split = tile.lanes == SIDE  # Then each vector is a register of its own.
        runs = [run for run in runs if run[1] and not (is_split and run[1] is tile.vector)]
        return len(panels) == self.parts and all(tile.pitch(x, by) == n for x, by, n in runs)

    def ahead_of_call(self) -> tirx.Stmt:
        """It holds for the process, and asking again takes 100 ns."""
        request = [tirx.const(n, "int64") for n in (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA)]
        is_granted = tirx.call_extern("int64", "syscall", *request) == 0
        return tirx.AssertStmt(is_granted, ir.StringImm("RuntimeError"), [ir.StringImm(_REFUSED)])

    def around_task(self, task: tirx.Stmt, cpu: Cpu) -> tirx.Stmt:
        """The configuration is the thread's, and another library may count on finding its own."""
        ours, theirs = (tirx.decl_buffer([_CONFIG_BYTES], "uint8", "tiles") for _ in range(2))
        steps: list[tirx.Stmt] = [*map(tirx.AllocBuffer, (ours, theirs))]
        steps += [stored(ours[i], tirx.const(n, "uint8")) for i, n in enumerate(self._config())]
        steps += [_do("sttilecfg", theirs.data), _do("ldtilecfg", ours.data)]
        return sequence([*steps, task, _do("ldtilecfg", theirs.data)])

    def begin(self, tile: Tile, is_zero: bool) -> tirx.Stmt:
        return sequence(
            _do("tilezero", sums) if is_zero else _do("tileloadd64", sums, *place)
            for sums, place in self._sums(tile)
        )

    def step(self, tile: Tile) -> tirx.Stmt:
        """Each load comes just before its first product, and so overlaps the one before."""
        (strips, panels), steps = self._operands(tile), []
        held: dict[int, int] = {}  # the part that is in each register
        for (a, b), (i, j) in product(_PRODUCTS[self.parts], _grid(tile)):
            loads = (
                (_STRIP + i, a, _memory(tile, strips[a], tile.row, row=i * SIDE)),
                (_PANEL + j, b, _memory(tile, panels[b], tile.run, column=j * SIDE)),
            )
            for register, part, place in loads:
                if held.get(register) != part:
                    steps.append(_do("tileloadd64", register, *place))
                    held[register] = part
            steps.append(_do(self.mnemonic, 2 * i + j, _STRIP + i, _PANEL + j))
        return sequence(steps)

    def end(self, tile: Tile) -> tirx.Stmt:
        return sequence(_do("tilestored64", sums, *place) for sums, place in self._sums(tile))

    def _operands(self, tile: Tile) -> tuple[list[ir.TensorLoad], list[ir.TensorLoad]]:
        return tile.operands[: self.parts], tile.operands[self.parts :]

    def _sums(self, tile: Tile) -> Iterator[tuple[int, list[ir.Expr]]]:
        for i, j in _grid(tile):
            yield 2 * i + j, _memory(tile, tile.sums, tile.row, row=i * SIDE, column=j * SIDE)

    def _config(self) -> bytes:
        """Byte 0 is the palette. Each register has its width from 16, and its height from 48."""
        whole, run = _WORD_BYTES * SIDE, _WORD_BYTES * self.groups
        sizes = [(SIDE, whole)] * 4 + [(SIDE, run)] * 2 + [(self.groups, whole)] * 2
        config = bytearray(_CONFIG_BYTES)
        config[0] = 1
        for register, (rows, width) in enumerate(sizes):
            config[16 + 2 * register], config[48 + register] = width, rows
        return bytes(config)


def _grid(tile: Tile) -> list[tuple[int, int]]:
    return list(product(range(tile.rows // SIDE), range(tile.columns // SIDE)))


def _memory(tile: Tile, load: ir.TensorLoad, down: tirx.For | None, **place: int) -> list[ir.Expr]:
    """Where a register's first row is, and the bytes to the next."""
    first = tile.at_start_of_run(tile.at(load, **place))
    return [tirx.address_of(first), tirx.const(tile.pitch(load, down), "int64")]


def _do(name: str, *operands: Any) -> tirx.Stmt:
    """A number names a tile register."""
    values = [tirx.const(x, "int8") if isinstance(x, int) else x for x in operands]
    return tirx.Evaluate(tirx.call_llvm_intrin("void", f"llvm.x86.{name}", *values))


def _has(feature: str, cpu: Cpu) -> bool:
    """Other systems grant it in other ways."""
    return feature in cpu.features and cpu.is_linux


def _row(name: str, strip: str, panel: str, parts: int = 1, groups: int = SIDE) -> Amx:
    is_float = "float" in strip
    feature, total, group = ("amx-bf16", "float32", 2) if is_float else ("amx-int8", "int32", 4)
    return Amx(
        name,
        ((strip, panel, total),),
        partial(_has, feature),
        group=group,
        groups=groups,
        parts=parts,
        shapes=_SHAPES,
        cost=len(_PRODUCTS[parts]),
        mnemonic=name.partition("_")[0],
        needs=("amx-tile", feature),
    )


AMX = (
    _row("tdpbssd", "int8", "int8"),
    _row("tdpbsud", "int8", "uint8"),
    _row("tdpbusd", "uint8", "int8"),
    _row("tdpbuud", "uint8", "uint8"),
    _row("tdpbsud_4", "int8", "uint4", groups=BLOCK // 4),
    _row("tdpbf16ps", "bfloat16", "bfloat16"),
    _row("tdpbf16ps_x2", "float32", "float32", parts=2),
    _row("tdpbf16ps_x3", "float32", "float32", parts=3),
)
