"""The rule for every reduction that can be seen as a matrix product: its knobs and defaults."""

from collections import defaultdict
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import product

from schedlib.analysis.contraction import Contraction
from schedlib.analysis.ir import ceil_div
from schedlib.analysis.packed_words import NibbleProduct, fields_in_a_word
from schedlib.analysis.reducers import split_updates
from schedlib.analysis.reductions import can_spread_over_lanes, is_contraction, product_types
from schedlib.analysis.stages import Access, Stage, guessed_volume
from schedlib.intrinsics.micro_kernels import MICRO_KERNELS
from schedlib.intrinsics.micro_kernels.kernel import PLAIN, MicroKernel
from schedlib.kernels.dense.blocks import Blocking
from schedlib.kernels.dense.costs import STRIPS_TO_REPAY_PACKING, TileModel
from schedlib.kernels.dense.loops import schedule_dense, turning_epilogue
from schedlib.kernels.dense.variants import DotVariant, Tiling, Variant
from schedlib.schedules.cpu_rule import CpuRule
from schedlib.schedules.knobs import Values, suggest, withdraw
from schedlib.schedules.partition import even_part, parts
from schedlib.schedules.program import Program
from schedlib.schedules.rule import Names, Sizes, knob, switch

_VARIANTS = ("outer", "transposed", "dot")
_SPLITS = ("columns", "rows")
_UNROLLED = range(1, 65)  # Past this, the code would take minutes to compile.
_MAX_TILE_ROWS, _MAX_TILE_VECTORS = 16, 8
_WIDE_ROW = 4  # vectors, whose sums hide each other's latency
# A search leaves out variants and tiles that the model puts this far behind the best.
_HOPELESS = 2.0
# It begins with the variants, and the few tiles, that are no further behind than this.
_CLOSE_VARIANT, _CLOSE_TILE, _CLOSE_TILES = 1.5, 1.25, 4
# Up to this many taps, testing each for the border costs less than a padded copy.
_SMALL_WINDOW = 32
# Fewer constant weights than this arrive too soon for prefetching to matter.
_COLD_BYTES = 128 * 1024
_TURNED_HANDICAP = 1.25
# For each thread. Beside more, the first wait is nothing, and L2 is better spent on wider blocks.
_ROWS_TO_HIDE_WEIGHTS = 2048


