"""Made-up arguments for a function: valid ones, and ones on which a fault cannot hide."""

import math
from collections.abc import Mapping
from enum import Enum
from functools import cached_property
from typing import Any

import ml_dtypes
import numpy as np
from tvm import ir, s_tir, sym, tirx

from schedlib.analysis.edits import constant_like, substitute
from schedlib.analysis.effects import COMPARISONS, DIVISIONS
from schedlib.analysis.ir import (
    bytes_of,
    dtype_of,
    find,
    is_float,
    static,
    variables,
    written_parameters,
)
from schedlib.analysis.tunability import buffers_of, work_follows_data
from schedlib.base.environment import check_bytes
from schedlib.base.text import some_of

Sizes = Mapping[ir.Var, int]  # of a function's symbols
# The caller, the worker and the device each hold the arguments, and comparing takes more.
_COPIES = 4
_SMALL = (-128, 255)
_ORDER_DEPENDENT = (tirx.Min, tirx.Max, tirx.RShift, *DIVISIONS, *COMPARISONS)


class Kind(Enum):
    RANDOM = "floats between -1 and 1, and small integers"
    # Sums of these are exact in any order, even in 8 or 16 bits, so one missing term shows.
    WHOLE = "floats that are small whole numbers"
    WIDE = "integers over their whole range, or as much of it as the arithmetic allows"


def evaluate(extent: ir.Expr, sizes: Sizes) -> int:
    known = {var: constant_like(var, size) for var, size in sizes.items()}
    value = static(extent if static(extent) else sym.Analyzer().simplify(substitute(extent, known)))
    return 1 if value is None else value  # It follows a loop or the data.


def shape_at(buffer: ir.Var, sizes: Sizes) -> list[int]:
    return [evaluate(extent, sizes) for extent in buffer.ty.shape]


def check_fits_in_memory(name: str, func: tirx.PrimFunc, sizes: Sizes) -> None:
    total = sum(math.prod(shape_at(b, sizes)) * bytes_of(dtype_of(b)) for b in buffers_of(func))
    check_bytes(name, _COPIES * total)


def about_made_up_data(functions: Mapping[str, tirx.PrimFunc]) -> str | None:
    """A warning, if the times of some functions would mean nothing on it."""
    if not (names := [name for name, func in functions.items() if work_follows_data(func)]):
        return None
    return (
        f"The work of {some_of(names)} depends on its data, so times on made-up data will "
        "mislead. Give real arrays as inputs."
    )


def is_short_float(dtype: str) -> bool:
    return "float" in dtype and bytes_of(dtype) < 4


