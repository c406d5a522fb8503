"""The calls on which functions are timed: a model's own, in order, or one function's alone."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
from tvm import ir, relax, tirx

from schedlib.analysis.ir import bytes_of, dtype_of, find, op_name, variables, written_parameters
from schedlib.analysis.tunability import symbols_of, work_follows_data
from schedlib.graph.rewriter import is_constant, shape_of
from schedlib.pipeline.outcomes import Subject
from schedlib.tuning.samples import Kind, Sampler, Sizes, evaluate, shape_at

_MOST_COPIES = 4096


@dataclass(frozen=True)
class Operand:
    storage: int
    shape: tuple[int, ...]
    dtype: str


@dataclass(frozen=True)
class Call:
    task: str
    arguments: tuple[Any, ...]  # operands and scalars


@dataclass(frozen=True, eq=False)
class Replay:
    """A function's forms stand side by side, and only the calls of the one on trial are made."""

    storages: list[np.ndarray | int]  # contents, or else bytes that calls write before reading
    passes: list[list[Call]]  # one for each choice of sizes
    is_hot: bool = False  # Each call is repeated, and so finds everything in the cache.
    rotated: frozenset[int] = frozenset()  # storages of which the passes take turns with copies
    copies: int = 1

    @property
    def nbytes(self) -> int:
        return sum(s.nbytes for s in self.storages if isinstance(s, np.ndarray))


@dataclass(frozen=True)
class Site:
    """One call in a model, at one choice of sizes."""

    name: str
    sizes: Sizes  # of the function's own symbols
    values: list[Any]  # for each parameter: a constant, a number, or what names a tensor
    given: Mapping[int, Any] = field(default_factory=dict)  # what a real run passed, by position


def sites_of(mod: ir.IRModule, sizes: Sizes) -> list[Site]:
    """The calls of `main` whose shapes follow from its inputs'. A reshape moves no data."""
    sites: list[Site] = []
    sources: dict[ir.Var, Any] = {}

    def source(value: Any) -> Any:
        if isinstance(value.ty, ir.PrimType):
            return evaluate(value, sizes)
        return sources.get(value, value)

    for binding in (binding for block in mod["main"].body.blocks for binding in block.bindings):
        var, value = binding.var, binding.value
        name = op_name(value) if isinstance(value, ir.Call) else ""
        if name == "reshape" or isinstance(value, ir.Var):
            sources[var] = source(value.args[0] if name else value)
        elif isinstance(value, ir.TupleGetItem):
            sources[var] = (source(value.tuple_value), value.index)
        elif name == "call_tir" and isinstance(value.args[1], ir.Tuple):
            inputs, func = list(value.args[1].fields), mod[value.args[0]]
            types = list(var.ty.fields) if isinstance(var.ty, ir.TupleType) else [var.ty]
            outputs = [(var, i) for i in range(len(types))] if len(types) > 1 else [var]
            extents = [*map(_extents, inputs), *(_extents_of_type(ty) for ty in types)]
            if (own := _own_sizes(func, extents, sizes)) is not None:
                sites.append(Site(value.args[0].name_hint, own, [*map(source, inputs), *outputs]))
    return sites


def calls_at(mod: ir.IRModule, sizes: Sizes) -> list[tuple[tirx.PrimFunc, Sizes]]:
    return [(mod[site.name], site.sizes) for site in sites_of(mod, sizes)]


def _extents(value: Any) -> list[Any] | None:
    return [value] if isinstance(value.ty, ir.PrimType) else _extents_of_type(value.ty)


def _extents_of_type(ty: Any) -> list[Any] | None:
    return shape_of(relax.Var("value", ty)) if isinstance(ty, relax.TensorType) else None


def _own_sizes(func: Any, extents: list[Any], sizes: Sizes) -> Sizes | None:
    if not isinstance(func, tirx.PrimFunc) or len(extents) != len(func.params):
        return None
    if any(given is None for given in extents) or variables(extents) - sizes.keys():
        return None
    own = {
        symbol: evaluate(size, sizes)
        for param, given in zip(func.params, extents, strict=True)
        for symbol, size in zip(
            param.ty.shape if tirx.is_buffer_var(param) else [param], given, strict=True
        )
        if isinstance(symbol, ir.Var)
    }
    return own if own.keys() >= set(symbols_of(func)) else None


def constant_bytes(mod: ir.IRModule) -> int:
    constants = filter(is_constant, find(mod["main"].body, ir.GenericConst))
    return sum(math.prod(c.value.shape) * bytes_of(str(c.value.dtype)) for c in constants)


