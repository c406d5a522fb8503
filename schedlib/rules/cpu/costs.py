"""A back-of-the-envelope model of a CPU, in cycles. It ranks choices; it does not predict times."""

import math
from dataclasses import dataclass
from functools import cached_property

from schedlib.analysis.matrix_view import MatrixView
from schedlib.analysis.reductions import multiplications
from schedlib.analysis.stages import Access, Axis, volume
from schedlib.intrinsics.dot_products import DotProduct
from schedlib.target import Cpu

PORTS = 2  # vector FMAs, and vector loads, that start in a cycle
ISSUE_WIDTH = 3.4  # of both kinds together, on x86. NEON loads several rows' scalars as one.
FMA_LATENCY = 4
# What a load costs even when a port is free. Vectors come from L2, and scalars from L1.
VECTOR_FRICTION, SCALAR_FRICTION = 0.25, 0.13
LOOP_OVERHEAD = 0.5
FOLD_CYCLES = 6  # summing the lanes of one vector
TRANSPOSE_CYCLES = 0.7  # for each element
STREAM_BYTES = 12  # that a core draws from the shared cache in a cycle
MEMORY_BYTES = 5  # and from main memory
L1_WAYS, L1_WAY_BYTES, LINE_BYTES = 8, 4096, 64
WAKE_CYCLES = 12_000  # less work than this finishes before other threads could help


