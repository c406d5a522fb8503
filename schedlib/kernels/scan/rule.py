"""The rule for scans and recurrences: what it takes, its knobs and their defaults."""

import math
from functools import cached_property
from typing import Any

from tvm import tirx

from schedlib.analysis.dependence import recurs
from schedlib.analysis.edits import sequence, stored, substitute
from schedlib.analysis.effects import has_costly_call
from schedlib.analysis.ir import ceil_div, find, static, variables
from schedlib.analysis.masks import MaskedSum, is_masked, margin
from schedlib.analysis.nests import Nest, inside, temporary
from schedlib.analysis.polynomials import Polynomial
from schedlib.analysis.stages import Stage, guess
from schedlib.base.errors import DoesNotFit
from schedlib.kernels.scan.loops import ScanWriter
from schedlib.schedules.jamming import Layout
from schedlib.schedules.nest_rule import NestRule
from schedlib.schedules.rule import Sizes, knob

_WIDEST_STRIP = 1024  # elements, so that the state and the row before stay in L1
_OPEN_STRIP = 256
_STAGED_LANES = 8  # More rows than this, a power of two apart, would evict each other from L1.
_AHEAD = 8


class Scan(NestRule):
    """It also takes any other irregular stage, since it reorders only what is independent."""

    mark, writer = "schedlib.scan", ScanWriter

    @classmethod
    def may_take(cls, stage: Stage) -> bool:
        return is_masked(stage) and len(stage.reduced) == 1 and bool(stage.spatial)

    @classmethod
    def check(cls, nest: Nest, is_plain: bool) -> None:
        if is_plain and not recurs(nest):
            raise DoesNotFit("it is no running sum")

    @classmethod
    def unmasked(cls, nest: Nest) -> Nest:
        """A sum for each i over all k up to i, or from i on, becomes a running total."""
        found = MaskedSum.of(nest)
        if found is None or len(found.reduced) != 1 or len(found.conditions) != 1:
            return nest
        totals = (_running_total(nest, found, loop) for loop in found.spatial)
        return next(filter(None, totals), nest)

    def layout(self, **shared: Any) -> Layout:
        if self.direction and not self.direction.staged and self.blocking:
            return Layout(vectors=4, strip=self.block_n, **shared)
        ahead = _AHEAD if self.direction and not self.direction.staged and self.prefetch else 0
        return Layout(vectors=self.vectors, ahead=ahead, **shared)

    @cached_property
    def lanes(self) -> int:
        lanes = self.cpu.lanes(self.element_bytes)
        is_staged = self.direction and self.direction.staged and not self.is_heavy
        return min(lanes, _STAGED_LANES) if is_staged else lanes

    @cached_property
    def is_heavy(self) -> bool:
        """Whether a step is more than a few operations, so that memory does not set the pace."""
        core = self.free[1].body
        return has_costly_call(core) or any(find(f.body, tirx.For) for f in find(core, tirx.For))

    @cached_property
    def sharing(self) -> int:
        """The threads that the tiles' axis must provide for."""
        axes = [a for a in self.free[0] if not self.direction or a is not self.direction.axis]
        others = math.prod(static(axis.extent) or 1 for axis in axes)
        return 1 if others >= 4 * self.threads else self.threads // math.gcd(others, self.threads)

    @knob(bool)
    def blocking(self) -> bool:
        return not self.is_heavy and self.width > 4 * self.lanes * self.sharing

    @knob(int)
    def block_n(self) -> Sizes:
        neighbours = [n for n in (64, 128, 256, 512, 1024, 2048) if n < self.width]
        if self.direction and static(self.direction.axis.extent) is None:
            return _OPEN_STRIP, [64, 128, 512, 1024]
        parts = ceil_div(self.width, _WIDEST_STRIP * self.sharing) * self.sharing
        return ceil_div(ceil_div(self.width, parts), self.lanes) * self.lanes, neighbours

    @knob(range(1, 17))
    def vectors(self) -> Sizes:
        """Enough independent chains to hide an operation's latency, if the state has too few."""
        neighbours = [1, 2, 4, 8]
        if not self.direction:
            return 8, neighbours
        if self.direction.staged:
            return max(_STAGED_LANES // self.lanes, 1), neighbours
        inner = [f for loop in find(self.free[1].body, tirx.For) for f in find(loop.body, tirx.For)]
        chains = max((guess(loop.extent) for loop in inner), default=1)
        most = max(self.width // (self.lanes * self.sharing), 1)
        return min(ceil_div(4, chains), 1 << most.bit_length() - 1), neighbours

    @knob(bool)
    def prefetch(self) -> bool:
        return self.width > self.vectors * self.lanes


def _running_total(nest: Nest, found: MaskedSum, loop: tirx.For) -> Nest | None:
    (summed,), (condition,), var = found.reduced, found.conditions, loop.loop_var
    room = None if isinstance(condition, tirx.EQ) else margin(condition)
    if room is None or var in variables([found.term, found.start.value]):
        return None
    # Each is 0 if the sum includes its own place, and -1 if it stops short of it.
    gap = Polynomial.of(var) - Polynomial.of(summed.loop_var)
    forward, backward = (room - gap).number, (room + gap).number
    extra = (Polynomial.of(loop.extent) - Polynomial.of(summed.extent)).number
    has_grand_total = (forward, extra) == (-1, 1)
    if not has_grand_total and not (extra == 0 and {forward, backward} & {0, -1}):
        return None

    others = [other for other in found.spatial if other is not loop]
    totals = temporary(found.total.source, [other.extent for other in others])
    total = tirx.BufferLoad(totals, [other.loop_var for other in others])
    add = substitute(found.step([], total), {summed.loop_var: var})
    add = tirx.IfThenElse(var < summed.extent, add, None) if has_grand_total else add
    keep = stored(found.total, total)
    step = sequence([add, keep] if 0 in (forward, backward) else [keep, add])
    if backward is not None:
        step = substitute(step, {var: loop.extent - 1 - var})
    body = sequence([stored(total, found.start.value), inside([loop], step)])
    return found.in_place_of(nest, inside(others, body), totals)