@dataclass
class ReplayWriter:
    storages: list[np.ndarray | int] = field(default_factory=list)
    _constants: dict[tuple[Any, Any], int] = field(default_factory=dict)

    def model(
        self, passes: list[list[Site]], forms: Mapping[str, Mapping[str, Subject]], weights: int
    ) -> Replay:
        """`forms` has, by function, each task that can compute it. The others are left out.

        Their weights would have displaced the rest, so copies make up `weights` bytes.
        """
        calls = [self._pass([s for s in sites if s.name in forms], forms) for sites in passes]
        return self._replay(calls, [*self._constants.values()], weights)

    def alone(
        self,
        forms: Mapping[str, Subject],
        sizes: Sequence[Sizes],
        cold: int,
        given: Mapping[int, Any] | None = None,
    ) -> Replay:
        """With `cold`, inputs come back only after so many bytes of their copies.

        Arguments that are `given` are for the first choice of sizes.
        """
        passes: list[list[Call]] = []
        inputs: list[int] = []
        original = next(iter(forms.values())).original
        written = written_parameters(original)
        for choice in sizes:
            values = Sampler(original, choice).arguments(Kind.RANDOM, positive=False)
            if given and not passes:
                values = [given.get(position, value) for position, value in enumerate(values)]
            shared = [self._operand(value) for value in values]
            passes.append([])
            for task, subject in forms.items():
                own = {p: self._operand(f(values[p])) for p, f in subject.converters.items()}
                arguments = tuple(own.get(p, value) for p, value in enumerate(shared))
                passes[-1].append(Call(task, arguments))
                operands = {p: a for p, a in enumerate(arguments) if isinstance(a, Operand)}
                read = subject.constants or operands.keys() - written
                inputs += [operands[position].storage for position in read]
        return self._replay(passes, inputs, cold) if cold else Replay(self.storages, passes, True)

    def _replay(self, passes: list[list[Call]], rotated: list[int], wanted: int) -> Replay:
        present = sum(np.asarray(self.storages[storage]).nbytes for storage in set(rotated))
        copies = min(max(round(wanted / max(present, 1)), 1), _MOST_COPIES) if present else 1
        return Replay([*self.storages], passes, False, frozenset(rotated), copies)

    def _pass(self, sites: list[Site], forms: Mapping[str, Mapping[str, Subject]]) -> list[Call]:
        """Like TVM's own plan, it gives a dead tensor's storage to the next."""
        last_use = {value: index for index, site in enumerate(sites) for value in site.values}
        held: dict[Any, int] = {}
        free: list[int] = []
        calls = []
        for index, site in enumerate(sites):
            func = next(iter(forms[site.name].values())).original
            made_up, written, arguments = _once(func, site.sizes), written_parameters(func), []
            # What comes before it may be left out of the replay, and so leave other values.
            is_fed = not (site.given and work_follows_data(func))
            for position, (param, value) in enumerate(zip(func.params, site.values, strict=True)):
                if not tirx.is_buffer_var(param):
                    arguments.append(value)
                    continue
                shape, dtype = tuple(shape_at(param, site.sizes)), dtype_of(param)
                if position in written:
                    held[value] = self._scratch(free, math.prod(shape) * bytes_of(dtype))
                    arguments.append(Operand(held[value], shape, dtype))
                elif _is_constant(value):
                    arguments.append(Operand(self._constant(value, None), shape, dtype))
                elif value in held and ("float" in dtype or bytes_of(dtype) == 1) and is_fed:
                    arguments.append(Operand(held[value], shape, dtype))
                elif position in site.given:
                    arguments.append(self._operand(site.given[position]))
                else:  # Wider integers may be indices, and must be valid whatever came before.
                    arguments.append(self._operand(made_up()[position]))
            for task, subject in forms[site.name].items():
                own = list(arguments)
                for position, convert in subject.converters.items():
                    storage = self._constant(site.values[position], convert)
                    param = subject.func.params[position]
                    own[position] = Operand(storage, tuple(shape_at(param, {})), dtype_of(param))
                calls.append(Call(task, tuple(own)))
            dead = [v for v in dict.fromkeys(site.values) if v in held and last_use[v] == index]
            free += map(held.pop, dead)
        return calls

    def _scratch(self, free: list[int], size: int) -> int:
        if not free:
            return self._store(size)
        free.remove(storage := min(free, key=lambda s: abs(int(self.storages[s]) - size)))
        self.storages[storage] = max(int(self.storages[storage]), size)
        return storage

    def _constant(self, constant: Any, convert: Callable[[Any], Any] | None) -> int:
        if (key := (constant.value, convert)) not in self._constants:
            values = constant.value.numpy()
            self._constants[key] = self._store(convert(values) if convert else values)
        return self._constants[key]

    def _operand(self, value: Any) -> Any:
        if not isinstance(value, np.ndarray):
            return value
        return Operand(self._store(value), value.shape, str(value.dtype))

    def _store(self, contents: np.ndarray | int) -> int:
        self.storages.append(contents)
        return len(self.storages) - 1


def _is_constant(value: Any) -> bool:
    return not isinstance(value, tuple) and is_constant(value)


def _once(func: tirx.PrimFunc, sizes: Sizes) -> Callable[[], list[Any]]:
    return cache(lambda: Sampler(func, sizes).arguments(Kind.RANDOM, positive=False))
