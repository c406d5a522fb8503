"""Finishing a function's schedules, and joining them so that each call picks one by its size."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import reduce

from tvm import ir, s_tir, tirx

from schedlib.analysis.edits import in_root_block
from schedlib.analysis.tunability import symbols_of
from schedlib.base import marks
from schedlib.base.options import Options
from schedlib.finishing import finish, safe_from_overlap
from schedlib.finishing.steps.constants import Hoisted, hoist_packing
from schedlib.pipeline.modules import transplant
from schedlib.rules.size_ranges import SizeRange

Ranges = Sequence[tuple[SizeRange, tirx.PrimFunc]]  # each with its scheduled function


def finish_all(
    func: tirx.PrimFunc,
    ranges: Ranges,
    options: Options,
    constants: Collection[int],
    original: tirx.PrimFunc | None = None,
) -> Hoisted:
    """If we build it, the packing of its constants leaves it, and is done once for all ranges."""
    ahead = constants if options.builds else []
    main = hoist_packing(func, ahead)
    finished = finish(main.func, options, constants)
    body = finished.body
    for sizes, scheduled in reversed(ranges):
        own = hoist_packing(scheduled, ahead)
        if _packed_types(own) != _packed_types(main):
            raise ValueError(f"its schedule for sizes {sizes} packs a constant in another way")
        fresh = s_tir.renew_defs(own.func)
        done = finish(fresh, options, constants)
        if needs := {*finished.attrs.get(marks.NEEDS, []), *done.attrs.get(marks.NEEDS, [])}:
            finished = finished.with_attr(marks.NEEDS, sorted(needs))
        branch = transplant(done.body, fresh, main.func)
        body = tirx.IfThenElse(_holds(sizes, func), branch, body)
    finished = finished.with_body(in_root_block(body)) if ranges else finished
    if original is not None:
        finished = safe_from_overlap(finished, original, options.target)
    return replace(main, func=finished)


def _packed_types(hoisted: Hoisted) -> dict[int, tuple[list[int], str]]:
    return {position: hoisted.packed_type(position) for position in hoisted.packers}


def _holds(sizes: SizeRange, func: tirx.PrimFunc) -> ir.Expr:
    symbols = [symbol.astype("int64") for symbol in symbols_of(func)]
    size = reduce(tirx.Mul, symbols)
    if sizes.most == 1:  # A size that is passed as a number may be negative.
        return tirx.all(*(symbol == 1 for symbol in symbols))
    is_large_enough = size >= sizes.least
    return is_large_enough if sizes.most is None else tirx.And(is_large_enough, size <= sizes.most)
