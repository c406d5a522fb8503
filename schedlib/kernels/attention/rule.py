"""The rule for a function that is attention: its knobs and defaults."""

import math
from functools import cached_property
from typing import Any

from schedlib.analysis.ir import ceil_div, static
from schedlib.analysis.stages import guess
from schedlib.intrinsics.micro_kernels.kernel import MicroKernel
from schedlib.kernels.attention.loops import AttentionTiling, write_attention
from schedlib.kernels.attention.match import Attention
from schedlib.schedules.partition import Partition, even_part, parts_within
from schedlib.schedules.rule import Sizes, knob
from schedlib.schedules.written import WrittenNest
from schedlib.target.cpu import FLOAT_BYTES

_L2_SHARE = 0.25  # for a block of queries with its sums, and as much for one of keys and values
_MOST_KEYS = 512  # so that a strip's scores stay in L1
_PACKING_ROWS = 12  # Packing a block of keys takes as long as this many queries do.
_SHARED_KEYS = 128  # in a block, so that even the start of a long cache is shared among threads
_OPEN_BLOCK = 192  # queries, if their number is known only at run time


class FusedAttention(WrittenNest[Attention]):
    mark, tiling_type = "schedlib.attention", AttentionTiling
    read, write = staticmethod(Attention.of), staticmethod(write_attention)
    fewest_vectors = 2  # The tile serves the keys too.

    def can_use(self, kernel: MicroKernel) -> bool:
        """Both products take it, on operands that the model has already rounded to its types."""
        is_whole = (
            int(self.view.depth.extent) % kernel.group == self.cpu.lanes() % kernel.group == 0
        )
        takes_both = all((*types, "float32") in kernel.types for types in self.view.types)
        if kernel.is_matrix_unit:
            return takes_both and kernel.parts == 1
        return takes_both and is_whole and not kernel.packed_as

    def tiling(self, **shared: Any) -> AttentionTiling:
        tile_m, keys = min(self.tile_m, self.most_queries), max(self.lanes, self.kernel.step_depth)
        if self.kernel.is_matrix_unit:
            tile_m = min(ceil_div(tile_m, self.lanes), 2) * self.lanes
        return AttentionTiling(
            tile_m=tile_m,
            block_queries=ceil_div(min(self.block_queries, self.most_queries), tile_m) * tile_m,
            block_keys=ceil_div(min(self.block_keys, self.most_keys), keys) * keys,
            key_shares=self.key_shares if self.most_shares > 1 else 1,
            **shared,
        )

    @knob(int)
    def block_queries(self) -> Sizes:
        """As many as fit, in the number of blocks with which the busiest thread ends first."""
        neighbours, length = [48, 96, 192, 384, 768], static(self.view.row.extent)
        if length is None:
            return min(_OPEN_BLOCK, self.fitting), neighbours
        threads = self.cpu.cores if self.parallel else 1
        batch = math.prod(static(axis.extent) or 1 for axis in self.view.batch)

        def time(size: int) -> float:
            cut = Partition([batch, length], [1, size])
            # A causal mask makes blocks unequal, unless each thread has pairs or whole heads.
            rounds = cut.rounds(threads)
            is_uneven = self.view.may_hide_keys and rounds % cut.counts[1] and rounds % 2
            waiting = (size + _PACKING_ROWS) / 2 if is_uneven else 0
            return cut.busiest(threads, lambda _, rows: rows + _PACKING_ROWS) + waiting

        best = min(parts_within(length, self.fitting, threads), key=time)
        return best, [n for n in neighbours if n < length]

    @knob(int)
    def block_keys(self) -> Sizes:
        step, length = self.vectors * self.lanes, self.most_keys
        most = min(self.fitting, _SHARED_KEYS if self.most_shares > 1 else _MOST_KEYS)
        most = max(most // step, 1) * step
        even = ceil_div(even_part(length, most), step) * step
        return even, [n for n in (64, 128, 256, 512, 1024) if n < length]

    @knob(range(1, 257))
    def key_shares(self) -> Sizes:
        return self.most_shares, [n for n in (1, 2, 4, 8, 16) if n < self.most_shares]

    @cached_property
    def most_shares(self) -> int:
        """Of the keys, for the threads that have no block of queries. An open batch may be 1."""
        if (queries := static(self.view.row.extent)) is None or not self.parallel:
            return 1
        heads = math.prod(static(axis.extent) or 1 for axis in self.view.batch)
        tasks = heads * ceil_div(queries, self.block_queries)
        return max(min(self.cpu.cores // tasks, self.most_keys // (2 * _SHARED_KEYS)), 1)

    def cycles_per_waking(self) -> float:
        view = self.view
        scores = math.prod(guess(axis.extent) for axis in (*view.batch, view.column))
        scores *= guess(view.row.extent) + _PACKING_ROWS
        return scores * (int(view.depth.extent) + self.channels) / self.lanes

    @cached_property
    def channels(self) -> int:
        return int(self.view.channel.extent)

    @cached_property
    def fitting(self) -> int:
        """Rows in a block, of queries or of keys, that fill its share of L2."""
        row_bytes = (int(self.view.depth.extent) + self.channels) * FLOAT_BYTES
        return max(int(self.cpu.chip.l2_bytes * _L2_SHARE) // row_bytes, 1)

    @cached_property
    def most_queries(self) -> int:
        return static(self.view.row.extent) or 2**12

    @cached_property
    def most_keys(self) -> int:
        return static(self.view.column.extent) or 2**12
