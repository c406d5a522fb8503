"""Running CUDA source on a CPU, and counting what its warps ask of memory."""

import ctypes
import re
import shutil
import subprocess
import tempfile
from collections import Counter, defaultdict
from functools import cache
from pathlib import Path

import numpy as np
import pytest

HERE = Path(__file__).parent
_DEVICE_FUNCTION = (
    r"(?ms)^__device__ __forceinline__ (\S.*?) schedlib_(\w+)\((.*?)\) \{\n(.*?)^\}\n"
)
_TRAPS = "-fsanitize=alignment,bounds"
_REPORTER = ctypes.CFUNCTYPE(None, *[ctypes.c_int] * 6)


def emulate(kernels, inputs):
    """The outputs with warps taken forwards, and then backwards."""
    library = _library(kernels.source, _TRAPS)
    for backwards in (False, True):

        def execute(launch, backwards=backwards):
            _launch(library, launch, range(launch.blocks), backwards)

        yield kernels.run(inputs, execute)


def count_accesses(kernels, inputs):
    """{(buffer, "load" or "store", bytes): totals} of the first block of the first kernel.

    A buffer is a parameter's position, or "shared". `wgmma`'s own reads are not seen.
    """
    library, totals = _library(kernels.source, "-fsanitize=thread"), defaultdict(Counter)
    arrays = kernels.arrays(inputs)
    launch, parameters = kernels.launches_on(arrays)[0], [arrays[p] for p in kernels.host.params]

    def report(buffer, is_store, size, conflicts, sectors, used):
        counts = {"conflicts": conflicts} if buffer < 0 else {"moved": 32 * sectors, "used": used}
        key = "shared" if buffer < 0 else buffer, ("load", "store")[is_store], size
        totals[key].update(requests=1, **counts)

    ranges = np.uint64([(a.ctypes.data, a.ctypes.data + a.nbytes) for a in parameters])
    reporter, watch = _REPORTER(report), ctypes.CDLL(_runtime()[1]).watch
    watch(reporter, ranges.ctypes, len(ranges))
    try:
        _launch(library, launch, range(1), False)
    finally:
        watch(None, None, 0)
    return dict(totals)


def _launch(library, launch, blocks, backwards):
    sizes = [blocks.start, blocks.stop, *launch.threads, 1, launch.shared_bytes, backwards]
    words = np.int64([x.ctypes.data if isinstance(x, np.ndarray) else x for x in launch.arguments])
    pointers = words.ctypes.data + words.itemsize * np.arange(len(words))
    getattr(library, f"run_{launch.name}")(pointers.ctypes, np.int32(sizes).ctypes)


@cache
def _runtime():
    folder = tempfile.TemporaryDirectory()  # It lives as long as the cache does.
    compile_cxx("-O2", "-shared", HERE / "simt.cc", "-o", path := f"{folder.name}/libsimt.so")
    return folder, path


def _library(source, sanitizer):
    with tempfile.TemporaryDirectory() as folder:
        return ctypes.CDLL(build_kernels(source, folder, _runtime()[1], sanitizer))


def build_kernels(source, folder, runtime, sanitizer=_TRAPS):
    """The path of a library with a `run_NAME` for each kernel."""
    code = "".join(_device_function(*parts) for parts in re.findall(_DEVICE_FUNCTION, source))
    kernels = source[source.index('extern "C" __global__') :]
    kernels = re.sub(
        r"extern __shared__ \S+ (.*) (\w+)\[\]", r"auto \2 = (\1*)shared_memory", kernels
    )
    kernels = re.sub(r"__shared__ (alignas\(\d+\))", r"\1 static", kernels)
    kernels = re.sub(r"tvm_builtin_\w+commit_group\(", "commit_copies(", kernels)
    kernels = re.sub(r"tvm_builtin_\w+wait_group_(\d+)\(", r"await_copies(\1", kernels)
    code += re.sub(r"tvm_builtin_\w*?(shfl_down_sync|shfl_sync|activemask)\w*", r"__\1", kernels)
    for name, parameters in dict(re.findall(r"(\w+_kernel\w*)\((.*)\) \{", code)).items():
        types = [parameter.rsplit(" ", 1)[0] for parameter in parameters.split(", ")]
        arguments = ", ".join(f"*({t}*)words[{i}]" for i, t in enumerate(types))
        code += f"""extern "C" void run_{name}(void** words, const int* sizes)
            {{ launch([](void** words) {{ {name}({arguments}); }}, words, sizes); }}\n"""
    Path(folder, "k.cc").write_text(f'#include "simt.h"\n{code}')
    checks = [sanitizer, "-fsanitize-undefined-trap-on-error"]
    compile_cxx("-c", *checks, f"-I{HERE}", f"{folder}/k.cc", "-o", f"{folder}/k.o")
    compile_cxx("-shared", f"{folder}/k.o", runtime, "-o", path := f"{folder}/k.so")
    return path


def _device_function(returns, name, parameters, body):
    """One that is plain C stays as it is. PTX gives way to the emulator's function of its name."""
    body = re.sub(r'asm volatile\("" :.*', "", body).replace("__nv_", "")
    if "asm" in body:
        function, settings = re.fullmatch(
            r"(\w+?)((?:_(?:\d+|u?int8|b?float\d*|int))*)", name
        ).groups()
        settings = [part for part in settings.split("_") if part not in ("", "int", "float")]
        names = re.findall(r"(\w+)(?:,|$)", parameters)
        body = f"{function}({', '.join(settings + names)});"
    return f"static {returns} schedlib_{name}({parameters}) {{\n{body}}}\n"


def compile_cxx(*arguments):
    if not shutil.which("g++"):
        pytest.skip("g++ is not installed")
    command = ["g++", "-std=c++17", "-w", "-fPIC", "-fno-gnu-unique", *arguments]
    log = subprocess.run(command, capture_output=True, text=True)
    assert log.returncode == 0, log.stderr[:2000]
