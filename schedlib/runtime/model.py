"""`load`, and the `Model` that it gives."""

import ctypes
import os
import re
import secrets
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import tvm
from tvm.runtime import Device, Executable, Tensor
from tvm.runtime.vm import VirtualMachine

from schedlib.base import ffi
from schedlib.base.environment import chosen_threads, usable_cores
from schedlib.base.errors import FAULTS, SchedlibError, summarize, warn
from schedlib.base.tensors import ALIGNMENT
from schedlib.pipeline.manifest import FUNCTION, Manifest, TensorSpec
from schedlib.runtime.files import open_library
from schedlib.runtime.lone_function import LoneCaller
from schedlib.runtime.tensors import as_array, as_tensor
from schedlib.runtime.threads import checked_count, run_on
from schedlib.target.host import lacking

# TVM keeps every block that it has used, by size, so each new length would add to its memory.
_SHAPES_KEPT = 8
_TOO_MANY_THREADS = 4  # for each that a library was built for
# How TVM names a failed cast by which a front end checks what it assumed of the sizes.
_ASSUMPTION = re.compile(r"match_cast, ty=R\.Shape\(\[T\.Select\((.*), 1, 0\)\]\)")
_NO_MEMORY = "A tensor of the model would not fit in memory, or would have a negative size."


def load(
    library: str | os.PathLike[str] | Executable,
    *,
    threads: int | None = None,
    device: str | Device | None = None,
) -> "Model":
    """Open what `compile` built, or a file that it was exported to.

    That is a model, or a lone function, whose `Model` takes its inputs and returns its outputs.
    `threads` defaults to the process's count, and `device` to the first of the library's kind.
    """
    return Model(library, threads=threads, device=device)


class Model:
    """A compiled model that checks its inputs. Any number of threads may call it."""

    def __init__(
        self,
        library: str | os.PathLike[str] | Executable,
        *,
        threads: int | None = None,
        device: str | Device | None = None,
    ):
        self._threads = chosen_threads() if threads is None else checked_count(threads)
        label = "This executable" if isinstance(library, Executable) else str(library)
        self._module = _open(library)
        self._manifest = _manifest_of(self._module, label)
        if missing := lacking(self._manifest.features):
            raise SchedlibError(
                f"{label} was built for instructions that this CPU lacks: {', '.join(missing)}. "
                "Compile it for this CPU."
            )
        cores, count = self._manifest.cores, self._threads or usable_cores()
        if cores and count >= _TOO_MANY_THREADS * cores:
            warn(
                f"{label} divides its work for {cores} threads, so many of these {count} will "
                f"idle. Compile it with -num-cores={count} in its target, or with --threads."
            )
        if others := [spec.name for spec in self.inputs + self.outputs if spec.dtype is None]:
            raise SchedlibError(f"A Model takes and gives tensors, and {others[0]!r} is not one.")
        self._device = _device_for(self._manifest.device_type, device)
        self._specs = self.inputs
        self._alignments = [
            tvm.DataType(spec.dtype).itemsize if i in self._manifest.unaligned_inputs else ALIGNMENT
            for i, spec in enumerate(self._specs)
        ]
        self._names = dict.fromkeys(spec.name for spec in self._specs).keys()
        self._in_place = dict(self._manifest.in_place)
        self._order = [spec.name for spec in self._specs]
        self._accepted: set[tuple[Any, ...]] = set()
        self._idle = [self._new_main()]  # A virtual machine serves one call at a time.
        weakref.finalize(self, _release_working_memory).atexit = False

    @property
    def inputs(self) -> list[TensorSpec]:
        """The `name`, `shape` and `dtype` of each. A string in a shape is an open dimension."""
        return list(self._manifest.inputs)

    @property
    def outputs(self) -> list[TensorSpec]:
        return list(self._manifest.outputs)

    def run(self, feed: Mapping[str, Any]) -> list[np.ndarray]:
        """The outputs, for arrays or DLPack tensors that are given by name."""
        if not isinstance(feed, (dict, Mapping)):
            raise SchedlibError(f"feed must map names to arrays, not be a {type(feed).__name__}.")
        if self._manifest.has_seed:
            feed = {self._specs[-1].name: None, **feed}
        if feed.keys() != self._names:
            unknown = [name for name in feed if name not in self._names]
            missing = [name for name in self._names if name not in feed]
            fault = (
                f"There is no input {unknown[0]!r}"
                if unknown
                else f"Input {missing[0]!r} is missing"
            )
            raise SchedlibError(f"{fault}. The model takes: {', '.join(self._names)}.")
        return self(*map(feed.__getitem__, self._order))

    def __call__(self, *arrays: Any) -> list[np.ndarray]:
        """The same, for inputs in order."""
        return [as_array(*result) for result in run_tensors(self, arrays)]

    def __repr__(self) -> str:
        def listed(specs: list[TensorSpec]) -> str:
            return ", ".join(f"{s.name}: {s.dtype}{list(s.shape or [])}" for s in specs)

        return f"Model({listed(self.inputs)}) -> {listed(self.outputs)}"

    def _new_main(self) -> Callable[..., Any]:
        if lone := self._manifest.lone:
            return LoneCaller(self._module, lone, self.outputs, self._device)
        return VirtualMachine(self._module, self._device)["main"]

    def _run(self, main: Callable[..., Any], *tensors: Tensor) -> Any:
        return run_on(self._threads, main, *tensors)

    def _accept(self, tensors: list[Tensor]) -> None:
        sizes: dict[str, tuple[int, str]] = {}
        for spec, tensor in zip(self._specs, tensors, strict=True):
            _check(spec, tensor, sizes, self._manifest.limits)
        if len(self._accepted) >= _SHAPES_KEPT:
            self._accepted.clear()
            _release_working_memory()


