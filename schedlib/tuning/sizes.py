"""The sizes at which a function with symbolic extents is run."""

import math
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

from tvm import ir, relax, s_tir, sym, tirx

from schedlib.analysis.affine import Affine
from schedlib.analysis.edits import constant_like, substitute
from schedlib.analysis.effects import unconditional_loads
from schedlib.analysis.ir import find, prim_funcs, variables
from schedlib.analysis.tunability import buffers_of, symbols_of
from schedlib.base.errors import SchedlibError
from schedlib.graph.rewriter import shape_of
from schedlib.rules.size_ranges import SizeRange
from schedlib.tuning.samples import Sizes, check_fits_in_memory, evaluate, shape_at
from schedlib.tuning.verification import Sample

# The least, less than a vector, whole tiles, and several tiles with a ragged edge.
_SPREAD = (1, 7, 64, 131)
# Where to time: a lone symbol; else the first extent of a model's input; and any other.
_TIMED_ALONE, _TIMED_BATCHES, _TIMED = (1, 16, 256), (1, 1, 4), (8, 64, 256)
_INTO_A_RANGE = 11  # from its least size: more than one tile, and a ragged edge
_MOST_WORK = 2 * 10**10  # iterations in one timed run, at sizes that nobody asked for
_MOST_ELEMENTS = 2**24  # in one buffer, at sizes that nobody asked for
Wanted = Mapping[str, list[int]]  # sizes, by a symbol's name


def check_sizes(sizes: Any, mod: ir.IRModule) -> dict[str, list[int]]:
    if sizes is None:
        return {}
    if not isinstance(sizes, Mapping):
        raise SchedlibError(f"sizes must map names to lengths, not be a {type(sizes).__name__}.")
    symbols = [symbol for func in prim_funcs(mod).values() for symbol in symbols_of(func)]
    known = sorted({str(symbol.name) for symbol in [*symbols, *model_symbols(mod)]})
    checked = {}
    for name, given in sizes.items():
        if name not in known:
            listing = ", ".join(known) or "none"
            raise SchedlibError(
                f"No symbolic extent is called {name!r}. The module has: {listing}."
            )
        lengths = list(given) if isinstance(given, Iterable) else [given]
        is_whole = all(isinstance(n, Integral) and not isinstance(n, bool) for n in lengths)
        if not lengths or not is_whole or min(lengths) < 0:
            raise SchedlibError(f"The sizes of {name!r} must be whole numbers, not {given!r}.")
        checked[name] = [int(n) for n in lengths]
    return checked


def sized_samples(name: str, func: tirx.PrimFunc, wanted: Wanted) -> list[Sample]:
    """Each symbol takes each of its sizes once, and not in step with the others."""
    symbols = symbols_of(func)
    options = [wanted.get(str(symbol.name), _SPREAD) for symbol in symbols]
    is_asked = any(str(symbol.name) in wanted for symbol in symbols)
    for symbol, lengths in zip(symbols, options, strict=True):
        if max(lengths) >= 2 ** (symbol.ty.dtype.bits - 1):
            raise SchedlibError(f"{max(lengths)} is too large for {symbol.name}, an {symbol.ty}.")
    shifts = (0,) if is_asked or len(symbols) < 2 else (1, 0)
    choices = [
        tuple(lengths[(step + shift * i) % len(lengths)] for i, lengths in enumerate(options))
        for shift in shifts
        for step in range(max(map(len, options), default=1))
    ]
    samples = []
    for choice in dict.fromkeys(choices):
        sizes = dict(zip(symbols, choice, strict=True))
        if symbols and not is_asked and _is_huge(func, sizes):
            continue
        check_fits_in_memory(name, func, sizes)
        if not symbols or is_valid(func, sizes):
            samples.append(Sample(dict(enumerate(choice)), {}))
    return samples


def samples_within(func: tirx.PrimFunc, ranges: Iterable[SizeRange]) -> list[Sample]:
    """So that no range's schedule goes unchecked. Each symbol in turn has the whole size."""
    symbols = symbols_of(func)
    choices = [
        tuple(size if symbol is chosen else 1 for symbol in symbols)
        for size in (
            min(sizes.least + _INTO_A_RANGE, sizes.most or sys.maxsize) for sizes in ranges
        )
        for chosen in symbols
    ]
    return [
        Sample(dict(enumerate(choice)), {})
        for choice in dict.fromkeys(choices)
        if is_valid(func, dict(zip(symbols, choice, strict=True)))
    ]


