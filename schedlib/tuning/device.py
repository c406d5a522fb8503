"""Loading and checking libraries on a device, local or remote. Called in a worker."""

import tempfile
import time
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from tvm import relax, rpc

from schedlib.base import ffi
from schedlib.graph.rewriter import arrays_of
from schedlib.tuning.builder import Library
from schedlib.tuning.verification import Reference


@dataclass(frozen=True)
class Checked:
    seconds: float | None  # of one first run, which is a rough figure
    mistake: str | None = None


@dataclass(frozen=True)
class DeviceSpec:
    """Which device, and on a server that the tracker has just granted, how to reach it."""

    device_type: int
    cores: int
    server: tuple[str, int, str] | None = None
    seconds: float = 0  # after which the server ends the session itself


def check(where: DeviceSpec, reference: Reference, library: Library) -> Checked:
    return _check(Session(where), reference, library)


def check_model(where: DeviceSpec, reference: Reference, library: Library) -> Checked:
    session = Session(where)
    model = relax.VirtualMachine(session.load(library), session.device)
    for case in reference.cases:
        model.set_input("main", *map(session.upload, case.arguments))
        model.invoke_stateful("main")
        if mistake := case.mistake(arrays_of(model.get_outputs("main")).__getitem__):
            return Checked(None, mistake)
    return Checked(None)


def probe(where: DeviceSpec, reference: Reference, library: Library) -> tuple[str | None, int]:
    """Whether a trivial function gives right answers, and how many threads the device has."""
    session = Session(where)
    return _check(session, reference, library).mistake, session.threads()


class Session:
    def __init__(self, where: DeviceSpec):
        self._remote = None
        self.device = tvm.runtime.device(where.device_type, 0)
        if where.server:
            self._remote = rpc.connect(*where.server, session_timeout=where.seconds)
            self.device = self._remote.device(where.device_type, 0)
        if 0 < where.cores < self.threads():
            self._function(ffi.SET_THREADS)(1, where.cores)

    def threads(self) -> int:
        return int(self._function(ffi.COUNT_THREADS)())

    def load(self, library: Library) -> tvm.runtime.Module:
        name = uuid.uuid4().hex + library.suffix  # The loader remembers names.
        if self._remote:
            self._remote.upload(bytearray(library.contents), name)
            return self._remote.load_module(name)
        path = Path(tempfile.gettempdir(), name)
        path.write_bytes(library.contents)
        try:
            return tvm.runtime.load_module(str(path))
        finally:
            path.unlink()

    def upload(self, value: Any) -> Any:
        return tvm.runtime.tensor(value, self.device) if isinstance(value, np.ndarray) else value

    def packed(self, module: Any, library: Library, position: int, operand: Any) -> Any:
        """A constant as the library takes it."""
        if position not in library.packed:
            return operand
        packed = tvm.runtime.empty(*library.packed[position], self.device)
        module[f"pack_{position}"](operand, packed)
        return packed

    def _function(self, name: str) -> Any:
        return self._remote.get_function(name) if self._remote else tvm.get_global_func(name)


def _check(session: Session, reference: Reference, library: Library) -> Checked:
    """On fresh inputs and poisoned outputs, so that no earlier run can help or harm."""
    module, seconds = session.load(library), 0.0
    for case in reference.cases:
        given = [*map(session.upload, case.arguments)]
        arguments = [session.packed(module, library, *pair) for pair in enumerate(given)]
        start = time.perf_counter()
        module["main"](*arguments)
        session.device.sync()
        seconds = time.perf_counter() - start
        if mistake := case.mistake({p: given[p].numpy() for p in case.answers}.__getitem__):
            return Checked(None, mistake)
    return Checked(seconds)