def ceil_div(total: int, part: int) -> int:
    return -(-total // part)


@dataclass(frozen=True)
class Kernel:
    """A register tile's inner loop, for one way of vectorizing a reduction."""

    view: MatrixView
    cpu: Cpu
    dot: bool
    instruction: DotProduct | None = None  # for int8

    @property
    def group(self) -> int:
        return self.instruction.group if self.instruction else 1

    @cached_property
    def lanes(self) -> int:
        return self.cpu.lanes(max(write.element_bytes for write in self.view.stage.writes))

    @property
    def vector_axis(self) -> Axis | None:
        return self.view.stage.reduced[-1] if self.dot else self.view.column

    @cached_property
    def packable(self) -> list[Access]:
        view = self.view
        if self.dot:
            reused = [o for o in view.operands if set(view.stage.spatial) - o.axes]
            return [o for o in reused if o in self._strided and view.can_pack(o, self.vector_axis)]
        return [o for o in view.panels if view.has_columns(o) and view.can_pack(o, view.column)]

    @cached_property
    def must_pack(self) -> bool:
        return self.group > 1 or any(operand in self._strided for operand in self.packable)

    def vectors(self, tile_n: int) -> int:
        return tile_n if self.dot else ceil_div(tile_n, self.lanes)

    def registers(self, tile_m: int, tile_n: int) -> int:
        """Accumulators, one side of the tile's operands held, and the other passing through."""
        view, vectors = self.view, self.vectors(tile_n)
        outputs = len(view.stage.writes)
        panels = max(len(view.panels), self._values) if view.panels else 0
        held = panels * vectors if tile_m > 1 else 0
        passing = min(max(len(view.operands) - len(view.panels), self._values), tile_m)
        if self.dot:
            held = min(held, len(view.panels) * vectors, len(view.strips) * tile_m)
        fused = "fma" in self.cpu.features or self.cpu.architecture == "aarch64"
        products = int((outputs == 1 and self._multiplications > 1) or not fused)
        derived = vectors if outputs > 1 and (self.dot or tile_m == 1) else 0
        # LLVM loads rows ahead on ARM, which multiplies by a lane, and for several outputs.
        ahead = 2 * ("neon" in self.cpu.features) + 2 * (outputs > 1 and tile_m > 2)
        # LLVM keeps what one step of a window shares with the next.
        overlap = tile_m * vectors // 2 if view.windows else 0
        extra = products + derived + ahead + overlap
        return tile_m * vectors * outputs + held + passing + extra

    def tile_cycles(self, tile_m: int, tile_n: int) -> float:
        """One tile, from its first product to its write-back."""
        vectors = self.vectors(tile_n)
        loads = friction = 0.0
        for by_row, by_column, cost in self._loads:
            count = (tile_m if by_row else 1) * (vectors if by_column else 1) * cost
            loads += count
            friction += count * (VECTOR_FRICTION if by_column or self.dot else SCALAR_FRICTION)
        sides = ((tile_m, self.view.strips), (vectors, self.view.panels))
        derived = sum(count * max(self._values - len(side), 0) for count, side in sides if side)
        arithmetic = (tile_m * vectors * self._multiplications + derived) / PORTS
        issue = 0 if "neon" in self.cpu.features else (arithmetic * PORTS + loads) / ISSUE_WIDTH
        step = max(arithmetic, loads / PORTS, issue, FMA_LATENCY) + friction + LOOP_OVERHEAD
        if self._wastes_cache(tile_m, vectors):
            step *= 1.3
        return self._steps * step + tile_m * vectors * self._write_back

    def cycles(self, tile_m: int, tile_n: int, rows: int = 0, columns: int = 0) -> float:
        """A matrix of `rows` by `columns`, edge tiles included. The default is the whole of one."""
        return sum(
            down * across * self.tile_cycles(m, n)
            for m, down in _pieces(rows or self.view.rows, tile_m)
            for n, across in _pieces(columns or self.view.columns, tile_n)
        )

    def total_cycles(self, tile_m: int, tile_n: int) -> float:
        return volume(self.view.batch + self.view.outer_rows) * self.cycles(tile_m, tile_n)

    def panel_bytes(self, tile_n: int) -> int:
        widening = 2 if self.instruction and self.instruction.widened else 1
        return self.view.depth * tile_n * widening * sum(p.element_bytes for p in self.view.panels)

    def packing_cycles(self, operand: Access) -> float:
        strided = operand in self._strided
        return volume(operand.axes) * (TRANSPOSE_CYCLES if strided else self.group / self.lanes)

    def _wastes_cache(self, tile_m: int, vectors: int) -> bool:
        view = self.view
        if view.windows and not self.dot:
            return vectors * self.cpu.lanes(1) < LINE_BYTES and view.columns > vectors * self.lanes
        if view.columns <= vectors * self.lanes and not self.dot and self._strips_are_large:
            return tile_m >= L1_WAYS  # Each row is a stream that is read once, beside the panel.
        return tile_m > L1_WAYS and self._rows_collide

    @cached_property
    def _strips_are_large(self) -> bool:
        size = sum(volume(strip.axes) * strip.element_bytes for strip in self.view.strips)
        return len(self.view.stage.reduced) == 1 and size > self.cpu.l2_bytes * self.cpu.cores

    @cached_property
    def _strided(self) -> list[Access]:
        axis = self.vector_axis
        operands = [o for o in self.view.operands if self.dot or self.view.has_columns(o)]
        return [o for o in operands if axis and o.stride(axis) not in (0, 1)]

    @cached_property
    def _loads(self) -> list[tuple[bool, bool, float]]:
        """For each operand: does it differ by row, by column, and what one vector of it costs."""

        def cost(operand: Access) -> float:
            if operand not in self._strided or operand in self.packable or not self.vector_axis:
                return 1
            stride = operand.stride(self.vector_axis)
            return 2 * min(abs(stride or self.lanes), self.lanes)

        view = self.view
        return [(view.row in o.axes, view.has_columns(o), cost(o)) for o in view.operands]

    @cached_property
    def _rows_collide(self) -> bool:
        """Whether a strip's rows all fall in one set of the L1 cache."""
        row = self.view.row
        steps = [(s.stride(row) or 1) * s.element_bytes for s in self.view.strips if row]
        return any(step % L1_WAY_BYTES == 0 for step in steps)

    @cached_property
    def _multiplications(self) -> int:
        if self.instruction:
            return self.instruction.cost
        # Integers have no FMA, and their multiply is slow.
        return multiplications(self.view.stage) * (
            3 if "int" in self.view.stage.writes[0].dtype else 1
        )

    @cached_property
    def _values(self) -> int:
        """With several outputs, each product takes its own from each side, loaded or derived."""
        return min(self._multiplications, 3) if len(self.view.stage.writes) > 1 else 1

    @cached_property
    def _steps(self) -> float:
        if not self.dot:
            return self.view.depth / self.group
        run = volume(self.view.depth_run)
        lanes = min(self.lanes, 1 << int(math.log2(run)))
        # Both sides of a dot product stream from L2, which does not quite keep up.
        return 1.2 * self.view.depth / run * ceil_div(run, lanes)

    @cached_property
    def _write_back(self) -> float:
        view = self.view
        if self.dot:
            return FOLD_CYCLES * len(view.stage.writes) * view.depth / volume(view.depth_run)
        return len(view.stage.writes) * (self.lanes * TRANSPOSE_CYCLES if view.is_turned else 1)


def _pieces(extent: int, tile: int) -> list[tuple[int, int]]:
    """(size, count) of the whole tiles and of the edge tile."""
    return [(s, n) for s, n in ((tile, extent // tile), (extent % tile, 1)) if s and n]
