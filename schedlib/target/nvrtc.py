"""What CUDA needs: TVM's runtime for it, NVRTC, its headers, and the chip that it compiles for."""

import ctypes
import os
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path

import tvm
from tvm.support import nvcc
from tvm.target import Target

from schedlib.base.errors import SchedlibError
from schedlib.target.gpu import capability_of

_OPTIONS = "TVM_CUDA_NVRTC_EXTRA_OPTS"
_INSTALL = "Install schedlib with its `gpu` extra."
_CUDART = "libcudart.so.13"
_COMPILE = "tvm_callback_cuda_compile"


def load_runtime() -> str:
    """Gives what is missing, or "". TVM silently does without CUDA if only pip has its library."""
    if tvm.get_global_func("device_api.cuda", allow_missing=True) is not None:
        return ""
    pips = (Path(folder, "nvidia/cu13/lib", _CUDART) for folder in sys.path)
    for library, advice in (
        ("libcuda.so.1", "Install NVIDIA's driver."),
        (next(filter(os.path.exists, pips), _CUDART), _INSTALL),
        (Path(tvm.__file__).parent / "lib/libtvm_runtime_cuda.so", "Install a TVM that has CUDA."),
    ):
        try:
            ctypes.CDLL(str(library))
        except OSError as error:
            return f"{advice} {error}"
    return ""


def version_and_chips() -> tuple[str, list[int]]:
    """Of the installed NVRTC. Raises an error that names what is missing."""
    try:
        from cuda.bindings import nvrtc
    except ImportError as error:
        raise SchedlibError(f"cuda-bindings is not installed. {_INSTALL}") from error
    try:
        (_, major, minor), (_, chips) = nvrtc.nvrtcVersion(), nvrtc.nvrtcGetSupportedArchs()
    except RuntimeError as error:
        raise SchedlibError(f"NVRTC's library was not found. {_INSTALL}") from error
    find_headers()
    try:
        nvcc.find_cuda_path()
    except RuntimeError as error:
        raise SchedlibError(f"CUDA's headers were not found. {_INSTALL}") from error
    return f"{major}.{minor}", list(chips)


def check_chip(arch: str) -> None:
    version, chips = version_and_chips()
    if capability_of(arch) not in chips:
        advice = "an older" if capability_of(arch) < max(chips) else "a newer"
        raise SchedlibError(
            f"CUDA {version} cannot compile for {arch}, only for sm_{min(chips)} to "
            f"sm_{max(chips)}. Install {advice} cuda-bindings and NVRTC."
        )


@cache
def find_headers() -> None:
    """TVM looks only beside nvcc. It is told of pip's, for plain `tvm.compile` too."""
    try:
        from cuda.pathfinder import find_nvidia_header_directory
    except ImportError:
        return
    runtime, library = map(find_nvidia_header_directory, ("cudart", "cccl"))
    if runtime and library:
        os.environ.setdefault("CUDA_PATH", str(Path(runtime).parent))
        os.environ[_OPTIONS] = f"{os.environ.get(_OPTIONS, '')} {shlex.quote(f'-I{library}')}"


@contextmanager
def compiling_for(target: Target, keep_subnormals: bool) -> Iterator[None]:
    """TVM compiles for the target that is in scope, and else for this machine's own GPU.

    On a machine with none, it leaves the source to be compiled when the library is loaded.
    """
    if tvm.cuda(0).exist and os.environ.get("TVM_CUDA_COMPILE_MODE", "nvrtc").lower() == "nvrtc":
        check_chip(str(target.attrs["arch"]))
    find_headers()
    options = os.environ.get(_OPTIONS, "")
    os.environ[_OPTIONS] = options + " --ftz=false" * keep_subnormals
    try:
        with target:
            yield
    finally:
        os.environ[_OPTIONS] = options


def _with_headers(stock: Callable[[str], bytes], source: str) -> bytes:
    """TVM also compiles where no target was ever resolved: when it loads a library of source."""
    find_headers()
    return stock(source)


tvm.register_global_func(_COMPILE, partial(_with_headers, tvm.get_global_func(_COMPILE)), True)
load_runtime()
