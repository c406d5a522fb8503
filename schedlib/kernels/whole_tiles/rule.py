"""The rule for a product that a matrix unit can take: its knobs and defaults."""

from functools import cached_property
from itertools import takewhile

import msgspec

from schedlib.analysis.contraction import Contraction
from schedlib.analysis.dataflow import epilogue_of, is_one_store
from schedlib.analysis.effects import has_hidden_accesses, may_trap
from schedlib.analysis.ir import ceil_div
from schedlib.analysis.packed_words import fields_in_a_word
from schedlib.analysis.stages import Axis, Stage, guessed_volume
from schedlib.base import marks
from schedlib.base.errors import DoesNotFit
from schedlib.intrinsics.micro_kernels import MICRO_KERNELS
from schedlib.intrinsics.micro_kernels.amx import SIDE
from schedlib.intrinsics.micro_kernels.kernel import MicroKernel
from schedlib.intrinsics.micro_kernels.parts import EXACT_PARTS
from schedlib.kernels.dense.packing import add_pack, place_pack
from schedlib.kernels.dense.rule import RegisterTiles
from schedlib.kernels.whole_tiles.costs import Blocks, UnitModel, best_tile, unit_for
from schedlib.kernels.whole_tiles.match import Product
from schedlib.kernels.whole_tiles.tiling import WholeTiling
from schedlib.schedules.cpu_rule import CpuRule
from schedlib.schedules.knobs import chosen, without_stage
from schedlib.schedules.partition import even_part, parts
from schedlib.schedules.program import Program
from schedlib.schedules.rule import Names, Sizes, knob
from schedlib.schedules.steps import Style
from schedlib.target.cpu import cpu_of

_SIDES = [SIDE, 2 * SIDE]
_COLD_BYTES = 128 * 1024  # Fewer constant weights arrive too soon for prefetching to matter.


