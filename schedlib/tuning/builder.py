"""From a scheduled function to a library that can be sent to a runner. Called in a worker."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

import tvm
from tvm import ir
from tvm.support import cc
from tvm.target import Target
from tvm_ffi import StructuralKey

from schedlib.base.errors import FAULTS, SchedlibError, cause_of
from schedlib.base.options import Options
from schedlib.building.whole import build_module
from schedlib.finishing.steps.constants import Hoisted
from schedlib.intrinsics.micro_kernels import MICRO_KERNELS
from schedlib.intrinsics.micro_kernels.kernel import MicroKernel
from schedlib.pipeline.dispatch import finish_all
from schedlib.rules.size_ranges import SizeRange
from schedlib.target.objects import object_code
from schedlib.target.resolve import target_config
from schedlib.tuning.addons import CRASH_GUARD, STOPWATCH, compile_addon


@dataclass(frozen=True)
class Toolchain:
    target: str  # as JSON
    linker: str | None  # None leaves the linking to the device
    vector_math: bool
    remote: bool
    micro_kernels: dict[str, MicroKernel]  # A worker lacks those that its parent has added.


@dataclass(frozen=True)
class Library:
    """`main`, its `timed` twin, and a `pack_N` for each parameter N that `main` takes packed."""

    contents: bytes
    suffix: str
    packed: dict[int, tuple[list[int], str]]  # the shape and type of each such parameter


def build(
    serialized: str,
    constants: list[int],
    toolchain: Toolchain,
    ranges: Sequence[tuple[SizeRange, str]] = (),
) -> Library:
    func, others = ir.load_json(serialized), [(sizes, ir.load_json(f)) for sizes, f in ranges]
    MICRO_KERNELS.update(toolchain.micro_kernels)
    options = Options(Target(toolchain.target), vector_math=toolchain.vector_math, builds=True)
    try:
        finished = finish_all(func, others, options, constants)
    except FAULTS as error:  # Only the message reaches the parent.
        raise SchedlibError(cause_of(error)) from error
    return link(finished, toolchain)


def link(hoisted: Hoisted, toolchain: Toolchain) -> Library:
    """The same for a function that is already finished."""
    target = Target(toolchain.target)
    main = ir.IRModule({"main": hoisted.func.with_attr("global_symbol", "main")})
    executable = build_module(main, target, toolchain.vector_math)
    host = target if target.kind.name == "llvm" else target.host or Target("llvm")
    objects = [
        compile_addon(STOPWATCH + CRASH_GUARD * toolchain.remote, str(host.attrs["mtriple"]))
    ]
    objects += [_packer(p, StructuralKey(func), str(host)) for p, func in hoisted.packers.items()]
    packed = {position: hoisted.packed_type(position) for position in hoisted.packers}
    return replace(export(executable, toolchain, objects), packed=packed)


def export(
    executable: tvm.runtime.Executable, toolchain: Toolchain, objects: Sequence[bytes] = ()
) -> Library:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "candidate.so" if toolchain.linker else "candidate.tar")
        addons = [Path(folder, f"addon{index}.o") for index in range(len(objects))]
        for addon, contents in zip(addons, objects, strict=True):
            addon.write_bytes(contents)
        linking = {"fcompile": cc.create_shared, "cc": toolchain.linker} if toolchain.linker else {}
        executable.export_library(path, addons=[*map(str, addons)], **linking)
        return Library(path.read_bytes(), path.suffix, {})


@lru_cache(maxsize=256)
def _packer(position: int, func: StructuralKey, target: str) -> bytes:
    """It is never timed, and most candidates of a function share one."""
    name, quickly = f"pack_{position}", Target(target_config(Target(target)) | {"opt-level": 1})
    mod = ir.IRModule({name: func.key.with_attr("global_symbol", name)})
    return object_code(tvm.compile(mod, quickly).mod)
