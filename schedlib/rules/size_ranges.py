"""The ranges of an open size that may have a schedule of their own, since one row is not 512.

A function's size is the product of its symbols. Its main schedule serves what no range does.
"""

from dataclasses import dataclass

import msgspec
from tvm import ir, sym, tirx
from tvm.s_tir import Schedule

from schedlib.analysis.edits import constant_like, rewrite, substitute
from schedlib.analysis.effects import BINARY
from schedlib.analysis.ir import variables
from schedlib.analysis.tunability import symbols_of
from schedlib.canonical import canonical
from schedlib.schedules.knobs import Value


class SizeRange(msgspec.Struct, frozen=True):
    """Records store it, so it is part of the work dir format."""

    least: int
    most: int | None
    typical: int  # which its defaults are chosen for

    def __contains__(self, size: int) -> bool:
        return self.least <= size and (self.most is None or size <= self.most)

    def __str__(self) -> str:
        if self.most is None:
            return f"{self.least} and up"
        return str(self.least) if self.least == self.most else f"{self.least} to {self.most}"


ONE, FEW, MANY = SizeRange(1, 1, 1), SizeRange(2, 16, 8), SizeRange(384, None, 512)
# By the name of the switch that a search turns each on with, which its knobs' names begin with.
RANGES = {"at_one": ONE, "at_few": FEW, "at_many": MANY}


class StoredRange(msgspec.Struct, omit_defaults=True):
    sizes: SizeRange
    knobs: dict[str, Value]
    trace: str  # as JSON
    is_static: bool = False  # It starts from `at_size_one` of the workload.


@dataclass(frozen=True)
class RangeSchedule:
    sizes: SizeRange
    knobs: dict[str, Value]
    sch: Schedule
    is_static: bool


def is_range_knob(name: str) -> bool:
    return any(name == switch or name.startswith(f"{switch}.") for switch in RANGES)


def at_size_one(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """A static function, with the same parameters. What it emits is part of the work dir format."""
    symbols, analyzer = symbols_of(func), sym.Analyzer()
    ones = {symbol: constant_like(symbol, 1) for symbol in symbols}
    numbers = {p: ir.Var(p.name, p.ty) for p in func.params if p in ones}  # now unused
    params = [numbers.get(param, param) for param in func.params]

    def folded(node: ir.Expr) -> ir.Expr:
        is_number = "int" in str(node.ty.dtype) and not variables(node)
        return analyzer.simplify(node) if is_number else node

    static = substitute(tirx.PrimFunc(params, func.body, func.ret_type, func.attrs), ones)
    return canonical(rewrite(static, (*BINARY, tirx.Cast), folded))
