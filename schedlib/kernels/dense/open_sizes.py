"""What a register tile's choices cost once its open sizes are known, whatever they were guessed."""

import math
from collections.abc import Callable, Iterable

from schedlib.analysis.ir import ceil_div
from schedlib.analysis.stages import Access, Axis, guessed_volume
from schedlib.kernels.dense.rule import RegisterTiles

_PREFETCHED = 0.3  # of the wait for a panel is left
_PACING = 1.15  # With so few strips, the tests that pace the requests cost this, on Zen 5.


def cycles_at(rule: RegisterTiles, size_of: Callable[[Axis], int]) -> float:
    """Of the busiest thread, where each axis has the size that `size_of` gives."""

    def volume(axes: Iterable[Axis | None]) -> int:
        return math.prod(size_of(axis) for axis in axes if axis)

    model, (tile_m, tile_n), chip = rule.model, rule.tile, rule.cpu.chip
    view, rows, columns = model.view, volume([model.view.row]), volume([model.view.column])
    matrix = model.cycles(tile_m, tile_n, columns, rows)
    row_steps, panels, shares_panels = rule.blocks.task(rule.block_m, rule.block_n)
    steps = ceil_div(rows, tile_m) if view.blocked_row is view.row else volume([view.blocked_row])
    down, across = ceil_div(steps, row_steps), ceil_div(columns, panels * tile_n)

    def packing(operand: Access) -> float:
        """It is read and written once more, by each block of rows unless they share it."""
        if not rule.is_packed or operand.buffer in rule.program.constants:
            return 0
        once = model.packing_cycles(operand) + operand.guessed_bytes / chip.cache_bandwidth
        scale = volume(operand.axes) / guessed_volume(operand.axes)
        return once * scale * (1 if shares_panels else down)

    total = volume(view.batch + view.outer_rows) * matrix
    fetched = sum(volume(panel.axes) * panel.element_bytes for panel in view.panels)
    if rule.blocks.prefetch or fetched > chip.l2_bytes:
        # With an open count of rows, a lone strip prefetches nothing.
        is_paced = volume(view.outer_rows) * rows > tile_m or view.stage.is_static
        wait = _PREFETCHED if rule.blocks.prefetch and is_paced else 1
        total += wait * fetched / chip.cache_bandwidth
    if rule.blocks.prefetch and not view.stage.is_static and steps <= 2:
        total *= _PACING
    total += sum(map(packing, model.variant.packable))
    if not rule.parallel:
        return total
    tasks = volume(view.batch) * down * across
    return total * ceil_div(tasks, rule.cpu.cores) / tasks + chip.wake_cycles / 2
