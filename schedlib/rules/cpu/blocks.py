"""Cutting a matrix product into blocks that fit the cache and keep every core equally busy."""

from schedlib.analysis.stages import volume
from schedlib.rules.cpu.costs import TileModel, ceil_div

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
        self._row_steps = ceil_div(view.blocked_row.size, self._row_step) if view.blocked_row else 1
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

    def best_block(self, depth_share: float) -> tuple[int, int]:
        """The (rows, columns) of a task with which the busiest thread finishes first."""
        model, view, chip = self.model, self.model.view, self.model.cpu.chip
        batch = volume(view.batch)
        budget = chip.l2_bytes * _PANEL_SHARE / (2 if self.prefetch else 1)
        strips = volume(view.outer_rows) * ceil_div(view.rows, self.tile_m)
        strips_in_step = strips / self._row_steps
        per_step = volume(view.outer_rows) / self._row_steps
        tile = model.cycles(self.tile_m, self.tile_n, columns=self.tile_n) * per_step
        edge = view.columns - (self._panels - 1) * self.tile_n
        edge_saving = tile - model.cycles(self.tile_m, self.tile_n, columns=edge) * per_step
        strip_bytes = view.depth * self.tile_m * sum(s.element_bytes for s in view.strips)
        if len(view.stage.reduced) > 1:  # Windows overlap.
            strip_bytes = strip_bytes * view.blocked_depth.size // view.depth  # type: ignore[union-attr]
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
            """TVM gives each thread an equal run of tasks. The first has the fewest short ones."""
            steps, panels = task
            down, across = ceil_div(self._row_steps, steps), ceil_div(self._panels, panels)

            def extent(index: int, size: int, total: int) -> int:
                return min(size, total - index * size)

            def run(index: int, count: int) -> float:
                """The first `count` tasks of one block of rows, or of one block of columns."""
                if self.rows_first:
                    height = extent(index, steps, self._row_steps)
                    last = task_cycles(height, extent(count - 1, panels, self._panels))
                    return (count - 1) * task_cycles(height, panels) + last
                width = extent(index, panels, self._panels)
                last = task_cycles(extent(count - 1, steps, self._row_steps), width)
                return (count - 1) * task_cycles(steps, width) + last

            outer, inner = (down, across) if self.rows_first else (across, down)
            matrix = (outer - 1) * run(0, inner) + run(outer - 1, inner)
            matrix -= self._row_steps * edge_saving
            matrices, rest = divmod(ceil_div(down * across * batch, self.threads), down * across)
            busy = matrices * matrix + rest // inner * run(0, inner)
            busy += rest % inner * task_cycles(*task)
            first_wait = panels * self._panel_bytes / chip.memory_bandwidth if self.prefetch else 0
            shares_rows = across > 1 and batch < self.threads and not view.is_turned
            shares_rows = shares_rows and not (self.rows_first and down % self.threads == 0)
            seams = volume(view.outer_rows) * view.rows if shares_rows else 0
            return busy + first_wait + seams * chip.seam_cycles

        row_options = parts(self._row_steps)
        if view.blocked_row and not view.blocked_row.is_static:
            # Halves of a guessed length may be one full task and one empty one.
            row_options = [self._row_steps if batch * self._panels >= self.threads else 1]
        if self.rows_first and (enough := [m for m in row_options if m < self._row_steps]):
            row_options = enough
        tasks = [(m, n) for n in parts(self._panels) for m in row_options]
        steps, panels = min(filter(fits, tasks), key=cycles, default=(1, 1))
        return steps * self._row_step, panels * self.tile_n


def parts(extent: int) -> list[int]:
    """Sizes that cut an extent into nearly equal parts, largest first."""
    counts = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128)
    return sorted({ceil_div(extent, count) for count in counts}, reverse=True)


def even_part(extent: int, at_most: int) -> int:
    """The smallest size that needs no more parts than `at_most` does."""
    return ceil_div(extent, ceil_div(extent, at_most))
