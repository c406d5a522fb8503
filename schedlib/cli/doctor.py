"""`schedlib doctor`: what this machine offers, and what it lacks."""

import argparse
import platform
import shutil
from collections.abc import Iterator
from importlib import metadata

import tvm
from tvm.support import cc

import schedlib
from schedlib.base.environment import thread_count, usable_cores
from schedlib.base.errors import SchedlibError
from schedlib.base.text import format_table
from schedlib.target import nvrtc
from schedlib.target.cpu import cpu_of
from schedlib.target.resolve import is_cpu, target_key
from schedlib.tuning.tracker import Tracker

_CROSS_COMPILERS = ("aarch64-linux-gnu-gcc", "arm-linux-gnueabihf-gcc")
_OLD_DRIVER = "The driver sees none, or is older than release 580, which CUDA 13 needs."


def doctor(options: argparse.Namespace) -> None:
    print(format_table(["check", "finding"], list(_findings(options))))


def _findings(options: argparse.Namespace) -> Iterator[tuple[str, str]]:
    yield "schedlib", f"{schedlib.__version__} on Python {platform.python_version()}"
    for package in ("apache-tvm", "apache-tvm-ffi", "numpy", "xgboost", "onnx", "onnxruntime"):
        yield package, _version(package) or _version(f"{package}-cpu") or "not installed"
    yield "LLVM", str(tvm.target.codegen.llvm_version_major())

    target = schedlib.resolve_target(options.target)
    yield "target", target_key(target)
    if is_cpu(target):
        cpu = cpu_of(target)
        yield "vectors", f"{cpu.registers} registers of {8 * cpu.vector_bytes} bits"
        model, row = target.attrs.get("mcpu", "generic"), cpu.chip.name
        if not model.startswith(cpu.chip.models):
            row = f"taken for {row}, the nearest that the cost model knows"
        yield "cores", f"{row}, with {cpu.chip.l2_bytes // 1024} KiB of L2 cache each"
    running = tvm.runtime.num_threads()
    yield "threads", f"{running} running; {thread_count()} wanted; {usable_cores()} usable cores"

    yield "C compiler", cc.get_cc() or "none, and tuning needs one: install gcc or clang"
    for compiler in _CROSS_COMPILERS:
        yield compiler, shutil.which(compiler) or "not found"
    gpu, why = tvm.cuda(0), f"none found. {nvrtc.load_runtime() or _OLD_DRIVER}"
    yield "GPU", f"{gpu.device_name}, compute {gpu.compute_version}" if gpu.exist else why
    try:
        version, chips = nvrtc.version_and_chips()
        if target.kind.name == "cuda" or gpu.exist:
            cuda = target if target.kind.name == "cuda" else schedlib.resolve_target("cuda")
            nvrtc.check_chip(str(cuda.attrs["arch"]))
        yield "NVRTC", f"{version}, for sm_{min(chips)} to sm_{max(chips)}"
    except SchedlibError as error:
        yield "NVRTC", str(error)
    try:
        tracker = Tracker(options.rpc_tracker, "any")
        keys = ", ".join(sorted(key for key, *_ in tracker.servers())) or "none"
        yield "tracker", f"{tracker.address}; servers: {keys}"
    except SchedlibError as error:
        yield "tracker", str(error)


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
