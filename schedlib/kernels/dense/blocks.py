"""Cutting a matrix product into blocks that fit the cache and keep every core equally busy."""

from schedlib.analysis.ir import ceil_div
from schedlib.analysis.stages import guessed_volume
from schedlib.kernels.dense.costs import TileModel
from schedlib.schedules.partition import Partition, even_part, parts

# The share of L2 for the panels. The rest is for the strips and the output that stream past.
_PANEL_SHARE = 0.5


class Blocking:
    def __init__(
        self,
        model: TileModel,
        tile: tuple[int, int],
        threads: int,
        prefetch: bool,
        rows_first: bool,
    ):
        self.model, (self.tile_m, self.tile_n), self.rows_first = model, tile, rows_first
        self.threads, self.prefetch, view = threads, prefetch, model.view
        self._row_step = self.tile_m if view.blocked_row is view.row else 1
        self._row_steps = ceil_div(guessed_volume(filter(None, [view.blocked_row])), self._row_step)
        self._panels = ceil_div(view.columns, self.tile_n)
        self._panel_bytes = model.panel_bytes(self.tile_n)

    def task(self, block_m: int, block_n: int) -> tuple[int, int, bool]:
        """(row steps, panels, whether all tasks share one packing of the panels)"""
        row_steps = even_part(self._row_steps, ceil_div(block_m, self._row_step))
        panels = even_part(self._panels, ceil_div(block_n, self.tile_n))
        # With many blocks of rows, each packing the same panels again would be too costly.
        return row_steps, panels, ceil_div(self._row_steps, row_steps) > 4

    def best_depth(self, depth: int, options: list[int], packed: bool) -> int:
        """All of it, so that sums stay in registers, unless the panels then leave the cache."""
        model, l2_bytes = self.model, self.model.cpu.chip.l2_bytes
        if not options:
            return depth
        if not packed and self._is_streamed():
            return model.cpu.chip.streams
        if self._panel_bytes <= l2_bytes * 0.75 or model.view.rows <= self.tile_m:
            return depth
        fitting = [d for d in options if self._panel_bytes * d / depth <= l2_bytes * _PANEL_SHARE]
        return max(fitting, default=options[0])

    def _is_streamed(self) -> bool:
        """Whether an operand is too big for L2 and wide, so that it is best read row by row."""
        view = self.model.view
        wide = [o for o in view.operands if view.has_columns(o) and len(view.stage.reduced) == 1]
        size = sum(view.depth * view.columns * operand.element_bytes for operand in wide)
        return self._panels >= 2 * self.threads and size > self.model.cpu.chip.l2_bytes

    def best_block(self, depth_share: float, one_panel: bool) -> tuple[int, int]:
        """The (rows, columns) of a task with which the busiest thread finishes first."""
        model, view, chip = self.model, self.model.view, self.model.cpu.chip
        batch = guessed_volume(view.batch)
        outer_rows = guessed_volume(a for a in view.outer_rows if a is not view.open_batch)
        budget = chip.l2_bytes * _PANEL_SHARE / (2 if self.prefetch else 1)
        strips = outer_rows * ceil_div(view.rows, self.tile_m)
        strips_in_step = strips / self._row_steps
        per_step = outer_rows / self._row_steps
        tile = model.cycles(self.tile_m, self.tile_n, columns=self.tile_n) * per_step
        edge = view.columns - (self._panels - 1) * self.tile_n
        edge_saving = tile - model.cycles(self.tile_m, self.tile_n, columns=edge) * per_step
        strip_bytes = view.depth * self.tile_m * sum(s.element_bytes for s in view.strips)
        if len(view.stage.reduced) > 1:  # Windows overlap.
            strip_bytes = strip_bytes * view.blocked_depth.guessed_size // view.depth  # type: ignore[union-attr]
        # Strips that all fit in L2 come from there for every block of columns but the first.
        strip_cost = 0.2 if strips * strip_bytes < chip.l2_bytes / 2 else 1
        sum_bytes = self.tile_m * self.tile_n * sum(w.element_bytes for w in view.stage.writes)

        def fits(task: tuple[int, int]) -> bool:
            steps, panels = task
            waiting = steps * strips_in_step * panels * sum_bytes if depth_share < 1 else 0
            reused = panels * self._panel_bytes * depth_share if strips > 1 else 0
            return (panels == 1 or reused <= budget) and (waiting <= budget or steps == panels == 1)

        def task_cycles(steps: int, panels: int) -> float:
            traffic = steps * strips_in_step * strip_bytes * strip_cost
            traffic += panels * self._panel_bytes * (0.3 if self.prefetch else 1)
            return steps * panels * tile + traffic / chip.cache_bandwidth

        def cycles(task: tuple[int, int]) -> float:
            panels, order = task[1], 1 if self.rows_first else -1
            cut = Partition([batch, *(self._row_steps, self._panels)[::order]], [1, *task[::order]])
            down, across = cut.counts[1:][::order]
            busy = cut.busiest(self.threads, lambda _, *sizes: task_cycles(*sizes[::order]))
            busy -= cut.rounds(self.threads) // (down * across) * self._row_steps * edge_saving
            first_wait = panels * self._panel_bytes / chip.memory_bandwidth if self.prefetch else 0
            shares_rows = across > 1 and batch < self.threads and not view.is_turned
            shares_rows = shares_rows and not (self.rows_first and down % self.threads == 0)
            seams = 2 * outer_rows * view.rows / self.threads if shares_rows else 0
            return busy + first_wait + seams * chip.seam_cycles

        row_options = parts(self._row_steps)
        if view.blocked_row and not view.blocked_row.is_static:
            # Halves of a guessed length may be one full task and one empty one.
            row_options = [self._row_steps] * (batch * self._panels >= self.threads) + [1]
        if self.rows_first and (enough := [m for m in row_options if m < self._row_steps]):
            row_options = enough
        tasks = [(m, n) for n in parts(1 if one_panel else self._panels) for m in row_options]
        steps, panels = min(filter(fits, tasks), key=cycles, default=(1, 1))
        return steps * self._row_step, panels * self.tile_n