class RegisterTiles(CpuRule[Contraction]):
    families = ("dense", "conv", "reduction")
    reorder, blocking = switch(), switch()

    @classmethod
    def match(cls, program: Program, stage: Stage) -> Contraction:
        return Contraction.of(stage)

    def apply(self) -> None:
        view, variant = self.model.view, self.model.variant
        (tile_m, tile_n), tile_k = self.tile, self.tile_k if view.stage.reduced else 1
        self.knobs.limit(self._is_promising)
        suggest(self.knobs, "variant", self._close_variants)
        suggest(self.knobs, "tile_n", lambda: self._close_tiles(None, 1))
        suggest(self.knobs, "tile_m", lambda: self._close_tiles(tile_n, 0))
        needs_packing = variant.kernel.is_written or variant.kernel.packed_as
        if needs_packing and not (self.is_packed and self.reorder):
            variant = Variant(view, self.cpu)
            withdraw(self.knobs, "instruction")
        style = self.style(variant.lanes)
        if self.may_be_long and self.cycles_per_waking() <= self.cpu.chip.wake_cycles:
            style = self.alone_if_short(style, view.stage.guessed_iterations)
        if self._is_too_long_unrolled():
            style = replace(style, unroll=False)
            withdraw(self.knobs, "unroll")
        row_steps, panels, share_panels, block_k = 1, 1, True, None
        if self.blocking:
            block_k = self.block_depth if self.block_depth < self.depth else None
            row_steps, panels, share_panels = self.blocks.task(self.block_m, self.block_n)
        tiling = Tiling(
            style=style,
            tile_m=tile_m,
            tile_n=tile_n,
            tile_k=tile_k,
            row_steps=row_steps,
            panels=panels,
            share_panels=share_panels,
            rows_first=self.blocks.rows_first,
            block_k=block_k,
            reorder=self.reorder,
            packed=self.is_packed,
            packed_strips=self.strided_strips if self.is_packed else [],
            padded_in_place=variant.windows if view.depth <= _SMALL_WINDOW else [],
            padded_by_strip=[
                o for o in variant.windows if set(view.stage.spatial) <= o.axes and not block_k
            ],
            prefetch=self.blocks.prefetch,
        )
        schedule_dense(self.program, variant, tiling)

    # The register tile.

    @knob(MICRO_KERNELS, interest=0.1)
    def instruction(self) -> Names:
        return self.best_instruction, list(self.usable)

    @knob(_VARIANTS, interest=0.3)
    def variant(self) -> Names:
        return self.best_variant, list(_VARIANTS)

    @knob(range(1, 513))
    def tile_n(self) -> Sizes:
        return _best_tile(self.model)[1], [n for m in self.models.values() for _, n in tiles_of(m)]

    @knob(_UNROLLED)
    def tile_m(self) -> Sizes:
        heights = [m for model in self.models.values() for m, _ in tiles_of(model)]
        return _best_tile(self.model, _fit_columns(self.model, self.tile_n))[0], heights

    @knob(_UNROLLED)
    def tile_k(self) -> Sizes:
        sums = self.tile[0] * self.model.vectors(self.tile[1])
        k = self.model.variant.depth_order[-1].guessed_size
        return self.model.variant.unrolling(sums), [n for n in (1, 2, 4, min(k, 8)) if n <= k]

    # Packing.

    @knob(bool, interest=0.5)
    def packed(self) -> bool:
        (tile_m, tile_n), view, variant = self.tile, self.model.view, self.model.variant
        if self.model.must_pack or self.strided_strips:
            return True
        if view.column and not view.column.is_static and view.rows > 1:
            return True  # An edge tile can read past the end of a panel, but not of the operand.
        if any(panel.buffer in self.program.constants for panel in variant.panels):
            return view.columns > tile_n
        strips = guessed_volume(view.outer_rows) * ceil_div(view.rows, tile_m)
        size = sum(view.depth * view.columns * panel.element_bytes for panel in variant.panels)
        is_large = view.columns > tile_n and size > self.cpu.chip.unpacked_bytes
        return is_large and strips >= STRIPS_TO_REPAY_PACKING

    @knob(bool, interest=0.3)
    def prefetch(self) -> bool:
        """A short, open input has too few strips to spread the requests over.

        The tasks of an open image may be single rows, each of which would ask for the same panels.
        """
        view = self.model.view
        if view.open_batch and view.blocked_row is not view.row:
            return False
        is_cold = sum(p.guessed_bytes for p in self.constant_panels) > _COLD_BYTES
        rows = guessed_volume(view.outer_rows) * view.rows
        is_cold = is_cold and rows <= _ROWS_TO_HIDE_WEIGHTS * self.cpu.cores
        return is_cold and (view.stage.is_static or rows > 2 * self.tile[0])

    # Blocks for the cache and the threads.

    @knob(_SPLITS)
    def split(self) -> Names:
        """Where there are blocks both ways: what each thread keeps to."""
        return "columns", list(_SPLITS)

    @knob(int)
    def block_k(self) -> Sizes:
        depths = [d for d in (8, 16, 32, 64, 128, 256, 384, 512, 1024, 2048) if d < self.depth]
        return self.blocks.best_depth(self.depth, depths, self.is_packed), [*depths, self.depth]

    @knob(int)
    def block_m(self) -> Sizes:
        rows = axis.guessed_size if (axis := self.model.view.blocked_row) else 1
        return min(self.best_block[0], rows), parts(rows)

    @knob(int)
    def block_n(self) -> Sizes:
        return min(self.best_block[1], self.model.view.columns), parts(self.model.view.columns)

    # What the knobs are reasoned from.

    @cached_property
    def usable(self) -> dict[str, dict[str, TileModel]]:
        """By micro-kernel, and then by variant."""
        view, stage, cpu = self.view, self.view.stage, self.cpu
        plain, constants = {"outer": Variant(view, cpu)}, self.program.constants
        # Only along the columns does a vector of packed weights need one shift for all its lanes.
        is_free = not stage.reduced or fields_in_a_word(stage) == 1
        if is_free and view.row is not None:
            plain["transposed"] = Variant(view.transposed(), cpu)
        if is_free and stage.reduced and can_spread_over_lanes(stage):
            plain["dot"] = DotVariant(view, cpu)
        found: dict[str, dict[str, TileModel]] = defaultdict(dict)
        for kernel, (name, variant) in product(MICRO_KERNELS.values(), plain.items()):
            if kernel.runs_on(cpu) and not kernel.is_matrix_unit and _can_run(kernel, variant):
                found[kernel.name][name] = TileModel(Variant(variant.view, cpu, kernel, constants))
        return {**found, PLAIN.name: {name: TileModel(variant) for name, variant in plain.items()}}

    @cached_property
    def best_instruction(self) -> str:
        return min(self.usable, key=self.least_cycles)

    @cached_property
    def models(self) -> dict[str, TileModel]:
        return self.usable[self.instruction if len(self.usable) > 1 else PLAIN.name]

    @cached_property
    def best_variant(self) -> str:
        return min(self.models, key=lambda name: self._least_cycles(self.models[name]))

    @cached_property
    def model(self) -> TileModel:
        if self.variant not in self.models:
            withdraw(self.knobs, "variant")
        return self.models.get(self.variant) or self.models[self.best_variant]

    @cached_property
    def tile(self) -> tuple[int, int]:
        row, tile_n = self.model.view.row, _fit_columns(self.model, self.tile_n)
        if row is None:
            return 1, tile_n
        return min(self.tile_m, row.size) if row.is_static else self.tile_m, tile_n

    @cached_property
    def is_packed(self) -> bool:
        return bool(self.model.variant.packable or self.strided_strips) and self.packed

    @cached_property
    def constant_panels(self) -> list[Access]:
        return [o for o in self.model.variant.panels if o.buffer in self.program.constants]

    @cached_property
    def strided_strips(self) -> list[Access]:
        """Strips are read in place, unless each step of the depth would touch a new cache line."""
        view, variant, stage = self.model.view, self.model.variant, self.view.stage
        takes_one_step = variant.step_depth == 1 and not variant.kernel.packed_as
        if not takes_one_step or len(stage.reduced) != 1 or not is_contraction(stage):
            return []
        if view.columns < STRIPS_TO_REPAY_PACKING * self.tile[1]:
            return []
        strided = [o for o in view.strips if o.stride(stage.reduced[0]) not in (1, None)]
        return [operand for operand in strided if view.can_pack(operand, view.row)]

    @cached_property
    def blocks(self) -> Blocking:
        prefetch = self.is_packed and bool(self.constant_panels) and self.prefetch
        threads = self.cpu.cores if self.parallel else 1
        view, (tile_m, tile_n) = self.model.view, self.tile
        has_choice = threads > 1 and view.columns > tile_n and view.blocked_row is not None
        has_choice = has_choice and guessed_volume(view.outer_rows) * view.rows > tile_m
        rows_first = has_choice and self.split == "rows"
        return Blocking(self.model, self.tile, threads, prefetch, rows_first)

    @cached_property
    def depth(self) -> int:
        return self.view.blocked_depth.guessed_size if self.view.blocked_depth else 1

    @cached_property
    def block_depth(self) -> int:
        """Blocking may change the order of the terms, and needs room for the sums to wait in."""
        stage = self.view.stage
        can_reorder = self.model.variant.step_depth == 1 and split_updates(stage.block.body)
        is_bounded = all(
            axis.is_static or axis is self.model.view.blocked_row for axis in stage.axes
        )
        is_blocked = stage.reduced and stage.spatial and is_bounded and can_reorder
        return even_part(self.depth, self.block_k) if is_blocked else self.depth

    @cached_property
    def best_block(self) -> tuple[int, int]:
        return self.blocks.best_block(self.block_depth / self.depth, self._takes_one_panel())

    def _takes_one_panel(self) -> bool:
        view, l2_bytes = self.model.view, self.cpu.chip.l2_bytes
        if view.column and not (view.column.is_static or view.strips or view.row or view.batch):
            return True  # These are all the tasks, and half of a guessed count may be all there is.
        # Turned, each column is a stream of stores, and the prefetcher follows only a few.
        is_cached = sum(strip.guessed_bytes for strip in view.strips) < l2_bytes / 2
        is_large = view.stage.writes[0].guessed_bytes > l2_bytes * self.cpu.cores
        is_turned = bool(view.panels and view.strips and turning_epilogue(self.program, view))
        return is_turned and is_cached and (is_large or not view.stage.is_static)

    def least_cycles(self, instruction: str) -> float:
        return min(map(self._least_cycles, self.usable[instruction].values()))

    @property
    def may_be_long(self) -> bool:
        """An open product has ranges for that."""
        return not self.view.stage.is_static and not is_contraction(self.view.stage)

    def cycles_per_waking(self) -> float:
        cycles = self._least_cycles(self.model) / (2 if self.model.variant.kernel.packed_as else 1)
        if is_contraction(self.view.stage):
            return cycles
        # What is read only once lies in the caches of the threads that made it.
        size = sum(operand.guessed_bytes for operand in self.view.operands)
        return max(cycles, size / self.cpu.chip.cache_bandwidth)

    def _is_too_long_unrolled(self) -> bool:
        """With an emulated type, a tile that spills or has ragged edges takes minutes to build."""
        stage, features = self.view.stage, self.cpu.features
        emulated = ("float8",) if {"f16c", "neon"} & features else ("float8", "float16")
        is_large = self.model.registers(*self.tile) > self.cpu.registers or not stage.is_static
        return is_large and any(a.dtype.startswith(emulated) for a in stage.reads + stage.writes)

    def _cycles(self, model: TileModel, tile_m: int, tile_n: int) -> float:
        packs = [o for o in model.variant.packable if o.buffer not in self.program.constants]
        packing = sum(map(model.packing_cycles, packs)) if model.must_pack else 0
        matrices = guessed_volume(model.view.batch + model.view.outer_rows)
        return matrices * model.cycles(tile_m, tile_n) * self._handicap(model) + packing

    def _handicap(self, model: TileModel) -> float:
        """What the tiles' own cycles leave out, where the vectors run along the rows."""
        view, constants = model.view, self.program.constants
        if not (model.variant.turned and view.panels and view.strips):
            return 1
        # Open rows may be far fewer than a tile is wide, and no strip of weights is prefetched.
        weights = sum(strip.guessed_bytes for strip in view.strips if strip.buffer in constants)
        is_risky = weights > _COLD_BYTES or not model.variant.turned.is_static
        return _TURNED_HANDICAP if is_risky else 1

    def _least_cycles(self, model: TileModel) -> float:
        return self._cycles(model, *_best_tile(model))

    def _close_variants(self) -> list[str]:
        costs = {name: self._least_cycles(model) for name, model in self.models.items()}
        return [name for name in costs if costs[name] <= _CLOSE_VARIANT * min(costs.values())]

    def _close_tiles(self, tile_n: int | None, side: int) -> list[int]:
        costs = {tile: self.model.cycles(*tile) for tile in tiles_of(self.model, tile_n)}
        close = [t for t in costs if costs[t] <= _CLOSE_TILE * min(costs.values())]
        sizes = dict.fromkeys(tile[side] for tile in sorted(close, key=costs.__getitem__))
        return list(sizes)[:_CLOSE_TILES]

    def _is_promising(self, values: Values) -> bool:
        model = self.models.get(values.get("variant", self.best_variant))
        tile = values.get("tile_m", 1), values["tile_n"]
        if model is None or model.registers(*tile) > self.cpu.registers:
            return False
        best = self._least_cycles(self.models[self.best_variant])
        return self._cycles(model, *tile) <= _HOPELESS * best


