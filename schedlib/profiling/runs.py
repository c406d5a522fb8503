"""The arguments that a module is profiled on, and the time of each call that it then makes."""

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import tvm
from tvm import ir, relax, tirx
from tvm.runtime import Device, Executable, Tensor
from tvm.target import Target

from schedlib.analysis.ir import prim_funcs
from schedlib.analysis.tunability import obstacle_to_running, symbols_of
from schedlib.base.environment import thread_count
from schedlib.base.errors import TVM_ERRORS, SchedlibError, summarize
from schedlib.pipeline.modules import is_model
from schedlib.runtime.threads import run_on
from schedlib.target.resolve import is_cpu, missing_here
from schedlib.tuning.given import checked_inputs, lone_sample
from schedlib.tuning.region_checks import made_up_inputs
from schedlib.tuning.replay import calls_at
from schedlib.tuning.samples import Kind, Sampler, Sizes, check_fits_in_memory
from schedlib.tuning.sizes import Wanted, check_sizes, model_symbols, timed_sizes

_SECONDS, _FEWEST_PASSES, _MOST_PASSES = 0.3, 3, 1000


@dataclass(frozen=True, eq=False)
class Call:
    name: str
    arguments: list[Any]  # A tensor of floats or bytes is given by its shape alone.
    seconds: float


@dataclass(frozen=True)
class Runs:
    """Calls from outside, each of a function's name and its arguments."""

    entries: list[tuple[str, list[Any]]]
    is_model: bool
    is_made_up: bool = False
    sizes: str = ""  # that were chosen for its symbols

    @property
    def description(self) -> str:
        data = "on made-up data" if self.is_made_up else "on the inputs that were given"
        return f"{data}, with {self.sizes}" if self.sizes else data

    @classmethod
    def of_model(cls, arguments: list[Any], is_made_up: bool = False) -> "Runs":
        return cls([("main", arguments)], True, is_made_up)

    @classmethod
    def of(cls, mod: ir.IRModule, inputs: Any, sizes: Any) -> "Runs":
        if inputs is None:
            return cls._made_up(mod, check_sizes(sizes, mod))
        if sizes is not None:
            raise SchedlibError("inputs decide every size, so give only one of inputs and sizes.")
        if is_model(mod):
            params = mod["main"].params
            return cls.of_model([*checked_inputs(inputs, params, params).values()])
        name, sample = lone_sample(mod, inputs)
        at = dict(zip(symbols_of(mod[name]), sample.sizes.values(), strict=True))
        drawn = enumerate(_drawn(name, mod[name], at))
        return cls([(name, [sample.given.get(i, values) for i, values in drawn])], False)

    @classmethod
    def _made_up(cls, mod: ir.IRModule, wanted: Wanted) -> "Runs":
        if is_model(mod):
            choices = _choices(model_symbols(mod), wanted, partial(calls_at, mod))
            entries = [("main", made_up_inputs(mod, sizes, positive=False)) for sizes in choices]
        else:
            entries, choices = [], []
            for name, func in prim_funcs(mod).items():
                if "global_symbol" in func.attrs:
                    symbols = dict.fromkeys(symbols_of(func), False)
                    choices += (own := _choices(symbols, wanted, partial(_alone, func)))
                    entries += [(name, _drawn(name, func, sizes)) for sizes in own]
        if not entries:
            raise SchedlibError("There is nothing to profile: no main, and no public PrimFunc.")
        named = (", ".join(f"{s.name}={n}" for s, n in sizes.items()) for sizes in choices)
        return cls(entries, is_model(mod), True, "; ".join(filter(None, dict.fromkeys(named))))

    def timed(
        self, executable: Executable, functions: Collection[str], device: Device
    ) -> list[Call]:
        """Each call of a kernel in one pass, with its median time over many."""
        entries = [
            (name, [tvm.runtime.tensor(a, device) if isinstance(a, np.ndarray) else a for a in own])
            for name, own in self.entries
        ]
        try:
            if not self.is_model:
                module = executable.jit()
                return [c for name, own in entries for c in _hot(module, name, own, device)]
            machine = relax.VirtualMachine(executable, device)
            is_kernel = functions.__contains__
            return [c for _, own in entries for c in time_calls(machine, is_kernel, own, device)]
        except TVM_ERRORS as error:
            raise SchedlibError(
                f"It does not run {self.description}: {summarize(error)}"
            ) from error


