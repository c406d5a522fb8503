"""A function as its stores and bindings, and how often one call runs each."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import tvm
from tvm import ir, s_tir, sym, tirx

from schedlib.analysis.edits import constant_like, in_root_block, rewrite, sequence, substitute
from schedlib.analysis.effects import DIVISIONS, is_costly_call
from schedlib.analysis.ir import dtype_of, find, is_float, op_name, static, variables
from schedlib.analysis.stages import GUESSED_EXTENT
from schedlib.finishing import as_written
from schedlib.finishing.lowering import to_plain_loops
from schedlib.target.resolve import resolve_target
from schedlib.tuning.samples import Sizes, shape_at

_STEPS = (tirx.BufferStore, tirx.Bind)
_ARITHMETIC = (tirx.Add, tirx.Sub, tirx.Mul, tirx.Min, tirx.Max, *DIVISIONS)


@dataclass(frozen=True, eq=False)
class Step:
    stmt: Any
    times: float = 1  # counting each step of a vectorized loop
    lanes: int = 1  # of the vectorized loops around it
    is_threaded: bool = False
    is_exact: bool = True  # If not, data or another loop decides `times`, which is a guess.
    axes: Mapping[ir.Var, int] = field(default_factory=dict)  # of its block, with their extents

    @cached_property
    def operations(self) -> list[tuple[ir.Expr, set[ir.Var]]]:
        """Those on data, as against addresses, each with the variables that it depends on."""
        data: dict[ir.Var, set[ir.Var]] = {}

        def as_variable(load: ir.TensorLoad) -> ir.Var:
            var = ir.Var("data", load.ty)
            is_own = load.source.same_as(getattr(self.stmt, "buffer", None))
            data[var] = {*self.axes} if is_own else sources(load.indices)
            return var

        def sources(node: Any) -> set[ir.Var]:
            return {source for var in variables(node) for source in data.get(var, [var])}

        value = rewrite(self.stmt.value, ir.TensorLoad, as_variable)
        nodes = [*find(value, _ARITHMETIC), *filter(is_costly_call, find(value, ir.Call))]
        numbers = [node for node in nodes if isinstance(node.ty, ir.PrimType)]
        return [(n, sources(n)) for n in numbers if is_float(n) or variables(n) & data.keys()]

    @property
    def flops(self) -> float:
        """What is the same along an axis counts once, as unpacking a weight does for all rows."""

        def repeats(used: set[ir.Var]) -> int:
            is_plain = used <= self.axes.keys()
            return math.prod(n for var, n in self.axes.items() if is_plain and var not in used)

        return sum(self.times / repeats(used) * _lanes(node) for node, used in self.operations)

    @property
    def is_vector(self) -> bool:
        ty = self.stmt.value.ty
        return self.lanes > 1 or (isinstance(ty, ir.PrimType) and ty.dtype.lanes > 1)


def _lanes(node: ir.Expr) -> int:
    """An instruction that takes more lanes than it gives is a dot product."""
    lanes = int(node.ty.dtype.lanes)
    if not op_name(node).startswith(("call_llvm", "call_pure_extern")):
        return lanes
    widest = max(int(a.ty.dtype.lanes) for a in [node, *node.args] if isinstance(a.ty, ir.PrimType))
    return 2 * widest if widest > lanes else lanes


def sizes_in(func: tirx.PrimFunc, arguments: Sequence[Any]) -> Sizes:
    """Of the symbols in its shapes, and of its integer parameters."""
    pairs: list[tuple[ir.Expr, Any]] = []
    for param, argument in zip(func.params, arguments, strict=False):
        is_buffer = tirx.is_buffer_var(param)
        pairs += (
            zip(param.ty.shape, argument.shape, strict=False) if is_buffer else [(param, argument)]
        )
    return {var: n for var, n in pairs if isinstance(var, ir.Var) and isinstance(n, int)}


def steps_of(func: tirx.PrimFunc, sizes: Sizes) -> list[Step]:
    """By reading its loops. What starts a reduction is left out."""
    known, analyzer = {var: constant_like(var, n) for var, n in sizes.items()}, sym.Analyzer()

    def value_of(expr: ir.Expr) -> int | None:
        value = static(expr)
        return static(analyzer.simplify(substitute(expr, known))) if value is None else value

    def walk(stmt: Any, outer: Step) -> Iterator[Step]:
        if isinstance(stmt, _STEPS):
            yield replace(outer, stmt=stmt)
        elif isinstance(stmt, tirx.SeqStmt):
            for part in stmt.seq:
                yield from walk(part, outer)
        elif isinstance(stmt, tirx.For):
            yield from walk(stmt.body, _inside(stmt, value_of(stmt.extent), outer))
        elif isinstance(stmt, tirx.IfThenElse):
            holds = value_of(stmt.condition)
            share = 0.5 if holds is None else holds
            for branch, part in ((stmt.then_case, share), (stmt.else_case, 1 - share)):
                if part and branch is not None:
                    is_exact = outer.is_exact and holds is not None
                    inner = replace(outer, times=outer.times * part, is_exact=is_exact)
                    yield from walk(branch, inner)
        elif isinstance(stmt, tirx.While):
            yield from walk(stmt.body, replace(outer, is_exact=False))
        elif isinstance(stmt, s_tir.SBlockRealize):
            axes = {v.var: value_of(v.dom.extent) or 1 for v in stmt.block.iter_vars}
            yield from walk(stmt.block.body, replace(outer, axes=axes))
        elif isinstance(stmt, tirx.AttrStmt):
            yield from walk(stmt.body, outer)

    return list(walk(func.body, Step(None)))


def _inside(loop: tirx.For, extent: int | None, outer: Step) -> Step:
    is_vector = loop.kind == tirx.ForKind.VECTORIZED and extent
    return replace(
        outer,
        times=outer.times * (GUESSED_EXTENT if extent is None else max(extent, 0)),
        lanes=outer.lanes * (extent if is_vector and extent else 1),
        is_threaded=outer.is_threaded or (loop.kind == tirx.ForKind.PARALLEL and extent != 1),
        is_exact=outer.is_exact and extent is not None,
    )


def counted_steps(func: tirx.PrimFunc, arguments: Sequence[Any]) -> list[Step]:
    """By running it once on one thread, with a counter at each step."""
    kernel, stmts = _with_counters(func)
    sizes, tally = sizes_in(func, arguments), tvm.runtime.tensor(np.zeros(len(stmts), "int64"))
    pairs = zip(func.params, arguments, strict=True)
    kernel(*(_as_taken(param, argument, sizes) for param, argument in pairs), tally)
    return [*map(Step, stmts, tally.numpy().tolist())]


@lru_cache(maxsize=8)
def _with_counters(func: tirx.PrimFunc) -> tuple[Any, list[tirx.Stmt]]:
    """Its kernel takes one more array, with an element for each of the steps."""
    plain = to_plain_loops(func, compact=False)
    stmts: list[tirx.Stmt] = []
    total = len(find(plain.body, _STEPS))
    counts = tirx.decl_buffer((total,), "int64", "counts")

    def counting(stmt: Any) -> tirx.Stmt:
        at = [len(stmts)]
        stmts.append(stmt)
        return sequence([tirx.BufferStore(counts, tirx.BufferLoad(counts, at) + 1, at), stmt])

    def serial(loop: tirx.For) -> tirx.For:
        kind = tirx.ForKind.SERIAL
        return tirx.For(loop.loop_var, loop.min, loop.extent, kind, loop.body, step=loop.step)

    body = rewrite(rewrite(plain.body, _STEPS, counting), tirx.For, serial)
    twin = tirx.PrimFunc([*plain.params, counts], in_root_block(body), attrs=plain.attrs)
    target = resolve_target("llvm")
    kernel = tvm.compile(as_written(twin.with_attr("global_symbol", "main"), target), target)
    return kernel["main"], stmts


def _as_taken(param: ir.Var, argument: Any, sizes: Sizes) -> Any:
    """A constant that has since been packed is stood in for by ones."""
    if not tirx.is_buffer_var(param):
        return argument
    shape, dtype = tuple(shape_at(param, sizes)), dtype_of(param)
    is_same = (argument.shape, str(argument.dtype)) == (shape, dtype)
    return tvm.runtime.tensor(np.array(argument) if is_same else np.ones(shape, dtype))