def model_symbols(mod: ir.IRModule) -> dict[ir.Var, bool]:
    """The symbols in the shapes of a model's inputs, and whether each is a first extent."""
    is_model = "main" in mod and isinstance(mod["main"], relax.Function)
    shapes = [shape_of(param) or [] for param in mod["main"].params] if is_model else []
    firsts = variables([shape[:1] for shape in shapes])
    return {symbol: symbol in firsts for symbol in find(shapes, ir.Var)}


def timed_sizes(
    symbols: Mapping[ir.Var, bool],
    wanted: Wanted,
    calls: Callable[[Sizes], list[tuple[tirx.PrimFunc, Sizes]]],
) -> list[Sizes]:
    """The symbols go through their sizes in step. `calls` says what runs at some sizes."""

    def spread(is_batch: bool) -> Sequence[int]:
        return _TIMED_ALONE if len(symbols) == 1 else _TIMED_BATCHES if is_batch else _TIMED

    options = [wanted.get(str(s.name)) or spread(is_batch) for s, is_batch in symbols.items()]
    asked = [len(wanted[str(symbol.name)]) for symbol in symbols if str(symbol.name) in wanted]
    steps = range(max(asked or map(len, options), default=1))
    chosen: list[Sizes] = []
    for choice in dict.fromkeys(tuple(o[step % len(o)] for o in options) for step in steps):
        made = calls(sizes := dict(zip(symbols, choice, strict=True)))
        if symbols and not (all(choice) and all(is_valid(*call) for call in made)):
            if asked:
                where = describe(list(symbols), Sample(dict(enumerate(choice)), {}))
                raise SchedlibError(f"There is nothing valid to time{where}. Give other sizes.")
        elif asked or not chosen or sum(_iterations(*call) for call in made) <= _MOST_WORK:
            chosen.append(sizes)
    return chosen


def _iterations(func: tirx.PrimFunc, sizes: Sizes) -> int:
    blocks = find(func.body, s_tir.SBlock)
    return sum(math.prod(evaluate(v.dom.extent, sizes) for v in b.iter_vars) for b in blocks)


def describe(symbols: list[ir.Var], sample: Sample) -> str:
    sizes = [f"{symbols[position].name}={size}" for position, size in sample.sizes.items()]
    return f", with {', '.join(sizes)}" if sizes else ""


def _is_huge(func: tirx.PrimFunc, sizes: Sizes) -> bool:
    def elements(buffer: ir.Var, at: Sizes) -> int:
        return math.prod(shape_at(buffer, at))

    least = dict.fromkeys(sizes, 1)
    return any(
        elements(b, sizes) > max(_MOST_ELEMENTS, elements(b, least)) for b in buffers_of(func)
    )


def is_valid(func: tirx.PrimFunc, sizes: Sizes) -> bool:
    """Not if a shape is negative, or the original certainly reads outside an array."""
    if any(extent < 0 for buffer in buffers_of(func) for extent in shape_at(buffer, sizes)):
        return False
    known = {var: constant_like(var, size) for var, size in sizes.items()}
    for block in find(func.body, s_tir.SBlock):
        analyzer, steps = sym.Analyzer(), find(block.body, (tirx.BufferStore, tirx.Bind))
        domains = {v.var: substitute(v.dom, known) for v in block.iter_vars}
        if find(block.body, (tirx.For, tirx.IfThenElse, s_tir.SBlock)):
            continue
        if not all(analyzer.can_prove(domain.extent > 0) for domain in domains.values()):
            continue
        for var, domain in domains.items():
            analyzer.bind(var, domain)
        for load in unconditional_loads([step.value for step in steps]):
            for index, extent in zip(load.indices, shape_at(load.source, sizes), strict=True):
                form = Affine.of(index := analyzer.simplify(substitute(index, known)))
                bounds = analyzer.const_int_bound(index)
                is_exact = not form.others and form.coefficients.keys() <= domains.keys()
                if is_exact and not 0 <= bounds.min_value <= bounds.max_value < extent:
                    return False
    return True
