"""Indices as polynomials, so that a stride or a bound may be a symbol."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

from tvm import ir, tirx
from tvm_ffi import StructuralKey

from schedlib.analysis.edits import rewrite
from schedlib.analysis.ir import dtype_of, find, variables

Monomial = tuple[StructuralKey, ...]  # its factors: variables, loads, and whatever else is opaque


@dataclass(frozen=True)
class Polynomial:
    terms: dict[Monomial, int]

    @classmethod
    def of(cls, expr: Any) -> "Polynomial":
        if isinstance(expr, int | tirx.IntImm):
            return cls.summing([((), int(expr))])
        if isinstance(expr, tirx.Add | tirx.Sub | tirx.Mul) and dtype_of(expr) == "int64":
            a, b = cls.of(expr.a), cls.of(expr.b)
            return (
                a * b if isinstance(expr, tirx.Mul) else a + b if type(expr) is tirx.Add else a - b
            )
        return cls({(StructuralKey(expr.astype("int64")),): 1})

    @classmethod
    def summing(cls, terms: Iterable[tuple[Iterable[StructuralKey], int]]) -> "Polynomial":
        total: Counter[Monomial] = Counter()
        for factors, scale in terms:
            total[tuple(sorted(factors, key=hash))] += scale
        return cls({factors: scale for factors, scale in total.items() if scale})

    def __add__(self, other: "Polynomial") -> "Polynomial":
        return self.summing([*self.terms.items(), *other.terms.items()])

    def __sub__(self, other: "Polynomial") -> "Polynomial":
        return self + other * Polynomial.of(-1)

    def __mul__(self, other: "Polynomial") -> "Polynomial":
        pairs = ((a, b) for a in self.terms.items() for b in other.terms.items())
        return self.summing((a[0] + b[0], a[1] * b[1]) for a, b in pairs)

    def __divmod__(self, divisor: "Polynomial") -> tuple["Polynomial", "Polynomial"]:
        """The quotient of the terms that a monomial divides, and the other terms."""
        if len(divisor.terms) != 1:
            return ZERO, self
        ((common, step),) = divisor.terms.items()
        quotient = self.summing(
            ((Counter(factors) - Counter(common)).elements(), scale // step)
            for factors, scale in self.terms.items()
            if Counter(common) <= Counter(factors) and not (factors and scale % step)
        )
        return quotient, self - quotient * divisor

    @property
    def number(self) -> int | None:
        return None if any(self.terms) else self.terms.get((), 0)

    def part(self, wanted: Callable[[set[ir.Var]], Any]) -> "Polynomial":
        """The terms whose variables and buffers are `wanted`."""
        terms = self.terms.items()
        return Polynomial({f: n for f, n in terms if wanted(variables([key.key for key in f]))})

    def stride(self, var: ir.Var) -> "Polynomial | None":
        """How far the value moves when `var` grows by one, if that is always the same."""
        step, rest = divmod(self, Polynomial.of(var))
        return None if any(p.part(lambda used: var in used).terms for p in (step, rest)) else step

    def expression(self) -> ir.Expr:
        total = tirx.const(0, "int64")
        for factors, scale in self.terms.items():
            total += reduce(lambda a, b: a * b.key, factors, tirx.const(1, "int64")) * scale
        return total


ZERO, ONE = Polynomial.of(0), Polynomial.of(1)


@dataclass
class Ranges:
    """What is known of variables: no size is negative, and a loop counts from 0 to its extent."""

    sizes: set[ir.Var]
    extents: dict[ir.Var, ir.Expr] = field(default_factory=dict)

    def learn(self, body: Any) -> None:
        self.extents |= {loop.loop_var: loop.extent for loop in find(body, tirx.For)}

    def is_size(self, expr: Any) -> bool:
        return variables(expr) <= self.sizes

    def is_within(self, value: Polynomial, limit: Polynomial) -> bool:
        """Whether it is certain that 0 ≤ value < limit."""
        low = high = ZERO
        for factors, scale in value.terms.items():
            loops = [key for key in factors if key.key in self.extents]
            term = Polynomial.summing([([key for key in factors if key not in loops], scale)])
            if len(loops) > 1 or not self._is_natural(term * Polynomial.of(scale)):
                return False
            if loops:
                reach = term * (Polynomial.of(self.extents[loops[0].key]) - ONE)
                low, high = (low, high + reach) if scale > 0 else (low + reach, high)
            else:
                low, high = low + term, high + term
        return self._is_natural(low) and self._is_natural(limit - ONE - high)

    def is_in_bounds(self, element: ir.TensorLoad) -> bool:
        pairs = zip(element.indices, element.source.ty.shape, strict=True)
        return all(self.is_within(Polynomial.of(i), Polynomial.of(widened(n))) for i, n in pairs)

    def without_divisions(self, node: Any) -> Any:
        """With the divisions undone that only take a flat index apart."""

        def undo(division: Any) -> ir.Expr:
            if dtype_of(division) != "int64" or not self.is_size(division.b):
                return division
            divisor = Polynomial.of(division.b)
            quotient, rest = divmod(Polynomial.of(division.a), divisor)
            is_exact = self.is_within(rest, divisor)
            if isinstance(division, tirx.FloorMod):
                return rest.expression() if is_exact else rest.expression() % division.b
            return quotient.expression() + (0 if is_exact else rest.expression() // division.b)

        return rewrite(node, (tirx.FloorDiv, tirx.FloorMod), undo)

    def _is_natural(self, value: Polynomial) -> bool:
        factors = [key.key for monomial in value.terms for key in monomial]
        symbols = [f.value if isinstance(f, tirx.Cast) else f for f in factors]
        return set(symbols) <= self.sizes and all(scale > 0 for scale in value.terms.values())


_ARITHMETIC = (tirx.Add, tirx.Sub, tirx.Mul, tirx.FloorDiv, tirx.FloorMod, tirx.Min, tirx.Max)


def widened(index: ir.Expr) -> ir.Expr:
    """An index in int64 throughout."""
    if dtype_of(index) == "int32" and isinstance(index, _ARITHMETIC):
        return type(index)(widened(index.a), widened(index.b))
    is_narrowed = isinstance(index, tirx.Cast) and isinstance(index.value, ir.Var)
    if is_narrowed and (dtype_of(index), dtype_of(index.value)) == ("int32", "int64"):
        return index.value
    return index.astype("int64")


def offset_of(element: ir.TensorLoad) -> Polynomial:
    """In elements from its buffer's start."""
    offset = ZERO
    for index, extent in zip(element.indices, element.source.ty.shape, strict=True):
        offset = offset * Polynomial.of(widened(extent)) + Polynomial.of(index)
    return offset


def stride_of(element: ir.TensorLoad, var: ir.Var) -> int | None:
    """Elements between neighbours along a loop, if that is a number."""
    stride = offset_of(element).stride(var)
    return None if stride is None else stride.number