class WholeTiles(CpuRule[Product]):
    """It weighs the unit against `RegisterTiles`, and hands that the stage if vectors win."""

    families = ("dense", "conv")

    @classmethod
    def match(cls, program: Program, stage: Stage) -> Product:
        cpu = cpu_of(program.target)
        if not any(k.is_matrix_unit and k.runs_on(cpu) for k in MICRO_KERNELS.values()):
            raise DoesNotFit("the CPU has no matrix unit")
        view = Product.of(stage)
        if unit_for(view, cpu, _parts_of(stage)) is None:
            raise DoesNotFit("the matrix unit does not take its types")
        return view

    def apply(self) -> None:
        if self.instruction != self.kernel.name:
            self.vectors.instruction = self.instruction
            self.vectors.apply()
            return
        program, stage, model = self.program, self.view.stage, self.model
        tiling = WholeTiling(
            instruction=self.kernel.name,
            lanes=SIDE,
            tile_m=model.tile_m,
            tile_vectors=model.tile_n // SIDE,
            parallel=self.parallel,
            strips=self._tiles(self.block_m, model.tile_m, model.strips, self.view.rows),
            panels=self._tiles(self.block_n, model.tile_n, model.panels, self.view.columns),
            block_depth=model.block_depth(self.block_k),
            slides=model.window is not None,
            prefetch=model.is_packed_ahead and self.prefetch,
        )
        self._pack_grouped_weights()
        note = msgspec.json.encode(tiling).decode()
        program.sch.annotate(program.blocks[stage], marks.WHOLE_TILES, note)
        program.gather(stage, self._prologues(), self._epilogue())

    @knob(MICRO_KERNELS, interest=0.3)
    def instruction(self) -> Names:
        best = self.kernel.name if self._pays() else self.vectors.best_instruction
        return best, [self.kernel.name, *self.vectors.usable]

    @knob(range(1, 65))
    def tile_m(self) -> Sizes:
        return best_tile(self.view)[0], _SIDES

    @knob(range(1, 513))
    def tile_n(self) -> Sizes:
        return best_tile(self.view)[1], _SIDES

    @knob(int)
    def block_m(self) -> Sizes:
        heights = [n * self.model.tile_m for n in (1, 2, 4, 8, 16, 32) if n <= self.model.strips]
        return self.blocks.strips * self.model.tile_m, heights

    @knob(int)
    def block_n(self) -> Sizes:
        tile_n = self.model.tile_n
        return self.blocks.panels * tile_n, [n * tile_n for n in parts(self.model.panels)]

    @knob(int)
    def block_k(self) -> Sizes:
        depth = guessed_volume(self.view.depth)
        depths = [d for d in (256, 384, 512, 768, 1024, 2048) if d < depth]
        return self.blocks.depth * self.view.inner, [*depths, depth]

    @knob(bool, interest=0.3)
    def prefetch(self) -> bool:
        return self.model.panels * self.model.panel_bytes > _COLD_BYTES

    def cycles_per_waking(self) -> float:
        return self.model.best(1)[1]

    @cached_property
    def kernel(self) -> MicroKernel:
        kernel = unit_for(self.view, self.cpu, _parts_of(self.view.stage))
        assert kernel is not None
        return kernel

    @cached_property
    def vectors(self) -> RegisterTiles:
        return RegisterTiles(self.program, Contraction.of(self.view.stage), self.knobs)

    @cached_property
    def model(self) -> UnitModel:
        tile_m, tile_n = (_SIDES[side > SIDE] for side in (self.tile_m, self.tile_n))
        depth = guessed_volume(self.view.depth)
        return self._model((tile_m, tile_n), chosen(self.knobs).get("block_k", depth) >= depth)

    @cached_property
    def blocks(self) -> Blocks:
        return self.model.best(self.cpu.cores if self.parallel else 1)[0]

    def _model(self, tile: tuple[int, int] | None = None, may_slide: bool = True) -> UnitModel:
        is_packed_ahead = self.view.weights in self.program.constants
        return UnitModel.best_of(self.view, self.cpu, self.kernel, is_packed_ahead, tile, may_slide)

    def _pays(self) -> bool:
        """Three parts are only raced: they won on some shapes, and lost on others."""
        asked = {without_stage(name): value for name, value in chosen(self.knobs).items()}
        own = self.domains().keys() - {"vectorize", "unroll"}
        if (asked.keys() & RegisterTiles.domains().keys()) - own:
            return False
        if any(asked.get(side, SIDE) not in _SIDES for side in ("tile_m", "tile_n")):
            return False
        if self.view.is_skinny or self.kernel.parts == EXACT_PARTS:
            return False
        rival = self.vectors.least_cycles(self.vectors.best_instruction)
        return self._model().best(1)[1] < rival

    def _tiles(self, block: int, tile: int, count: int, axes: list[Axis]) -> int:
        tiles = ceil_div(block, tile)
        return even_part(count, tiles) if all(axis.is_static for axis in axes) else tiles

    def _pack_grouped_weights(self) -> None:
        """They stay in their words, and in the panels that vectors read for a lone token."""
        program, stage, vectors = self.program, self.view.stage, self.vectors.view
        if fields_in_a_word(stage) == 1:
            return
        for operand in vectors.panels:
            if operand.buffer in program.constants and vectors.can_pack(operand, vectors.column):
                pack = add_pack(program, stage, operand, vectors.column, self.model.tile_n)
                place_pack(program, pack, Style(self.cpu.lanes(), parallel=self.parallel), None)

    def _prologues(self) -> list[Stage]:
        """Those that cost no more to compute where they are packed, which may be several times."""
        stage, found = self.view.stage, []
        has_long_runs = not self.view.has_short_runs
        for operand in stage.reads:
            maker = self.program.prologue(stage, operand)
            if maker and not maker.is_costly and _is_plain(maker) and not self.view.nibbles:
                padded = [maker.writes[0].stride(axis) for axis in maker.conditioned_axes]
                is_read = operand.buffer in self.view.buffers
                found += [maker] * (is_read and (not padded or (has_long_runs and 1 not in padded)))
        return list(dict.fromkeys(found))

    def _epilogue(self) -> list[Stage]:
        program = self.program
        stages = [member.stage for member in epilogue_of(program.stages, self.view.stage)]
        return [*takewhile(lambda stage: stage in program.pending and _is_plain(stage), stages)]


def _parts_of(stage: Stage) -> int:
    return int(stage.block.annotations.get(marks.PARTS, EXACT_PARTS))


def _is_plain(stage: Stage) -> bool:
    body = stage.block.body
    return is_one_store(stage) and not may_trap(body) and not has_hidden_accesses(body)