def _release_working_memory() -> None:
    """That of every model, since they share one pool. What is in use stays."""
    tvm.get_global_func(ffi.RELEASE_MEMORY)()


def run_tensors(model: Model, arrays: Sequence[Any]) -> list[tuple[Tensor, bool]]:
    """Each output, and whether its memory is also an input's, another output's or the model's."""
    specs, device = model._specs, model._device
    if model._manifest.has_seed and len(arrays) >= len(specs) - 1:
        *arrays, seed = [*arrays, None][: max(len(arrays), len(specs))]
        arrays = [*arrays, np.int64(secrets.randbits(63)) if seed is None else seed]
    if len(arrays) != len(specs):
        names = ", ".join(model._names)
        raise SchedlibError(f"The model takes {len(specs)} inputs, not {len(arrays)}: {names}.")
    tensors, kinds = [], []
    for array, spec, alignment in zip(arrays, specs, model._alignments, strict=False):
        tensors.append(tensor := as_tensor(array, spec, device, alignment))
        described = array if type(array) is np.ndarray else tensor  # It answers ten times sooner.
        kinds.append((described.shape, described.dtype))
    if (kind := tuple(kinds)) not in model._accepted:
        model._accept(tensors)
        model._accepted.add(kind)
    if in_place := model._in_place:
        _make_writable(tensors, arrays, in_place)
    try:
        main = model._idle.pop()
    except IndexError:
        main = model._new_main()
    try:
        result = model._run(main, *tensors)
    except FAULTS as error:
        shown = "; ".join(map(_described, specs, tensors))
        need = _ASSUMPTION.search(str(error))
        fault = (
            f"The model holds only if {need[1].replace('T.', '')}." if need else summarize(error)
        )
        fault = _NO_MEMORY if "bad_alloc" in fault else fault
        raise SchedlibError(f"{fault} The inputs were: {shown}.") from error
    finally:
        model._idle.append(main)
    kept = [x for i, x in enumerate(tensors) if i not in in_place] if in_place else tensors
    taken, results = set(map(Tensor.data_ptr, kept)), []
    for position, tensor in enumerate([result] if isinstance(result, Tensor) else _flat(result)):
        address = tensor.data_ptr()
        results.append((tensor, address in taken or position in model._manifest.constant_outputs))
        taken.add(address)
    return results


