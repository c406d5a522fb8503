"""The ways to lay a micro-kernel's vectors on a contraction, and what follows from each."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property

from tvm import ir
from tvm.s_tir import Schedule
from tvm.s_tir.schedule import LoopRV

from schedlib.analysis.contraction import Contraction
from schedlib.analysis.ir import ceil_div
from schedlib.analysis.packed_words import fields_in_a_word
from schedlib.analysis.reducers import split_updates
from schedlib.analysis.stages import Access, Axis, guessed_volume
from schedlib.base import marks
from schedlib.intrinsics.micro_kernels.kernel import PLAIN, MicroKernel
from schedlib.kernels.dense.packing import Pack
from schedlib.schedules.steps import Style, fuse, split, vectorize
from schedlib.target.cpu import Cpu


@dataclass(frozen=True)
class Tiling:
    style: Style
    tile_m: int
    tile_n: int
    tile_k: int  # steps of the depth that are unrolled
    row_steps: int  # of `blocked_row` in a task: strips, or single outer rows
    panels: int  # in a task
    share_panels: bool  # pack once for all tasks, not in each
    rows_first: bool  # Tasks go along a block of rows, so that a thread keeps to its own rows.
    block_k: int | None
    reorder: bool
    packed: bool
    packed_strips: list[Access]
    padded_in_place: list[Access]
    padded_by_strip: list[Access]
    prefetch: bool


@dataclass(frozen=True)
class Nest:
    tasks: list[LoopRV]
    pc: LoopRV | None
    band: LoopRV  # one strip, or as many as a transpose takes at once
    jr: LoopRV
    depth: list[LoopRV]
    unrolled_depth: list[LoopRV]
    tile_rows: LoopRV
    tile_columns: LoopRV


class Variant:
    """Outer products: vectors run along the columns, and each of a strip's values is broadcast."""

    def __init__(
        self,
        view: Contraction,
        cpu: Cpu,
        kernel: MicroKernel = PLAIN,
        constants: Collection[ir.Var] = (),
    ):
        self.view, self.cpu, self.kernel, self._constants = view, cpu, kernel, constants
        self.lanes = cpu.lanes(max(write.element_bytes for write in view.stage.writes))
        self.step_columns, self.step_depth = self.lanes, kernel.group  # what one instruction covers
        self.vector_axis = view.column
        self.vector_operands = [operand for operand in view.operands if view.has_columns(operand)]
        # Those that can be cut into panels, for each task to pack or prefetch its own.
        shared = [operand for operand in view.panels if operand in self.vector_operands]
        self.panels = [operand for operand in shared if view.can_pack(operand, view.column)]
        self.packable = self.panels
        self.windows = view.windows  # read as one whole vector for each tap
        self.turned = view.column if view.is_turned else None  # The write-back transposes this.

    @cached_property
    def strided(self) -> list[Access]:
        axis = self.vector_axis
        return [o for o in self.vector_operands if axis and o.stride(axis) not in (0, 1)]

    @cached_property
    def depth_order(self) -> list[Axis]:
        """Last come the taps that slide along the rows, so that those share what they load."""
        row, summed = self.view.row, self.view.stage.reduced
        if not (self.windows and row and split_updates(self.view.stage.block.body)):
            return summed
        window = self.windows[0]
        is_free = self.step_depth == 1 and len(self.view.stage.writes) == 1
        return sorted(
            summed, key=lambda k: is_free and window.dimensions(k) == window.dimensions(row)
        )

    def widened(self, operand: Access) -> str | None:
        """The type that packing gives an operand, if it is not its own. Weights stay small."""
        is_weights = operand in self.panels and operand.buffer in self._constants
        wide = self.kernel.packed_as
        return None if is_weights or wide == operand.dtype else wide

    def held(self, tile_m: int, vectors: int) -> tuple[list[Access], int]:
        """The side that waits in registers while the other passes, and its length in vectors."""
        return self.view.panels, vectors

    def cycles(self, step: float, sums: int) -> float:
        """For a tile of so many vectors of sums, from the cycles of one step."""
        write_back = self.lanes * self.cpu.chip.transpose_cycles if self.turned else 1
        return self.view.depth / self.kernel.group * step + sums * write_back

    def unrolling(self, sums: int) -> int:
        """Enough steps to hide the loop."""
        stage, k = self.view.stage, self.depth_order[-1]
        if self.kernel.group > 1 or not k.is_static:
            return 1
        if (fields := fields_in_a_word(stage)) > 1:
            return fields  # so that each shift is a constant
        if k.size <= 7 and len(stage.reduced) > 1 and len(stage.writes) == 1:
            return k.size  # a convolution's window
        # On ARM, LLVM would load both steps' operands first, and spill them.
        return 2 if sums <= 16 and k.size % 2 == 0 and "neon" not in self.cpu.features else 1

    def add_packs(self, pack: Callable[..., Pack], tile_n: int) -> tuple[list[Pack], list[Pack]]:
        """(for all tasks, for each). A lane takes a group of neighbours along k from both."""
        view, group = self.view, 1 if self.kernel.takes_nibbles else self.kernel.group
        strips, interleaved = [], None
        if group > 1 or self.kernel.packed_as:
            k, shared = view.stage.reduced[-1], [o for o in view.operands if o not in self.panels]
            copied = [o for o in shared if self.widened(o) or (group > 1 and o.stride(k) != 1)]
            strips = [pack(operand, k, None, self.widened(operand)) for operand in copied]
            interleaved = (k, group) if group > 1 else None
        panels = [pack(o, view.column, tile_n, self.widened(o), interleaved) for o in self.panels]
        return strips, panels

    def split_depth(self, sch: Schedule, k: list[LoopRV], tile_k: int) -> list[list[LoopRV]]:
        """(loops, unrolled loops, the loop that one instruction stands for)"""
        last, group = k[-1], []
        if self.kernel.is_written:
            last, *group = split(sch, last, self.kernel.group)
            sch.annotate(group[0], marks.DOT, self.kernel.name)
        last, *unrolled = split(sch, last, tile_k) if tile_k > 1 else [last]
        return [[*k[:-1], last], unrolled, group]

    def vectorize(self, sch: Schedule, nest: Nest, tiling: Tiling) -> LoopRV:
        """Return the loop over the vectors of one row."""
        vectors, lanes = split(sch, nest.tile_columns, min(self.lanes, tiling.tile_n))
        if not tiling.reorder:
            sch.reorder(*nest.depth, *nest.unrolled_depth, lanes)
        vectorize(sch, tiling.style, lanes)
        return vectors


