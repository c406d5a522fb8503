"""A back-of-the-envelope model of a CPU, in cycles. It ranks choices; it does not predict times."""

from functools import cached_property

from schedlib.analysis.ir import bytes_of, ceil_div
from schedlib.analysis.packed_words import fields_in_a_word
from schedlib.analysis.stages import Access, guessed_volume
from schedlib.kernels.dense.variants import Variant
from schedlib.target.microarchitectures import LINE_BYTES

# Contiguous operands are packed only if this many strips will read them.
STRIPS_TO_REPAY_PACKING = 4
_SPILLING = 2  # times as long
_SHORT_WINDOW, _UNROLLED_PRODUCTS = 7, 30  # steps, and products in each, that LLVM would unroll


class TileModel:
    """The registers and cycles of a register tile of any size, in one variant."""

    def __init__(self, variant: Variant):
        self.variant, self.view, self.cpu = variant, variant.view, variant.cpu
        self._chip, self._outputs = variant.cpu.chip, len(variant.view.stage.writes)
        self._instructions = variant.kernel.instructions(self.view.stage)
        self._temporaries = variant.kernel.temporaries(self.view.stage, self.cpu)
        # With several outputs, each product takes its own value from each side, loaded or derived.
        self._values = min(self._instructions, 3) if self._outputs > 1 else 1
        self._fields = fields_in_a_word(self.view.stage) if self.view.stage.reduced else 1
        strided = any(operand in variant.strided for operand in variant.packable)
        self.must_pack = variant.kernel.group > 1 or bool(variant.kernel.packed_as) or strided

    def vectors(self, tile_n: int) -> int:
        return ceil_div(tile_n, self.variant.step_columns)

    def registers(self, tile_m: int, tile_n: int) -> float:
        vectors = self.vectors(tile_n)
        if (own := self.variant.kernel.registers(tile_m, vectors)) is not None:
            return own
        if self._fields > 1:  # Scales and zeros can be operands in memory.
            return tile_m * vectors + (2 if tile_m > 1 else 1) * vectors + 4
        live = sum(self.live_values(operand, tile_m, vectors) for operand in self.view.operands)
        return round(tile_m * vectors * self._outputs + live + self._temporaries, 6)

    def live_values(self, operand: Access, tile_m: int, vectors: int) -> float:
        """The registers that hold an operand's values at once, or what is derived from them."""
        held, length = self.variant.held(tile_m, vectors)
        if operand in held:
            values = max(self._values / len(held), self.variant.kernel.rows)
            return length * (values if tile_m > 1 else values - 1)  # Used once, a load needs none.
        if operand in self.view.windows:  # LLVM keeps what one tap shares with the next.
            return 1 + 2 * tile_m * vectors // 3 + 2 * ("neon" in self.cpu.features)
        # LLVM loads rows ahead for several outputs, and on ARM, which multiplies by a lane.
        passing = len(self.view.operands) - len(held)
        rows = min(tile_m, max(2 * self._values - 1, passing)) + 2 * ("neon" in self.cpu.features)
        return rows / passing

    def tile_cycles(self, tile_m: int, tile_n: int) -> float:
        """One tile, from its first product to its write-back."""
        chip, vectors = self._chip, self.vectors(tile_n)
        loads = loading = friction = 0.0
        for operand, by_row, by_column, cost, is_vector in self._loads:
            rows = self._rows_loaded(operand, tile_m) if by_row else 1
            count = rows * (vectors if by_column else 1) * cost
            loads += count
            loading += count / (chip.load_ports if is_vector else max(chip.load_ports, 1))
            friction += count * (chip.vector_load_cycles if is_vector else chip.scalar_load_cycles)
        sides = ((tile_m, self.view.strips), (vectors, self.view.panels))
        derived = sum(count * max(self._values - len(side), 0) for count, side in sides if side)
        products = tile_m * vectors * self._instructions + derived + vectors * self._unpacking
        ports = products / chip.fma_ports, loading
        busy = sum(ports) if chip.in_order else max(*ports, (products + loads) / chip.issue_width)
        step = max(busy, chip.fma_latency) + friction + chip.loop_cycles
        step *= chip.conflict_stall if self._wastes_cache(tile_m, vectors) else 1
        if self._has_short_window and products < _UNROLLED_PRODUCTS:
            step *= chip.conflict_stall
        step *= _SPILLING if self._spills_its_strip(tile_m, tile_n) else 1
        cycles = self.variant.cycles(step, tile_m * vectors * self._outputs)
        return cycles + self._short_runs(tile_m, tile_n) * chip.run_cycles

    def _spills_its_strip(self, tile_m: int, tile_n: int) -> bool:
        """With AVX, LLVM holds all of a strip's values at once if each meets one whole vector."""
        view, variant, cpu = self.view, self.variant, self.cpu
        is_plain = variant.step_depth == self._outputs == 1 and not variant.kernel.is_written
        if not (is_plain and view.panels and view.strips and "avx" in cpu.features):
            return False
        is_odd = tile_n <= variant.lanes or tile_n % variant.lanes  # or vectors of two widths
        held = self.registers(tile_m, tile_n) + tile_m - 1
        return bool(is_odd) and cpu.vector_bytes == 32 and held > cpu.registers

    def _rows_loaded(self, operand: Access, tile_m: int) -> float:
        """In one step. Unrolled taps share what they load for neighbouring rows."""
        if (overlap := self.overlaps.get(operand)) is None:
            return tile_m
        taps, stride = overlap
        return min(tile_m, ((tile_m - 1) * stride + taps) / taps)

    def _short_runs(self, tile_m: int, tile_n: int) -> int:
        """The pieces of rows, far from one another, in which a tile goes through a large array."""
        view, variant = self.view, self.variant
        if tile_n >= view.columns or variant.turned or variant.step_columns == 1:
            return 0
        if variant.windows:  # A depthwise tile gains more by keeping its few weights in registers.
            return 0 if view.panels else tile_m
        return tile_m * sum(w.guessed_bytes > self._chip.l2_bytes for w in view.stage.writes)

    def cycles(self, tile_m: int, tile_n: int, columns: int = 0, rows: int = 0) -> float:
        """One matrix, or so many of its columns and rows, edge tiles included."""
        return sum(
            down * across * self.tile_cycles(m, n)
            for m, down in _pieces(rows or self.view.rows, tile_m)
            for n, across in _pieces(columns or self.view.columns, tile_n)
        )

    def rank(self, tile_m: int, tile_n: int) -> float:
        """Those cycles, with what else speaks against a tile."""
        # A ragged last panel is more code, and leaves the threads' shares uneven.
        ragged = 1.03 if self.view.columns % tile_n else 1
        uncached = 1.1 if self.panel_bytes(tile_n) > 0.6 * self._chip.l2_bytes else 1
        cycles = self.cycles(tile_m, tile_n)
        return cycles * ragged * uncached * self._imbalance(tile_m, tile_n, cycles)

    def _imbalance(self, tile_m: int, tile_n: int, cycles: float) -> float:
        """The busiest thread's time, with the smallest tasks, over an even share."""
        view, threads, row = self.view, self.cpu.cores, self.view.blocked_row
        matrices = guessed_volume(view.batch + view.outer_rows)
        if not view.stage.is_static or cycles * matrices <= self._chip.wake_cycles:
            return 1
        steps = ceil_div(view.rows, tile_m) if row is None or row is view.row else row.size
        tasks = guessed_volume(view.batch) * steps * ceil_div(view.columns, tile_n)
        # With fewer panels than threads, several threads each wait for the same one.
        repeats = max(threads - guessed_volume(view.batch) * ceil_div(view.columns, tile_n), 0)
        waiting = repeats * self.panel_bytes(tile_n) / self._chip.memory_bandwidth
        return ceil_div(tasks, threads) * threads / tasks + waiting / (cycles * matrices)

    def panel_bytes(self, tile_n: int) -> int:
        return tile_n * sum(
            self._depth_of(panel) * bytes_of(self.variant.widened(panel) or panel.dtype)
            for panel in self.view.panels
        )

    def _depth_of(self, panel: Access) -> int:
        """Packed weights have fewer words than steps, and their scales fewer still."""
        if self._fields == 1:
            return self.view.depth
        steps = guessed_volume(axis for axis in self.view.stage.reduced if axis in panel.axes)
        return steps // self._fields if panel.dtype == "uint32" else steps

    def packing_cycles(self, operand: Access) -> float:
        if operand in self.variant.strided:
            return guessed_volume(operand.axes) * self._chip.transpose_cycles
        if self._fields > 1:
            return guessed_volume(operand.axes) / self._fields / self.variant.lanes
        return guessed_volume(operand.axes) * min(self.variant.kernel.group, 4) / self.variant.lanes

    def _wastes_cache(self, tile_m: int, vectors: int) -> bool:
        variant, is_whole_row = self.variant, self.view.columns <= vectors * self.variant.lanes
        if variant.kernel.takes_nibbles and self.view.rows == 1:
            # Each vector goes through a block by itself, so a wide panel is read out of order.
            return vectors * self.cpu.vector_bytes > 2 * LINE_BYTES
        if variant.windows:
            return vectors * self.cpu.vector_bytes < LINE_BYTES and not is_whole_row
        if (
            self._has_strips_across_lines
            and self.view.columns < STRIPS_TO_REPAY_PACKING * vectors * variant.lanes
        ):
            return True
        if is_whole_row and self._has_large_scalar_strips:
            return tile_m >= self._chip.tile_streams
        return tile_m > self._chip.l1_ways and self._rows_collide

    @cached_property
    def _unpacking(self) -> float:
        """Instructions for each vector of packed weights. Half of them find a port with no FMA."""
        if self._fields == 1:
            return 0
        return (12 if self.variant.kernel.takes_nibbles else 5) / 2

    @cached_property
    def _has_short_window(self) -> bool:
        """With several outputs on ARM, LLVM unrolls it unasked, loads all its taps, and spills."""
        reduced = self.view.stage.reduced
        is_short = len(reduced) > 1 and reduced[-1].guessed_size <= _SHORT_WINDOW
        return is_short and self._outputs > 1 and "neon" in self.cpu.features

    @cached_property
    def _scalar_strips(self) -> list[Access]:
        return [s for s in self.view.strips if s not in self.variant.vector_operands]

    @cached_property
    def _has_large_scalar_strips(self) -> bool:
        size = sum(strip.guessed_bytes for strip in self._scalar_strips)
        return len(self.view.stage.reduced) == 1 and size > self._chip.l2_bytes * self.cpu.cores

    @cached_property
    def _has_strips_across_lines(self) -> bool:
        """Each step of a large strip takes a few scalars from a new line."""
        return any(
            (strip.stride(k) or 0) * strip.element_bytes > LINE_BYTES
            for strip in self._scalar_strips
            if strip.guessed_bytes > self._chip.l2_bytes
            for k in self.view.stage.reduced[-1:]
        )

    @cached_property
    def overlaps(self) -> dict[Access, tuple[int, int]]:
        """For each window whose last taps are unrolled: (their count, a row's stride in them)."""
        row, variant = self.view.row, self.variant
        if not (row and variant.windows):
            return {}
        k = variant.depth_order[-1]
        taps, found = variant.unrolling(self.cpu.registers), {}
        for window in variant.windows:
            if window.dimensions(k) == window.dimensions(row) and (tap := window.stride(k)):
                found[window] = taps, max((window.stride(row) or tap) // tap, 1)
        return found

    @cached_property
    def _loads(self) -> list[tuple[Access, bool, bool, float, bool]]:
        """(operand, differs by row, by column, loads for one value, that is a vector)"""
        variant, view, axis = self.variant, self.view, self.variant.vector_axis

        def count(operand: Access) -> float:
            if self._fields > 1:  # The share of its 32-bit words that one step reads.
                k, is_words = view.stage.reduced[-1], operand.dtype == "uint32"
                steps = self._fields if is_words else 4 // operand.element_bytes
                return variant.kernel.group / (steps if k in operand.axes else k.guessed_size)
            if operand not in variant.vector_operands and self.cpu.architecture == "arm":
                # With no FMA by a lane: an address, a load, and a copy to every lane.
                return 1 if self._has_short_window else 3
            is_half = "float16" in (variant.widened(operand) or operand.dtype)
            if is_half and not variant.kernel.is_written and operand not in variant.vector_operands:
                return 4  # a load, a conversion, and a copy to every lane
            if not axis or operand not in variant.strided or operand in variant.packable:
                return 1
            return 2 * min(abs(operand.stride(axis) or variant.lanes), variant.lanes)

        return [
            (o, view.row in o.axes, view.has_columns(o), count(o), o in variant.vector_operands)
            for o in view.operands
        ]

    @cached_property
    def _rows_collide(self) -> bool:
        """Whether a strip's rows all fall in one set of the L1 cache."""
        row, way_bytes = self.view.row, self._chip.l1_bytes // self._chip.l1_ways
        steps = [(s.stride(row) or 1) * s.element_bytes for s in self.view.strips if row]
        return any(step % way_bytes == 0 for step in steps)


def _pieces(extent: int, tile: int) -> list[tuple[int, int]]:
    """(size, count) of the whole tiles and of the edge tile."""
    return [(s, n) for s, n in ((tile, extent // tile), (extent % tile, 1)) if s and n]
