"""Which axes a reshape splits or merges."""

import math
from collections.abc import Sequence
from typing import Any

from tvm import ir, sym, tirx

from schedlib.analysis.ir import static

Group = tuple[list[int], list[int]]  # axes of the old shape and of the new, with equal volumes


def axis_groups(old: Sequence[ir.Expr], new: Sequence[ir.Expr]) -> list[Group]:
    """In order, and as small as can be shown. Axes of extent 1 are in none."""
    left, right = ([d for d, n in enumerate(shape) if static(n) != 1] for shape in (old, new))
    analyzer, groups = sym.Analyzer(), []

    def is_group(i: int, j: int) -> bool:
        volumes = math.prod(old[d] for d in left[:i]), math.prod(new[d] for d in right[:j])
        return bool(analyzer.can_prove_equal(*volumes))

    while left and right:
        cuts = [(i + 1, j + 1) for i in range(len(left)) for j in range(len(right))]
        i, j = next((cut for cut in sorted(cuts, key=sum) if is_group(*cut)), cuts[-1])
        groups.append((left[:i], right[:j]))
        left, right = left[i:], right[j:]
    return [*groups, (left, right)] if left or right else groups


def source_index(old: Sequence[ir.Expr], new: Sequence[ir.Expr], at: Sequence[Any]) -> list[Any]:
    """Where an element of the new shape lies in the old."""
    index = [tirx.const(0, "int64")] * len(old)
    for sources, results in axis_groups(old, new):
        flat = tirx.const(0, "int64")
        for d in results:
            flat = flat * new[d] + at[d]
        for d in reversed(sources):
            index[d], flat = flat if d == sources[0] else flat % old[d], flat // old[d]
    return index