def _make_writable(tensors: list[Tensor], arrays: Sequence[Any], updated: Iterable[int]) -> None:
    """Copy what is read-only, or is given twice, as one array of zeros for every cache may be."""
    seen = set()
    for position in updated:
        tensor, array = tensors[position], arrays[position]
        if tensor.data_ptr() in seen or (
            isinstance(array, np.ndarray) and not array.flags.writeable
        ):
            tensors[position] = tensor.copyto(tensor.device)
        seen.add(tensor.data_ptr())


def _flat(result: Any) -> Iterator[Tensor]:
    for part in result:
        yield from [part] if isinstance(part, Tensor) else _flat(part)


def _check(
    spec: TensorSpec,
    tensor: Tensor,
    sizes: dict[str, tuple[int, str]],
    limits: Mapping[str, tuple[int, int | None]],
) -> None:
    """`sizes` gathers each open dimension's size, and the input that first gave it."""
    subject, shape = f"Input {spec.name!r}", list(tensor.shape)
    if str(tensor.dtype) != spec.dtype:
        raise SchedlibError(f"{subject} must be an array of {spec.dtype}, not {tensor.dtype}.")
    if spec.shape is None:
        return
    pairs = list(zip(spec.shape, shape, strict=False))
    if len(shape) != len(spec.shape) or any(isinstance(w, int) and w != n for w, n in pairs):
        wanted = ", ".join(map(str, spec.shape))
        raise SchedlibError(f"{subject} must have the shape [{wanted}], not {shape}.")
    for name, size in pairs:
        if not isinstance(name, str) or name == "?":
            continue
        known, source = sizes.setdefault(name, (size, spec.name))
        least, most = limits.get(name, (0, None))
        if known != size:
            raise SchedlibError(f"{subject} has {name} = {size}, but {source!r} has {known}.")
        if size < least or (most is not None and size > most):
            limit = f"at least {least}" if size < least else f"at most {most}"
            raise SchedlibError(f"{subject} has {name} = {size}, and the model takes {limit}.")


def _described(spec: TensorSpec, tensor: Tensor) -> str:
    text = f"{spec.name!r} of shape {list(tensor.shape)}"
    if "int" in str(spec.dtype) and (values := tensor.numpy()).size:
        text += f", from {values.min()} to {values.max()}"
    return text


def _open(library: object) -> tvm.runtime.Module:
    if isinstance(library, Executable):
        return library.jit()
    if not isinstance(library, str | os.PathLike):
        kind = type(library).__name__
        raise SchedlibError(f"library must be a path or what compile returns, not {kind}.")
    return open_library(Path(library))


def _manifest_of(module: tvm.runtime.Module, label: str) -> Manifest:
    if hasattr(module, FUNCTION):
        found = msgspec.json.decode(ctypes.string_at(module[FUNCTION]()), type=Manifest | str)
        if isinstance(found, str):
            raise SchedlibError(f"{label} holds a function that a Model cannot call: {found}.")
        return found
    if not module.implements_function("vm_load_executable"):
        raise SchedlibError(
            f"{label} holds no model: it has no Relax function called main, and is not what "
            "this schedlib's compile makes of one PrimFunc."
        )
    # No constant is copied to a CPU, and no kernel runs.
    machine = VirtualMachine(module, tvm.cpu()).module
    if not machine.implements_function(FUNCTION):
        raise SchedlibError(
            f"{label} does not describe its inputs. Build it with this schedlib's compile, "
            "from a Relax module that has a main."
        )
    return msgspec.json.decode(str(machine[FUNCTION]()), type=Manifest)


def _device_for(device_type: int, wanted: object) -> Device:
    first = tvm.runtime.device(device_type, 0)
    try:
        device = (
            first
            if wanted is None
            else wanted
            if isinstance(wanted, Device)
            else tvm.device(str(wanted))
        )
    except FAULTS as error:
        raise SchedlibError(
            f"Unknown device {wanted!r}. Give one like 'cpu' or 'cuda:1'."
        ) from error
    if device.dlpack_device_type() != device_type:
        raise SchedlibError(f"The library was built for {first.type}, not for {device}.")
    if not device.exist:
        raise SchedlibError(f"The library needs {device}, which this machine lacks.")
    return device
