"""What the host is, and which GPU it has."""

from importlib import metadata

import common
import tvm

import schedlib
from schedlib.target import nvrtc

_PACKAGES = ("torch", "triton", "nvidia-cublas", "cuda-bindings")


def describe(run):
    (worker,) = run.pool(1).workers
    run.target = run.record(run.attempt(worker, {"name": "GPU"}, _gpu)).get("target")
    run.record(run.attempt(worker, {"name": "CPU"}, _cpu))


def _gpu():
    if not (gpu := tvm.cuda()).exist:
        return {"status": "missing", "why": nvrtc.load_runtime() or "the driver sees no GPU"}
    target = f"cuda -arch={schedlib.resolve_target('cuda').attrs['arch']}"
    versions = {p.name: p.version for p in metadata.distributions() if p.name in _PACKAGES}
    note = f"{gpu.device_name}, {target}, NVRTC {nvrtc.version_and_chips()[0]}"
    return {"note": note, "target": target, **versions}


def _cpu():
    facts = common.machine()
    return {"note": f"{facts['cpu']}, {facts['target']}", **facts}
