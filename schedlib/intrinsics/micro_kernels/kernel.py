"""What a micro-kernel is. Most are one instruction on vectors, and need no method of their own."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import ClassVar

from tvm import ir, tirx

from schedlib.analysis.edits import rewrite, sequence, stored, without_empty
from schedlib.analysis.ir import find, is_empty
from schedlib.analysis.packed_words import NibbleProduct
from schedlib.analysis.reductions import multiplications
from schedlib.analysis.stages import Stage
from schedlib.intrinsics.micro_kernels import vectors
from schedlib.intrinsics.micro_kernels.tile import Tile
from schedlib.target.cpu import Cpu

Types = tuple[tuple[str, str, str], ...]  # each (strip, panel, sum) that it takes
BYTES: Types = tuple(product(("int8", "uint8"), ("int8", "uint8"), ("int32",)))


@dataclass(frozen=True, eq=False)
class MicroKernel:
    name: str  # Traces store it, so it must keep its meaning.
    types: Types
    runs_on: Callable[[Cpu], bool]
    # From vectors of (sums, strip, panel) to the new sums. None leaves a step to LLVM.
    emit: Callable[..., ir.Expr] | None = None

    # How operands are packed.
    group: int = 1  # steps of the depth that lie side by side, and that each lane takes at once
    # They are widened to this type as they are packed; constant panels, as they are loaded.
    packed_as: str | None = None
    takes_nibbles: ClassVar[bool] = False
    # A matrix unit takes several groups in a step, from memory. Its tiles are padded to its shapes.
    groups: int = 1
    parts: int = 1  # of bfloat16, that it takes a float32 in

    # Its shapes, and their cost.
    rows: int = 1  # that one instruction takes
    shapes: tuple[tuple[int, int], ...] = ()  # (rows, columns), if its sums are not in vectors
    cost: float | None = None  # instructions in a step; None is what the stage spells out
    needs: tuple[str, ...] = ()  # of the CPU's features, those that no compiler uses unasked

    @property
    def is_matrix_unit(self) -> bool:
        return self.groups > 1

    @property
    def step_depth(self) -> int:
        return self.groups * self.group

    @property
    def is_written(self) -> bool:
        """Whether the finishing step hands it its tiles."""
        return self.emit is not None or bool(self.shapes)

    def instructions(self, stage: Stage) -> float:
        # Integers have no FMA, and their multiply is slow.
        is_whole = "int" in stage.writes[0].dtype or NibbleProduct.is_summed_by(stage)
        return self.cost or multiplications(stage) * (3 if is_whole else 1)

    def temporaries(self, stage: Stage, cpu: Cpu) -> int:
        """A product needs a register, unless one instruction adds it to its sum."""
        has_fma = "fma" in cpu.features or cpu.architecture == "aarch64"
        return int(not has_fma or (len(stage.writes) == 1 and self.instructions(stage) > 1))

    def registers(self, rows: int, vectors: int) -> int | None:
        """The vector registers of a tile, if not just those of its sums and its operands."""
        return 0 if self.shapes else None

    # A tile of its own. Any that it does not own go vector by vector.

    def owns(self, tile: Tile) -> bool:
        return tile.is_laid_out and (tile.rows, tile.columns) in self.shapes

    def ahead_of_call(self) -> tirx.Stmt:
        """What a process must do before any thread's first tile."""
        return sequence([])

    def around_task(self, task: tirx.Stmt, cpu: Cpu) -> tirx.Stmt:
        """With what a thread must do before its first tile, and after its last."""
        return task

    def begin(self, tile: Tile, is_zero: bool) -> tirx.Stmt:
        """Zero its own registers, or else load them from `tile.sums`."""
        raise NotImplementedError

    def step(self, tile: Tile) -> tirx.Stmt:
        raise NotImplementedError

    def end(self, tile: Tile) -> tirx.Stmt:
        """Store them to `tile.sums`."""
        raise NotImplementedError

    def write(self, depth: tirx.Stmt, zeroing: tirx.Stmt, lanes: int, portable: bool) -> tirx.Stmt:
        """In place of a depth's loops, and of those that zero its sums first."""
        parts = [Tile.of_vector(loop, self.group) for loop in find(depth, tirx.For)]
        whole = [part.within(depth) for part in parts if part and not portable]
        if not (own := [tile for tile in whole if tile and self.owns(tile)]):
            return sequence([zeroing, self._by_vectors(depth, lanes, portable)])
        taken = {tile.member.body for tile in own}
        rest = rewrite(depth, tirx.BufferStore, lambda s: sequence([]) if s in taken else s)
        is_alone = len(own) == 1 and not find(rest, tirx.BufferStore)
        steps = [] if is_alone else [zeroing]
        for tile in own:
            is_zero = is_alone and not is_empty(zeroing)
            loops = tile.with_step(self.step(tile), takes_run=self.is_matrix_unit)
            steps += [self.begin(tile, is_zero), loops, self.end(tile)]
        edges = [] if is_alone else [self._by_vectors(without_empty(rest), lanes, False)]
        return sequence(steps + edges)

    def _by_vectors(self, depth: tirx.Stmt, lanes: int, portable: bool) -> tirx.Stmt:
        """A short vector is filled up in registers."""

        def replace(loop: tirx.For) -> tirx.Stmt:
            if not (tile := Tile.of_vector(loop, self.group)) or tile.lanes > lanes:
                return loop
            sums = tile.at(tile.sums, tile.lanes)
            total = self.add_group(tile, vectors.resized(sums, lanes), portable)
            return loop if total is None else stored(sums, vectors.resized(total, tile.lanes))

        return rewrite(depth, tirx.For, replace)

    def add_group(self, tile: Tile, sums: ir.Expr, portable: bool) -> ir.Expr | None:
        """One step of one vector, or None if its operands do not lie as they should."""
        if not tile.is_laid_out or len(tile.operands) != 2:
            return None
        lanes = vectors.lanes_of(sums)
        strip = vectors.in_every_lane(tile.at(tile.strip, self.group), lanes)
        panel = vectors.resized(tile.at(tile.panel, tile.lanes * self.group), lanes * self.group)
        return (vectors.dot if portable or not self.emit else self.emit)(sums, strip, panel)


_HALVES = tuple(product(("float16", "bfloat16"), ("float16", "bfloat16", "float32"), ("float32",)))
PLAIN = MicroKernel("plain", (), bool)  # Any types on any CPU. For floats it is one FMA.
WIDEN = MicroKernel("widen", _HALVES, bool, packed_as="float32")