class DotVariant(Variant):
    """Inner products: vectors run along the depth, so operands stored that way need no packing."""

    def __init__(self, view: Contraction, cpu: Cpu):
        super().__init__(view, cpu)
        self.step_columns, self.step_depth, self.vector_axis = 1, self.lanes, view.stage.reduced[-1]
        self.vector_operands, self.panels, self.windows, self.turned = view.operands, [], [], None
        reused = [o for o in self.strided if set(view.stage.spatial) - o.axes]
        self.packable = [operand for operand in reused if view.can_pack(operand, self.vector_axis)]

    def held(self, tile_m: int, vectors: int) -> tuple[list[Access], int]:
        sides = (self.view.panels, vectors), (self.view.strips, tile_m)
        return min(sides, key=lambda side: len(side[0]) * side[1]) if tile_m > 1 else sides[0]

    def cycles(self, step: float, sums: int) -> float:
        chip, run = self.cpu.chip, guessed_volume(self.view.depth_run)
        steps = ceil_div(run, min(self.lanes, 1 << (run.bit_length() - 1)))
        return self.view.depth / run * (chip.dot_stall * steps * step + sums * chip.fold_cycles)

    def unrolling(self, sums: int) -> int:
        """Enough partial sums to hide the latency of a lone one."""
        return 4 if sums <= 2 and self.view.stage.reduced[-1].guessed_size >= 16 * self.lanes else 1

    def add_packs(self, pack: Callable[..., Pack], tile_n: int) -> tuple[list[Pack], list[Pack]]:
        return [pack(operand, self.vector_axis, None) for operand in self.packable], []

    def split_depth(self, sch: Schedule, k: list[LoopRV], tile_k: int) -> list[list[LoopRV]]:
        run = len(self.view.depth_run)
        return [[*k[:-run], fuse(sch, k[-run:])], [], []]

    def vectorize(self, sch: Schedule, nest: Nest, tiling: Tiling) -> LoopRV:
        if tiling.style.vectorize:
            sch.annotate(nest.depth[-1], marks.LANES, self.lanes * tiling.tile_k)
        return nest.tile_columns
