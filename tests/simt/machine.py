"""A machine that has only a driver and pip's CUDA runtime, and the emulator for its GPU."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

import pytest
import tvm

from simt import HERE, build_kernels, compile_cxx

_CUDART, _DRIVER = "libcudart.so.13", "libcuda.so.1"


def emulated_machine(folder, edits=None):
    """The environment for a process on it. `edits` replaces texts in each kernel's source."""
    system, site = folder / "system", folder / "site"
    pips, plugin = site / "nvidia/cu13/lib", site / "simt-0.dist-info"
    for path in (system, pips, plugin):
        path.mkdir(parents=True)
    runtime = Path(tvm.__file__).parent / "lib/libtvm_runtime_cuda.so"
    if not runtime.exists():
        pytest.skip("this TVM has no CUDA runtime")
    needed = subprocess.check_output(["nm", "-Du", runtime], text=True).split()
    (versions := folder / "versions").write_text(f"{_CUDART} {{ cuda*; }};")
    for library, options in (
        (system / _DRIVER, [HERE / "simt.cc"]),
        (pips / _CUDART, ["-DRUNTIME", f"-Wl,--version-script={versions}", system / _DRIVER]),
    ):
        is_own = lambda name, library=library: ("@" in name) == (library.name == _CUDART)
        names = [name.partition("@")[0] for name in needed if name[:2] == "cu" and is_own(name)]
        rest = (f'extern "C" [[gnu::weak]] int {name}() {{ return 801; }}\n' for name in names)
        (unsupported := folder / "unsupported.cc").write_text("".join(rest))
        sources = [HERE / "driver.cc", unsupported, *options]
        compile_cxx("-O2", "-shared", f"-Wl,-soname,{library.name}", *sources, "-o", library)
    (system / _CUDART).touch()  # The loader stops here, and so misses any toolkit's.
    (plugin / "METADATA").write_text("Name: simt\nVersion: 0\n")
    (plugin / "entry_points.txt").write_text(f"[tvm.backends]\nsimt = {__name__}:replace_nvrtc\n")
    return os.environ | {
        "LD_LIBRARY_PATH": _ahead_of("LD_LIBRARY_PATH", system),
        "PYTHONPATH": _ahead_of("PYTHONPATH", site, HERE.parent),
        "SIMT_EDITS": json.dumps(edits or {}),
    }


def _ahead_of(variable, *paths):
    return os.pathsep.join(filter(None, [*map(str, paths), os.environ.get(variable)]))


def replace_nvrtc():
    """TVM calls this as it loads, in every process. Without SIMT_EDITS, NVRTC stays."""
    system = Path(os.environ["LD_LIBRARY_PATH"].partition(os.pathsep)[0])

    def for_the_emulator(source):
        for old, new in json.loads(os.environ["SIMT_EDITS"]).items():
            source = source.replace(old, new)
        folder = tempfile.mkdtemp(dir=system.parent)
        return build_kernels(source, folder, system / _DRIVER).encode() + b"\0"

    if "SIMT_EDITS" in os.environ:
        tvm.register_global_func("tvm_callback_cuda_compile", for_the_emulator, override=True)
