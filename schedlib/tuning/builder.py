"""From a scheduled function to a library that can be sent to a runner. Called in a worker."""

import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from tvm import ir
from tvm.support import cc
from tvm.target import Target

from schedlib.base.options import Options
from schedlib.finishing import finish
from schedlib.finishing.constants import Hoisted, hoist_packing
from schedlib.intrinsics.micro_kernels import MICRO_KERNELS, MicroKernel
from schedlib.target.build import build_module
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


def build(serialized: str, constants: list[int], toolchain: Toolchain) -> Library:
    hoisted = hoist_packing(ir.load_json(serialized), constants)
    MICRO_KERNELS.update(toolchain.micro_kernels)
    options = Options(Target(toolchain.target), vector_math=toolchain.vector_math)
    finished = finish(hoisted.func, options, constants)
    return link(replace(hoisted, func=finished), toolchain)


def link(hoisted: Hoisted, toolchain: Toolchain) -> Library:
    """The same for a function that is already finished."""
    target = Target(toolchain.target)
    functions = {f"pack_{position}": func for position, func in hoisted.packers.items()}
    functions["main"] = hoisted.func
    mod = ir.IRModule({name: f.with_attr("global_symbol", name) for name, f in functions.items()})
    executable = build_module(mod, target, toolchain.vector_math)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "candidate.so" if toolchain.linker else "candidate.tar")
        host = target if target.kind.name == "llvm" else target.host or Target("llvm")
        source, addon = STOPWATCH + CRASH_GUARD * toolchain.remote, Path(folder, "addon.o")
        addon.write_bytes(compile_addon(source, str(host.attrs["mtriple"])))
        linking = {"fcompile": cc.create_shared, "cc": toolchain.linker} if toolchain.linker else {}
        executable.export_library(path, addons=[str(addon)], **linking)
        packed = {position: hoisted.packed_type(position) for position in hoisted.packers}
        return Library(path.read_bytes(), path.suffix, packed)
