"""Writing plain loops statement by statement, for a nest that no primitive can derive."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

from tvm import ir, tirx

from schedlib.analysis.edits import sequence, stored
from schedlib.analysis.ir import ceil_div, dtype_of, static
from schedlib.base import marks
from schedlib.intrinsics.micro_kernels.kernel import MicroKernel

_SQUARE = 8  # the widest that the finishing step transposes in registers
Element = Callable[..., Any]  # from indices


def real(value: float) -> ir.Expr:
    return tirx.const(value, "float32")


def wide(extent: Any) -> Any:
    return tirx.const(extent, "int64") if isinstance(extent, int) else extent.astype("int64")


class Writer:
    """Its loops count in int64. A `for` over one of its methods runs once for each piece."""

    def __init__(self, lanes: int, kernel: MicroKernel):
        self.lanes, self.kernel = lanes, kernel
        self.statements: list[tirx.Stmt] = []

    def add(self, stmt: tirx.Stmt) -> None:
        self.statements.append(stmt)

    def store(self, element: ir.TensorLoad, value: Any) -> None:
        is_number = isinstance(value, int | float)
        value = tirx.const(value, dtype_of(element)) if is_number else value
        self.add(stored(element, value.astype(dtype_of(element))))

    def name(self, value: ir.Expr) -> ir.Expr:
        """The value as it is now, worked out once."""
        if static(value) is not None:
            return value
        if "int" in dtype_of(value) and not isinstance(value, ir.TensorLoad):
            # TVM would write its definition into every proof, and take half a minute over them.
            cell = self.scratch("cell", 1, dtype=dtype_of(value), scope="local")
            self.store(cell[0], value)
            value = cell[0]
        return self.bind(value)

    def bind(self, value: ir.Expr) -> ir.Expr:
        """The same, for a value that is in no index."""
        self.add(tirx.Bind(var := ir.Var("x", value.ty), value))
        return var

    def scratch(self, name: str, *shape: Any, dtype: str = "float32", scope: str = "global") -> Any:
        extents = [*map(wide, shape)]
        self.add(tirx.AllocBuffer(buffer := tirx.decl_buffer(extents, dtype, name, scope=scope)))
        return buffer

    def registers(self, name: str, *shape: int) -> Any:
        return self.scratch(name, *shape, scope="local")

    def variable(self, name: str, start: ir.Expr) -> ir.TensorLoad:
        self.store(element := self.registers(name, 1)[0], start)
        return element

    def partials(self, name: str, start: Any) -> Any:
        """A vector that keeps a partial result in each lane."""
        vector = self.registers(name, self.lanes)
        with self.vector(self.lanes) as lane:
            self.store(vector[lane], start)
        return vector

    def fold(self, partials: Any, combine: Callable[[Any, Any], ir.Expr]) -> ir.Expr:
        for half in (self.lanes >> shift for shift in range(1, self.lanes.bit_length())):
            with self.vector(half) as lane:
                self.store(partials[lane], combine(partials[lane], partials[lane + half]))
        return self.name(partials[0])

    @contextmanager
    def when(self, condition: ir.Expr) -> Iterator[None]:
        outside, self.statements = self.statements, []
        yield
        self.statements = [*outside, tirx.IfThenElse(condition, sequence(self.statements), None)]

    def only_if(self, condition: Any) -> Iterator[None]:
        """Like `when`, but a condition that is known now leaves no test, or no code at all."""
        known = condition if isinstance(condition, bool) else static(condition)
        if known is None:
            with self.when(condition):
                yield
        elif known:
            yield

    @contextmanager
    def loop(
        self, extent: Any, kind: tirx.ForKind = tirx.ForKind.SERIAL, notes: Any = None
    ) -> Iterator[Any]:
        outside, self.statements, var = self.statements, [], ir.Var("i", "int64")
        yield var
        body, zero = sequence(self.statements), tirx.const(0, "int64")
        loop = tirx.For(var, zero, wide(extent), kind, body, None, notes or {})
        self.statements = [*outside, loop]

    @contextmanager
    def nest(self, extents: Sequence[Any], unroll_last: bool = False) -> Iterator[list[Any]]:
        last = tirx.ForKind.UNROLLED if unroll_last else tirx.ForKind.SERIAL
        with ExitStack() as loops:
            outer = [loops.enter_context(self.loop(extent)) for extent in extents[:-1]]
            yield [*outer, loops.enter_context(self.loop(extents[-1], last))]

    @contextmanager
    def tasks(
        self, extents: Sequence[Any], parallel: bool, fewest_stores: int = 0
    ) -> Iterator[list[Any]]:
        """A task's place in a grid. Finishing shares the grid among threads as one loop."""
        grid = [d for d, n in enumerate(extents) if static(wide(n)) != 1] or [0]
        place, notes = [wide(0) for _ in extents], {marks.COLLAPSE: 1}
        with ExitStack() as loops:
            for d in grid:
                kind = tirx.ForKind.PARALLEL if parallel and d == grid[0] else tirx.ForKind.SERIAL
                is_tested = fewest_stores and kind == tirx.ForKind.PARALLEL
                own = notes | ({marks.FEWEST_STORES: fewest_stores} if is_tested else {})
                place[d] = loops.enter_context(self.loop(extents[d], kind, own))
            yield place

    def vector(self, lanes: int) -> Any:
        return self.loop(lanes, tirx.ForKind.VECTORIZED)

    def multiply(
        self,
        shape: tuple[int, int, Any],
        strip: Element,
        panel: Element,
        result: Element,
        fade: Element | None = None,
        kernel: MicroKernel | None = None,
        each_step: Callable[[Any], None] | None = None,
    ) -> None:
        """A register tile of (rows, vectors, depth), in the loops that a micro-kernel is given.

        result(row, column) = Σ strip(row, k) · panel(k // group, vector, place in the vector),
        to which `fade(row)` adds so much of the old result.
        """
        (rows, vectors, depth), kernel = shape, kernel or self.kernel
        if kernel.is_matrix_unit:
            self._multiply_on_unit(shape, strip, panel, result, fade)
            return
        sums, group = self.registers("sums", rows, vectors, self.lanes), kernel.group
        with self._tile(rows, vectors) as (r, v, lane):
            self.store(sums[r, v, lane], result(r, v * self.lanes + lane) * fade(r) if fade else 0)
        members = self.loop(group, notes={marks.DOT: kernel.name})
        with self.loop(ceil_div(depth, group)) as step:
            if each_step:
                each_step(step)
            with (
                self._tile(rows, vectors) as (r, v, lane),
                members if kernel.is_written else nullcontext(0) as member,
            ):
                left, right = strip(r, step * group + member), panel(step, v, lane * group + member)
                term = left.astype("float32") * right.astype("float32")
                self.store(sums[r, v, lane], sums[r, v, lane] + term)
        with self._tile(rows, vectors) as (r, v, lane):
            self.store(result(r, v * self.lanes + lane), sums[r, v, lane])

    def _multiply_on_unit(
        self,
        shape: tuple[int, int, Any],
        strip: Element,
        panel: Element,
        result: Element,
        fade: Element | None,
    ) -> None:
        """Both operands must be zero from the depth's end to the end of that step."""
        (rows, vectors, depth), kernel = shape, self.kernel

        def term(r: Any, step: Any, group: Any, member: Any, v: Any, lane: Any) -> ir.Expr:
            group = step * kernel.groups + group
            left = strip(r, group * kernel.group + member)
            right = panel(group, v, lane * kernel.group + member)
            return left.astype("float32") * right.astype("float32")

        if fade:
            with self._tile(rows, vectors, tirx.ForKind.SERIAL) as (r, v, lane):
                old = result(r, v * self.lanes + lane)
                self.store(old, old * fade(r))
        steps = ceil_div(depth, kernel.step_depth)
        self.multiply_in_memory((rows, vectors, steps), term, result, resumes=bool(fade))

    def multiply_in_memory(
        self,
        shape: tuple[int, int, Any],
        term: Element,
        sums: Element,
        resumes: bool,
        each_step: Callable[[Any], None] = lambda _: None,
    ) -> None:
        """A matrix unit's tile of (rows, vectors, steps). It loads and stores `sums` itself.

        sums(row, column) += Σ term(row, step, group, member, vector, lane)
        """
        (rows, vectors, steps), kernel = shape, self.kernel
        if not resumes:
            self.clear(rows, vectors, sums)
        with self.loop(steps) as step:
            each_step(step)
            with (
                self.loop(kernel.groups) as group,
                self._tile(rows, vectors, tirx.ForKind.SERIAL) as (r, v, lane),
                self.loop(kernel.group, notes={marks.DOT: kernel.name}) as member,
            ):
                total = sums(r, v * self.lanes + lane)
                self.store(total, total + term(r, step, group, member, v, lane))

    def clear(self, rows: int, vectors: int, sums: Element) -> None:
        with self._tile(rows, vectors, tirx.ForKind.SERIAL) as (r, v, lane):
            self.store(sums(r, v * self.lanes + lane), 0)

    def tile_heights(self, height: Any, tile_m: int, rows: Any) -> Iterator[int]:
        """A case for each height of a matrix unit's tile, where so many `rows` can need it."""
        options = sorted({m for m, _ in self.kernel.shapes if m <= tile_m})
        if isinstance(rows, int):
            heights = min(rows, tile_m), rows % tile_m or tile_m
            options = sorted({next(m for m in options if m >= h) for h in heights})
        for lower, m in zip([0, *options], options, strict=False):
            tests = [height > lower] * bool(lower) + [height <= m] * (m < options[-1])
            for _ in self.only_if(tirx.all(*tests) if tests else True):
                yield m

    def interleave(self, source: Any, panel: Any, at: list[Any], depth: Any) -> None:
        """Copy [*at, k, column] into groups of k. LLVM vectorizes this better than TVM does."""
        group = self.kernel.group
        with (
            self.loop(ceil_div(depth, group)) as step,
            self.loop(source.ty.shape[-1]) as column,
            self.loop(group, tirx.ForKind.UNROLLED) as member,
        ):
            value = source[(*at, step * group + member, column)]
            self.store(panel[(*at, step, column * group + member)], value)

    @contextmanager
    def _tile(
        self, rows: int, vectors: int, kind: tirx.ForKind = tirx.ForKind.UNROLLED
    ) -> Iterator[tuple[Any, Any, Any]]:
        """(row, vector, lane), unrolled so that a tile stays in registers."""
        with (
            self.loop(rows, kind) as row,
            self.loop(vectors, tirx.ForKind.UNROLLED) as vector,
            self.vector(self.lanes) as lane,
        ):
            yield row, vector, lane

    def vectors(self, extent: Any) -> Iterator[Any]:
        return (index for index, _ in self.vectors_and_lanes(extent))

    def vectors_and_lanes(self, extent: Any) -> Iterator[tuple[Any, Any]]:
        for piece, (step, lane) in enumerate(self.runs(extent, self.lanes)):
            # A lane that is known only at run time would take a vector out of its register.
            yield step * self.lanes + lane, 0 if piece and not isinstance(extent, int) else lane

    def runs(self, extent: Any, size: int) -> Iterator[tuple[Any, Any]]:
        """(vector, lane): whole vectors of any size, and then the rest."""
        whole, rest = extent // size, extent % size
        is_known = isinstance(extent, int)
        if not is_known or whole:
            with self.loop(whole) as step, self.vector(size) as lane:
                yield step, lane
        if not is_known or rest:
            with (self.vector if is_known else self.loop)(rest) as lane:
                yield whole, lane

    def panels(self, vectors: int, width: int) -> Iterator[tuple[Any, int]]:
        """(first vector, how many): those of a whole register tile, and then the rest."""
        if vectors >= width:
            with self.loop(vectors // width) as panel:
                yield panel * width, width
        if vectors % width:
            yield vectors // width * width, vectors % width

    def squares(self, rows: int, columns: int) -> Iterator[tuple[Any, Any]]:
        """(row, column) of a copy that transposes. `columns` is a power of two."""
        side = min(columns, _SQUARE)
        for first, count, height in ((0, rows // side, side), (rows - rows % side, rows % side, 1)):
            if count:
                with (
                    self.loop(columns // side) as across,
                    self.loop(count) as down,
                    self.loop(height, tirx.ForKind.UNROLLED) as row,
                    self.vector(side) as lane,
                ):
                    yield down * height + row + first, across * side + lane
