"""The rule for a product whose weights an index chooses: its knobs and their defaults."""

import math
from functools import cached_property
from typing import Any

from tvm import ir

from schedlib.analysis.ir import ceil_div, find, static
from schedlib.analysis.nests import Nest, guessed_steps
from schedlib.analysis.stages import Stage
from schedlib.base.errors import DoesNotFit
from schedlib.kernels.experts.loops import ExpertsLayout, ExpertsWriter
from schedlib.kernels.experts.match import Routed
from schedlib.schedules.nest_rule import NestRule
from schedlib.schedules.partition import even_part
from schedlib.schedules.rule import Sizes, knob
from schedlib.target.cpu import FLOAT_BYTES

_L2_SHARE = 0.25  # for a block of packed weights
_DEEPEST = 256
_FEWEST_COLUMNS = 8


class Experts(NestRule):
    fuses = False
    mark, writer, layout_type = "schedlib.experts", ExpertsWriter, ExpertsLayout

    @classmethod
    def may_take(cls, stage: Stage) -> bool:
        return stage.is_reduction and bool(find([x.indices for x in stage.reads], ir.TensorLoad))

    @classmethod
    def check(cls, nest: Nest, is_plain: bool) -> None:
        routed = Routed.of(nest)
        rows = math.prod(static(loop.extent) or math.inf for loop in routed.rows)
        if rows < 2 * routed.experts or int(routed.column.extent) < _FEWEST_COLUMNS:
            raise DoesNotFit("too few of its rows share their weights")

    def layout(self, **shared: Any) -> ExpertsLayout:
        tile_n = self.vectors * shared["lanes"]
        block_n = ceil_div(min(self.block_n, self.channels), tile_n) * tile_n
        blocks = ceil_div(self.channels, block_n)
        return ExpertsLayout(
            vectors=self.vectors,
            tile_m=self.tile_m,
            block_n=block_n,
            block_k=min(self.block_k, int(self.routed.depth.extent)),
            shares=1
            if blocks >= 8 * self.threads
            else self.threads // math.gcd(blocks, self.threads),
            **shared,
        )

    @knob(range(1, 513))
    def tile_n(self) -> Sizes:
        vectors = even_part(ceil_div(self.channels, self.lanes), self.cpu.registers // 8)
        return vectors * self.lanes, [n * self.lanes for n in (1, 2, 3, 4)]

    @knob(range(1, 65))
    def tile_m(self) -> Sizes:
        spare = 3 if self.cpu.vector_bytes == 16 else 1  # Those have no broadcast from memory.
        tallest = max((self.cpu.registers - self.vectors - spare) // self.vectors, 1)
        return min(tallest, 8), [m for m in (2, 4, 6, 8, 12) if m <= tallest]

    @knob(int)
    def block_k(self) -> Sizes:
        depth = int(self.routed.depth.extent)
        return ceil_div(even_part(depth, _DEEPEST), 8) * 8, [
            n for n in (64, 128, 256, 512) if n < depth
        ]

    @knob(int)
    def block_n(self) -> Sizes:
        """As wide as L2 allows, so that weights are read in long runs, and even among threads."""
        fitting = int(self.cpu.chip.l2_bytes * _L2_SHARE) // (self.block_k * FLOAT_BYTES)
        blocks = ceil_div(self.channels, max(fitting, 1) * self.threads) * self.threads
        return ceil_div(self.channels, blocks), [
            n for n in (64, 128, 256, 512) if n < self.channels
        ]

    def cycles_per_waking(self) -> float:
        routed = self.routed
        return guessed_steps([*routed.rows, routed.column, routed.depth]) / self.lanes

    @cached_property
    def routed(self) -> Routed:
        return Routed.of(self.view.nest)

    @cached_property
    def channels(self) -> int:
        return int(self.routed.column.extent)

    @cached_property
    def vectors(self) -> int:
        return ceil_div(self.tile_n, self.lanes)

    @cached_property
    def lanes(self) -> int:
        return self.cpu.lanes()
