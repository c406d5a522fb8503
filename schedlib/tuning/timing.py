"""The sizes and the data on which a module's functions are timed."""

import hashlib
from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from tvm import ir, tirx

from schedlib.analysis.tunability import symbols_of, work_follows_data
from schedlib.graph.rewriter import shape_of
from schedlib.pipeline.modules import is_model
from schedlib.tuning.budget import OutOfTime
from schedlib.tuning.given import GivenCalls, checked_inputs, given_calls, lone_sample
from schedlib.tuning.harness import Harness
from schedlib.tuning.replay import Site, calls_at, sites_of
from schedlib.tuning.samples import Sizes
from schedlib.tuning.sizes import Wanted, model_symbols, timed_sizes
from schedlib.tuning.verification import Sample


def sizes_of_inputs(mod: ir.IRModule, inputs: Any) -> Sizes:
    """What they make a model's symbols. It raises if they do not fit the module."""
    if not is_model(mod):
        lone_sample(mod, inputs)
        return {}
    params = mod["main"].params
    arrays = checked_inputs(inputs, params, required=params).values()
    return {
        extent: size
        for param, array in zip(params, arrays, strict=True)
        if (shape := shape_of(param))
        for extent, size in zip(shape, array.shape, strict=True)
        if isinstance(extent, ir.Var)
    }


def timing_of(mod: ir.IRModule, wanted: Wanted, inputs: Any, harness: Harness) -> "Timing":
    if inputs is not None:
        with suppress(OutOfTime):  # Then nothing will be timed.
            given = given_calls(mod, inputs, harness)
            return Timing(mod, wanted, given, sizes_of_inputs(mod, inputs))
    return Timing(mod, wanted)


class Timing:
    """First on the `given` calls of a run at `run_sizes`, then on made-up data at `wanted` sizes.

    With neither, it is on made-up data at the usual sizes.
    """

    def __init__(
        self,
        mod: ir.IRModule,
        wanted: Wanted,
        given: Mapping[str, GivenCalls] | None = None,
        run_sizes: Sizes | None = None,
    ):
        self.mod, self._wanted = mod, wanted
        self._given, self._run_sizes = given or {}, run_sizes or {}

    @cached_property
    def passes(self) -> list[list[Site]]:
        """A model's calls, at each choice of sizes."""
        if not is_model(self.mod):
            return []
        passes = [self._given_pass()] if self._given else []
        if self._wanted or not self._given:
            symbols = model_symbols(self.mod)
            choices = timed_sizes(symbols, self._wanted, partial(calls_at, self.mod))
            passes += [sites_of(self.mod, sizes) for sizes in choices]
        return passes

    def sample(self, names: Collection[str]) -> Sample | None:
        """A given call of one of some functions that compute the same thing."""
        return next((self._given[name].first for name in names if name in self._given), None)

    def digest(self, name: str) -> str:
        """Of the integers that a function is given, if its work depends on them. Else ""."""
        if not (sample := self.sample([name])) or not work_follows_data(self.mod[name]):
            return ""
        arrays = [a for a in map(np.asarray, sample.given.values()) if a.dtype.kind in "biu"]
        return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()

    def sizes(self, names: Collection[str], func: tirx.PrimFunc) -> list[Sizes]:
        """Of `func`, which is their twin. Each has symbols of its own, which match by position."""
        symbols, sample = symbols_of(func), self.sample(names)
        choices = [
            tuple(site.sizes[symbol] for symbol in symbols_of(self.mod[site.name]))
            for sites in self.passes
            for site in sites
            if site.name in names
        ]
        if not choices and (self._wanted or not sample):
            alone = timed_sizes(
                dict.fromkeys(symbols, False), self._wanted, lambda at: [(func, at)]
            )
            choices = [tuple(sizes.values()) for sizes in alone]
        choices = [tuple(sample.sizes.values()), *choices] if sample else choices
        return [dict(zip(symbols, choice, strict=True)) for choice in dict.fromkeys(choices)]

    def _given_pass(self) -> list[Site]:
        """A function that is also called where no site shows, as in a branch, is timed alone."""
        sites = sites_of(self.mod, self._run_sizes)
        counts = Counter(site.name for site in sites)
        calls = {
            name: iter([given.first.given, *given.later])
            for name, given in self._given.items()
            if counts[name] == 1 + len(given.later)
        }
        return [replace(site, given=next(calls[site.name])) for site in sites if site.name in calls]