class Sampler:
    def __init__(self, func: tirx.PrimFunc, sizes: Sizes, seed: int = 0):
        self._func, self._sizes, self._random = func, sizes, np.random.default_rng(seed)
        self._written = written_parameters(func)
        self.longest_sum = max(map(self._length, find(func.body, s_tir.SBlock)), default=1)
        values = find(func.body, (ir.TensorLoad, tirx.Cast))
        values += [store.buffer for store in find(func.body, tirx.BufferStore)]
        self.short_floats = set(filter(is_short_float, map(dtype_of, values)))
        self.uses_float32 = bool(self.short_floats) or "float32" in map(dtype_of, values)
        self._ranges = self._valid_ranges()
        self._multiplies = any(
            find(product.a, ir.TensorLoad) and find(product.b, ir.TensorLoad)
            for product in find(func.body, tirx.Mul)
        )

    @property
    def takes_indices(self) -> bool:
        """Or divisors, or the bounds of loops."""
        return bool(self._ranges)

    def kinds(self) -> list[Kind]:
        inputs = [p for i, p in enumerate(self._func.params) if i not in self._written]
        has_wide = any(
            "int" in dtype_of(p) and bytes_of(dtype_of(p)) > 1 and p not in self._ranges
            for p in filter(tirx.is_buffer_var, inputs)
        )
        # A float that is too large for the integer it is cast to has no right answer.
        rounds = any(is_float(c.value) and not is_float(c) for c in find(self._func, tirx.Cast))
        wanted = {Kind.WHOLE: bool(self.short_floats), Kind.WIDE: has_wide and not rounds}
        return [*(kind for kind in wanted if wanted[kind]), Kind.RANDOM]

    def arguments(self, kind: Kind, positive: bool) -> list[Any]:
        """Outputs hold poison. It is finite, since a function may also read its output."""
        arguments = []
        for position, param in enumerate(self._func.params):
            dtype, is_buffer = np.dtype(dtype_of(param)), tirx.is_buffer_var(param)
            shape = shape_at(param, self._sizes) if is_buffer else []
            if param in self._sizes:
                values = np.asarray(self._sizes[param])
            elif dtype.kind == "b":
                values = self._random.integers(0, 2, shape)
            elif dtype.kind in "iu":
                low, high = self._ranges.get(param) or self._integer_range(dtype, kind)
                values = self._random.integers(low, high, shape, dtype, endpoint=True)
            else:
                values = self._floats(shape, dtype, kind, positive)
                if position in self._written and not positive:
                    values = values + min(77, float(ml_dtypes.finfo(dtype).max) / 2)
            values = np.asarray(values).astype(dtype)
            arguments.append(values if is_buffer else values.item())
        return arguments

    def disturbed(self, values: Any, ulps: int) -> Any:
        if not isinstance(values, np.ndarray) or values.dtype.kind != "f":
            return values
        steps = self._random.integers(-ulps, ulps + 1, values.shape, np.int8)
        return np.asarray(values + values * steps * np.finfo(values.dtype).eps, values.dtype)

    def _floats(self, shape: list[int], dtype: np.dtype, kind: Kind, positive: bool) -> np.ndarray:
        values = self._random.random(shape, np.float64 if dtype.itemsize == 8 else np.float32)
        if kind is not Kind.WHOLE:
            return values + 0.25 if positive else 2 * values - 1
        if positive:
            return 1 + np.round(values)
        # How many terms of ±1 keep a sum well within the whole numbers that the type holds.
        digits = min(ml_dtypes.finfo(short).nmant + 1 for short in self.short_floats)
        share = (2**digits / 4) ** 2 / max(self.longest_sum, 1)
        steps = (-2, -1, 1, 2) if share > 6 else (-1, 1)
        is_set = np.array(values < (math.sqrt(share) if self._multiplies else share))
        # The first and last steps of a loop are where faults are, so the corners always count.
        if is_set.size:
            is_set[np.ix_(*[[0, -1]] * len(shape))] = True
        return self._random.choice(steps, shape) * is_set

    def _integer_range(self, dtype: np.dtype, kind: Kind) -> tuple[int, int]:
        limits, (low, high) = np.iinfo(dtype), _SMALL
        if kind is Kind.WHOLE:
            low, high = -2, 2
        elif kind is Kind.WIDE:
            high = limits.max
            on_data = [n for n in find(self._func.body, _ORDER_DEPENDENT) if find(n, ir.TensorLoad)]
            widens = [c for c in find(self._func.body, tirx.Cast) if find(c, ir.TensorLoad)]
            if limits.min and (on_data or widens):
                # A compiler may assume that signed sums do not overflow, and here that could show.
                room = limits.max / 4 / max(self.longest_sum, 1)
                high = max(int(math.sqrt(room) if self._multiplies else room), _SMALL[1])
            low = -high - 1
        return max(low, limits.min), min(high, limits.max)

    def _valid_ranges(self) -> dict[ir.Var, tuple[int, int]]:
        """For the integer inputs that are indices, divisors, shifts or the bounds of loops."""
        body, uses = self._func.body, []
        for node in find(body, (ir.TensorLoad, tirx.BufferStore)):
            buffer = node.source if isinstance(node, ir.TensorLoad) else node.buffer
            pairs = zip(node.indices, shape_at(buffer, self._sizes), strict=True)
            uses += [(i, 0, extent - 1) for i, extent in pairs if _may_be_data(i, self._bound)]
        uses += [(d.b, 1, _SMALL[1]) for d in find(body, DIVISIONS) if not is_float(d)]
        uses += [(shift.b, 0, 7) for shift in find(body, (tirx.LShift, tirx.RShift))]
        uses += [([loop.min, loop.extent], 0, 1) for loop in find(body, tirx.For)]
        ranges: dict[ir.Var, tuple[int, int]] = {}
        for use, low, high in uses:
            for param in self._sources(use):
                limits = np.iinfo(dtype_of(param))
                known = ranges.get(param, (limits.min, limits.max))
                ranges[param] = max(low, known[0]), max(min(high, known[1]), low, known[0])
        return ranges

    @cached_property
    def _bound(self) -> dict[ir.Var, list[ir.Expr]]:
        """What each buffer and each binding is computed from."""
        values: dict[ir.Var, list[ir.Expr]] = {}
        for stmt in find(self._func.body, (tirx.BufferStore, tirx.Bind)):
            name = stmt.var if isinstance(stmt, tirx.Bind) else stmt.buffer
            values.setdefault(name, []).append(stmt.value)
        return values

    def _sources(self, node: Any) -> list[ir.Var]:
        """The integer arrays among the parameters that a value is computed from."""
        seen, pending = set(), variables(node)
        while pending:
            seen.add(var := pending.pop())
            pending |= variables(self._bound.get(var, [])) - seen
        data = seen - set(self._sizes)
        return [param for param in self._func.params if param in data and "int" in dtype_of(param)]

    def _length(self, block: s_tir.SBlock) -> int:
        summed = [v for v in block.iter_vars if v.iter_type == tirx.IterVar.CommReduce]
        return math.prod(evaluate(v.dom.extent, self._sizes) for v in summed)


def _may_be_data(index: ir.Expr, bound: Mapping[ir.Var, Any]) -> bool:
    return any(tirx.is_buffer_var(var) or var in bound for var in variables(index))