def _can_run(kernel: MicroKernel, variant: Variant) -> bool:
    """It takes one strip and one panel, and must find each group's members side by side."""
    view, stage = variant.view, variant.view.stage
    if kernel.takes_nibbles:
        return bool(view.panels) and NibbleProduct.is_summed_by(stage)
    types = product_types(stage, from_zero=False)
    shared = [operand for operand in view.operands if not view.has_columns(operand)]
    if not (types and stage.reduced and len(variant.panels) == len(shared) == 1):
        return False
    (strip,), (panel,), k = shared, variant.panels, stage.reduced[-1]
    if (strip.dtype, panel.dtype, types[2]) not in kernel.types:
        return False
    in_place = strip.stride(k) == 1 and strip.dimensions(k) == [len(strip.indices) - 1]
    is_ready = view.can_pack(strip, k) or (in_place and not kernel.packed_as)
    is_groupable = k.is_static and k.size >= kernel.group and view.can_pack(panel, k)
    if kernel.group == 1:
        return not kernel.packed_as or is_ready
    return is_ready and is_groupable and view.rows >= kernel.rows


def tiles_of(model: TileModel, tile_n: int | None = None) -> list[tuple[int, int]]:
    """The register tiles that do not spill."""
    view, step = model.view, model.variant.step_columns
    if shapes := model.variant.kernel.shapes:
        return [shape for shape in shapes if tile_n in (None, shape[1])] or [(1, tile_n or step)]
    widths = {_fit_columns(model, step * n) for n in range(1, _MAX_TILE_VECTORS + 1)}
    if view.windows and view.column and not view.column.is_static:
        # Its columns share nothing, and a wide tile would most often be an edge.
        widths = {step}
    # With an unknown count of rows, a tile of each lesser height is compiled too.
    is_open = view.row is not None and not view.row.is_static
    tallest = (8 if model.cpu.vector_bytes == 64 else 6) if is_open else _MAX_TILE_ROWS
    if is_open and view.column and not (view.column.is_static or view.panels or view.windows):
        tallest = 1  # Rows that share nothing would only multiply the edges of the open columns.
    if is_open and not (view.panels or model.overlaps) and view.columns >= _WIDE_ROW * step:
        tallest = 1  # A few such rows would be one tile, and so one thread's.
    pair = model.variant.kernel.rows
    heights = range(pair, min(view.rows, tallest) + 1, pair)
    tiles = product(heights, [tile_n] if tile_n else sorted(widths, reverse=True))
    fitting = [tile for tile in tiles if model.registers(*tile) <= model.cpu.registers]
    return fitting or [(1, tile_n or min(widths))]


@lru_cache(maxsize=16)
def _best_tile(model: TileModel, tile_n: int | None = None) -> tuple[int, int]:
    return min(tiles_of(model, tile_n), key=lambda tile: model.rank(*tile))


def _fit_columns(model: TileModel, tile_n: int) -> int:
    """No wider than the matrix, and within one group of a grouped convolution."""
    view, step = model.view, model.variant.step_columns
    if view.group:
        return max(n for n in range(1, tile_n + 1) if view.group % n == 0)
    if view.column is None:
        return 1
    return min(tile_n, ceil_div(view.columns, step) * step) if view.column.is_static else tile_n