def device_here(target: Target) -> Device:
    device = tvm.runtime.device(target.get_target_device_type(), 0)
    if missing := missing_here(target) if is_cpu(target) else "" if device.exist else "its device":
        raise SchedlibError(f"The code must run on this machine, which lacks {missing}.")
    return device


def time_calls(
    machine: relax.VirtualMachine,
    is_kernel: Callable[[str], bool],
    inputs: list[Any],
    device: Device,
) -> list[Call]:
    """In a model, so with the caches as the calls before it have left them."""
    watch = _Stopwatch(device)

    def intercept(kernel: Any, name: str, before: bool, _: Any, *arguments: Any) -> int:
        if not before or not is_kernel(name):
            return int(relax.VMInstrumentReturnKind.NO_OP)
        watch.call(name, kernel, arguments)  # from here, so that this callback is not timed
        return int(relax.VMInstrumentReturnKind.SKIP_RUN)

    machine.set_instrument(intercept)
    return watch.over_passes(partial(machine["main"], *inputs))


def _hot(module: tvm.runtime.Module, name: str, arguments: list[Any], device: Device) -> list[Call]:
    watch = _Stopwatch(device)
    return watch.over_passes(partial(watch.call, name, module[name], arguments))


class _Stopwatch:
    def __init__(self, device: Device):
        self._sync = None if device == tvm.cpu() else device.sync
        self._calls: list[tuple[str, list[Any]]] = []
        self._passes: list[list[float]] = []

    def call(self, name: str, kernel: Callable[..., Any], arguments: Sequence[Any]) -> None:
        if len(self._passes) == 1:
            self._calls.append((name, [*map(_kept, arguments)]))
        start = time.perf_counter()
        kernel(*arguments)
        if self._sync:
            self._sync()
        self._passes[-1].append(time.perf_counter() - start)

    def over_passes(self, run: Callable[[], object]) -> list[Call]:
        """The first pass notes the arguments and warms up. It does not count."""

        def repeat() -> None:
            stop = time.perf_counter() + _SECONDS
            for done in range(_MOST_PASSES):
                if done > _FEWEST_PASSES and time.perf_counter() > stop:
                    break
                self._passes.append([])
                run()

        run_on(thread_count(), repeat)
        alike = [times for times in self._passes[1:] if len(times) == len(self._calls)]
        medians = np.median(alike or self._passes[:1], axis=0)
        return [Call(*call, float(s)) for call, s in zip(self._calls, medians, strict=True)]


def _kept(argument: Any) -> Any:
    """Only what may decide how long a loop is, since a model's other tensors are large."""
    if not isinstance(argument, Tensor):
        return argument
    dtype = str(argument.dtype)
    if dtype in ("bool", "int16", "int32", "int64") or argument.numel() <= 2**16:
        return argument.numpy()
    return np.broadcast_to(np.ones((), dtype), argument.shape)


def _choices(
    symbols: Mapping[ir.Var, bool], wanted: Wanted, calls: Callable[[Sizes], Any]
) -> list[Sizes]:
    """Those that are asked, or else the largest of the usual ones."""
    if not (choices := timed_sizes(symbols, wanted, calls)):
        raise SchedlibError("None of the usual sizes is valid for it, so give sizes or inputs.")
    return choices if any(str(symbol.name) in wanted for symbol in symbols) else choices[-1:]


def _alone(func: tirx.PrimFunc, sizes: Sizes) -> list[tuple[tirx.PrimFunc, Sizes]]:
    return [(func, sizes)]


def _drawn(name: str, func: tirx.PrimFunc, sizes: Sizes) -> list[Any]:
    if obstacle := obstacle_to_running(func):
        raise SchedlibError(f"Cannot profile {name}: {obstacle}.")
    check_fits_in_memory(name, func, sizes)
    return Sampler(func, sizes).arguments(Kind.RANDOM, positive=False)
